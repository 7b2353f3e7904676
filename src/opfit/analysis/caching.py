"""Analyses of a whole graph. A graph never changes, so each is computed once for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from opfit.ir.graph import Graph

_Result = TypeVar("_Result")


def graph_analysis(compute: Callable[[Graph], _Result]) -> Callable[[Graph], _Result]:
    results = WeakKeyDictionary[Graph, _Result]()

    @wraps(compute)
    def cached(graph: Graph) -> _Result:
        if graph not in results:
            results[graph] = compute(graph)
        return results[graph]

    return cached
