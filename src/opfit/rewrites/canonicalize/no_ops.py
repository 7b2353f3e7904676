"""Removing what does nothing."""

from __future__ import annotations

import math

import numpy as np

from opfit.ir import params
from opfit.ir.graph import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, SMALL_BYTES, Node, Value
from opfit.ir.schemas import RESHAPES
from opfit.ir.views import trace, view_of
from opfit.rewrites.base import Declined, Replacement, Rewriter, require, rewrite

# For each operator, the operand that changes nothing, and the positions where that holds.
_NEUTRAL = {
    "Add": (0, (0, 1)),
    "Sub": (0, (1,)),
    "Mul": (1, (0, 1)),
    "Div": (1, (1,)),
    "Pow": (1, (1,)),
}
_LOSSLESS = {(FLOAT16, FLOAT32), (FLOAT16, FLOAT64), (FLOAT32, FLOAT64), (INT32, INT64)}


def is_filled_with(value: Value, number: float) -> bool:
    """Exactly: an epsilon is not zero. Nothing large is computed or read for this."""
    if not value.constant or value.nbytes > SMALL_BYTES * (1 if value.constant.depth else 64):
        return False
    return bool((value.data == number).all())


@rewrite(
    *_NEUTRAL,
    phase="canonicalize",
    exactness="exact",
    examples=["x[2,3] #zero=[0.0,0.0,0.0] | y = Add(zero, x)", "x[2] #one=1.0 | y = Pow(x, one)"],
)
def drop_neutral_operand(b: Rewriter, node: Node) -> Value:
    """Adding 0, or multiplying by 1, does nothing."""
    neutral, positions = _NEUTRAL[node.op]
    for position in positions:
        x, other = node.operands[1 - position], node.operands[position]
        if x.dims == node.y.dims and is_filled_with(other, neutral):
            return x
    raise Declined("no operand is neutral")


@rewrite(
    ("Cast", "Concat", "Expand", "Max", "Mean", "Min", "Pad", "Resize", "Slice", "Split", "Sum"),
    ("Tile", "Clip", "Where"),
    phase="canonicalize",
    exactness="exact",
    examples=[
        "x[2,3] | y = Slice<starts=[0], ends=[9], axes=[1]>(x)",
        "x[2,3] | y = Expand<shape=[1,1,3]>(x)",
        "x[2,3] z[2,3] #no=[false] | y = Where(no, z, x)",
        "x[2,3] z[2,0] | y = Concat<axis=1>(x, z)",
    ],
)
def drop_no_op(b: Rewriter, node: Node) -> Value:
    """A node that gives back its input is dropped."""
    x, y = node.x, node.y
    match node.op:
        case "Concat" if (parts := [v for v in node.operands if v.size]) != node.operands and parts:
            return b.concat(parts, node["axis"])
        case "Expand" if x.size == y.size:
            return b.reshape(x, y.shape)
        case "Where" if is_filled_with(x, True) or is_filled_with(x, False):
            chosen = node.operands[2 - bool(x.data.all())]
            return b.op("Expand", chosen, shape=y.shape)
        case "Slice":
            does_nothing = not params.slices(node)
        case "Pad":
            does_nothing = not any(node["pads"])
        case "Clip":
            does_nothing = x.dtype != FLOAT64 and all(_is_open(node, end) for end in ("min", "max"))
        case "Resize":
            does_nothing = set(params.resize_scales(node)) == {1} and not node["roi"]
        case _:
            does_nothing = len(node.inputs) == len(node.outputs) == 1
    require(does_nothing and (x.dtype, x.dims) == (y.dtype, y.dims), "it does something")
    return x


@rewrite(
    "Split",
    phase="canonicalize",
    exactness="exact",
    examples=["x[2,5] | y, z, w = Split<axis=1, split=[2,0,3]>(x)"],
)
def drop_empty_parts(b: Rewriter, node: Node) -> Replacement:
    """An empty output of a Split is a constant."""
    require(node.x.size, "the input is empty")
    sizes = [y.shape[node["axis"]] for y in node.outputs if y.size]
    require(len(sizes) < len(node.outputs), "no part is empty")
    parts = iter(b.emit("Split", [node.x], {"axis": node["axis"], "split": sizes}, len(sizes)))
    return [next(parts) if y.size else b.constant(np.empty(y.shape), y.dtype) for y in node.outputs]


def _is_open(clip: Node, end: str) -> bool:
    return clip[end] in (None, math.inf if end == "max" else -math.inf)


@rewrite(
    "Cast",
    phase="canonicalize",
    exactness="exact",
    examples=["int32 x[4] | wide = Cast<to=7>(x) y = Cast<to=1>(wide)"],
)
def merge_casts(b: Rewriter, node: Node) -> Value:
    """A Cast that loses nothing is skipped by the next."""
    first = node.x.made_by("Cast")
    if first is None or (
        first.x.dtype.kind != "b" and (first.x.dtype, first.y.dtype) not in _LOSSLESS
    ):
        raise Declined("the input is no widened tensor")
    return b.like(node, first.x)[0]


@rewrite(
    RESHAPES,
    "Transpose",
    phase="canonicalize",
    exactness="exact",
    examples=[
        "x[2,3,4] | t = Transpose<perm=[1,2,0]>(x) y = Transpose<perm=[1,0,2]>(t)",
        "x[2,3,4] | t = Flatten(x) y = Unsqueeze<axes=[0]>(t)",
    ],
)
def merge_views(b: Rewriter, node: Node) -> Value:
    """Two Reshapes are one, two Transposes are one, and a round trip is none."""
    view, earlier = view_of(node), node.x.producer
    if view is None:
        raise Declined("the tensor is empty")
    source, whole_view = trace(node.y)
    if not whole_view.reorders and source.dims == node.y.dims:
        return source
    if not view.reorders and node.x.dims == node.y.dims:
        return node.x
    if earlier and view_of(earlier):
        if node.op == earlier.op == "Transpose":
            first = params.permutation(earlier)
            return b.op("Transpose", earlier.x, perm=[first[a] for a in params.permutation(node)])
        if "Transpose" not in (node.op, earlier.op):
            return b.op("Reshape", earlier.x, shape=node.y.shape)
    raise Declined("it follows no node of its kind")


@rewrite(
    "Gather",
    phase="canonicalize",
    exactness="exact",
    examples=["x[2,1,3] #i=0 | y = Gather<axis=1>(x, i)"],
)
def gather_everything(b: Rewriter, node: Node) -> Value:
    """A Gather of every index in turn is a Reshape."""
    indices = node.operands[1]
    require(indices.constant and node.x.size == node.y.size > 0, "it picks")
    count = node.x.shape[node["axis"]]
    require(np.array_equal(indices.data.ravel() % count, np.arange(count)), "it reorders")
    return b.reshape(node.x, node.y.shape)
