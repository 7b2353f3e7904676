"""Giving nodes the constants that equalization found for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from opfit.ir.builder import rebuild
from opfit.ir.graph import FLOAT32, Array, Graph, Node, Value

EQUALIZE = "equalize-channels"


def with_constants(
    graph: Graph, constants: Mapping[Node, Mapping[Value, Array]], by: str = EQUALIZE
) -> Graph:
    """The graph with new data for some nodes' constants."""

    def replace(old: Node, node: Node) -> Sequence[Value] | None:
        if old not in constants:
            return None
        new = {
            value: Value.of(np.asarray(data, FLOAT32).reshape(value.shape), value.name)
            for value, data in constants[old].items()
        }
        inputs = [value and new.get(value, value) for value in node.inputs]
        return node.with_inputs(inputs, node.origin.through(by)).outputs

    return rebuild(graph, replace)
