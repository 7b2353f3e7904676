"""Fusing a decomposed function into one node, so that it is lowered from one form."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from opfit.analysis.idioms import Idiom, find_idioms
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import Graph, Node, Origin, Value

FUSE_IDIOMS = "raise-idioms"
NORMS = ("LayerNorm", "RMSNorm")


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
        x, order = new.get(idiom.x, idiom.x), last_axes_order(idiom)
        y = _fused(b, idiom, b.transpose(x, order) if order else x)
        if not (y and y.producer and worth_fusing(idiom, y.producer)):
            return None
        return [b.transpose(y, np.argsort(order).tolist()) if order else y]

    return rebuild(graph, edit, new)


def last_axes_order(idiom: Idiom) -> list[int] | None:
    """The order that puts a normalization's one axis last, as ONNX's operators want it."""
    axes, x = idiom.details.get("axes", ()), idiom.x
    if idiom.name not in NORMS or len(axes) != 1 or not x.static or axes[0] == x.rank - 1:
        return None
    return [*(axis for axis in range(x.rank) if axis not in axes), *axes]


def _fused(b: Builder, idiom: Idiom, x: Value) -> Value | None:
    """The idiom as one node on `x`, if ONNX has such a node."""
    if not x.static:
        return None
    axes = (x.rank - 1,) if last_axes_order(idiom) else idiom.details.get("axes", ())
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
