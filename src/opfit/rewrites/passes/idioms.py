"""Fusing a decomposed function into one node, so that it is lowered from one form."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from opfit.analysis.idioms import Idiom, find_idioms
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import Graph, Node, Origin, Value

FUSE_IDIOMS = "raise-idioms"


def fuse_idioms(graph: Graph, worth_fusing: Callable[[Idiom, Node], bool]) -> Graph:
    idioms = {idiom.y: idiom for idiom in find_idioms(graph)}
    if not idioms:
        return graph
    new: dict[Value, Value] = {}

    def edit(old: Node, _: Node) -> Sequence[Value] | None:
        idiom = idioms.get(old.y)
        if idiom is None:
            return None
        b = Builder()
        names = (name for member in reversed(idiom.nodes) for name in member.origin.nodes)
        b.origin = Origin(tuple(dict.fromkeys(names)), (FUSE_IDIOMS,))
        y = _fused(b, idiom, new.get(idiom.x, idiom.x))
        return [y] if y and y.producer and worth_fusing(idiom, y.producer) else None

    return rebuild(graph, edit, new)


def _fused(b: Builder, idiom: Idiom, x: Value) -> Value | None:
    """The idiom as one node on `x`, if ONNX has such a node."""
    if not x.static:
        return None
    axes = idiom.details.get("axes", ())
    match idiom.name:
        case "Gelu":
            return b.op("Gelu", x)
        case "GeluTanh":
            return b.op("Gelu", x, approximate="tanh")
        case "HardSwish":
            return b.op("HardSwish", x)
        case "L2Norm" if len(axes) == 1:
            return b.op("LpNormalization", x, axis=axes[0])
        case "LayerNorm" | "RMSNorm" if axes and axes == tuple(range(axes[0], x.rank)):
            ones = np.ones(x.shape[axes[0] :], x.dtype)
            epsilon = idiom.details["epsilon"]
            return b.op(f"{idiom.name}alization", x, ones, axis=-len(axes), epsilon=epsilon)
    return None
