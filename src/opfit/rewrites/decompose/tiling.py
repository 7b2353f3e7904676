"""A node that is refused for its size, as the same operator on tiles that are taken."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from opfit.ir import params
from opfit.ir.builder import Builder
from opfit.ir.graph import Node, Value
from opfit.ir.opsets import SOFTMAXES
from opfit.ir.schemas import ELEMENTWISE, GLOBAL_POOLS, POOLS, REDUCTIONS
from opfit.ir.views import view_of
from opfit.rewrites.base import Replacement, Rewriter, require, require_copies, rewrite

_LEAST = 2  # An axis of one cell is no axis, and a node could be taken for that alone.
_COMBINERS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
_ALONG_AN_AXIS = (*SOFTMAXES, "Concat", "CumSum", "LpNormalization", "Split", "TopK")
_OTHERS = (
    *("ArgMax", "ArgMin", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "Expand"),
    *("Gather", "Gemm", "InstanceNormalization", "LayerNormalization", "LRN", "MatMul", "Pad"),
    *("Resize", "RMSNormalization", "SpaceToDepth"),
)


class _Axis(NamedTuple):
    """A direction in which a node's work can be divided."""

    size: int
    inputs: tuple[tuple[int, int], ...]
    """The inputs that have it, each with its own axis."""
    output: int | None
    """None if the node reduces over it."""


_Tile: TypeAlias = Mapping[_Axis, range]
_Counts: TypeAlias = Sequence[tuple[_Axis, int]]


@rewrite(
    ELEMENTWISE | GLOBAL_POOLS | POOLS | REDUCTIONS,
    _ALONG_AN_AXIS,
    _OTHERS,
    examples=[
        "x[1,7,9,3] #w[6,7,3,2] #c[6] | y = Conv<pads=[1,0,2,1], strides=[2,1]>(x, w, c)",
        "x[1,7,9,3] #w[7,1,2,2] #c[7] | y = Conv<group=7, dilations=[2,1]>(x, w, c)",
        "x[6,7,2,2] #w[7,6,2,2] #c[6] | y = ConvTranspose(x, w, c)",
        "x[1,6,11,3] | y = AveragePool<kernel_shape=[3,2], pads=[1,0,1,1]>(x)",
        "a[7,6] w[8,7] c[6,1] | y = Gemm<transA=1, transB=1, beta=0.5>(a, w, c)",
        "a[6,2,7] w[1,7,8] | y = MatMul(a, w)",
        "x[7,1,6] z[8,1] | y = Sub(x, z)",
        "x[7,3,6] | y = ReduceSum<axes=[0,1], keepdims=0>(x)",
        "x[7,4] | y, i = TopK<k=2>(x)",
        "x[6,3,7] #i=[[0,1,2,2,1,0]] | y = Gather<axis=1>(x, i)",
        "x[2,7,3] #s[7] #c[7] | y = InstanceNormalization(x, s, c)",
        "x[7,4] #s[4] | y = LayerNormalization(x, s)",
        "x[1,7,2,2] | y = Resize<sizes=[1,7,3,4]>(x)",
    ],
)
def split_into_tiles(b: Rewriter, node: Node) -> Replacement:
    """A node that is too large is the same operator on as few tiles as are taken."""
    counts = fewest_tiles(node, b.accepts)
    b.expect(2 * math.prod(count for _, count in counts))
    return in_tiles(b, node, counts)


def fewest_tiles(node: Node, can_place: Callable[[Node], bool]) -> _Counts:
    """Into how many parts to cut which axes. The limit is not named, but found by asking."""
    scratch = Builder()
    steps = {axis: _LEAST for axis in _axes(node) if axis.size > _LEAST}

    def is_placed(changes: Mapping[_Axis, int]) -> bool:
        # From the middle, where a window's halo is the widest.
        middles = {axis: ((axis.size - n) // 2, n) for axis, n in {**steps, **changes}.items()}
        tile = {axis: range(start, start + n) for axis, (start, n) in middles.items()}
        part = _on_tile(scratch, node, tile)[0].producer
        return part is not None and can_place(part)

    def longest(axis: _Axis) -> int:
        lengths = range(_LEAST, axis.size)
        if is_placed({axis: axis.size}):
            return axis.size
        return lengths[bisect.bisect(lengths, False, 1, key=lambda n: not is_placed({axis: n})) - 1]

    require(steps and is_placed({}) and not can_place(node), "it is not its size that is refused")
    # Partial sums are rounded once more, so a reduced axis has the first claim to stay whole.
    for axis in sorted(steps, key=lambda axis: (axis.output is not None, axis.size)):
        steps[axis] = longest(axis)
    counts = [(axis, math.ceil(axis.size / n)) for axis, n in steps.items() if n < axis.size]
    require(counts, "it is not its size that is refused")
    require_copies(math.prod(count for _, count in counts))
    return counts


def in_tiles(b: Builder, node: Node, counts: _Counts, tile: _Tile | None = None) -> Sequence[Value]:
    """The node's outputs, or a tile of them, from its parts along the axes in `counts`."""
    tile = tile or {}
    if not counts:
        return _on_tile(b, node, tile)
    (axis, count), *rest = counts
    spans = (range(axis.size * i // count, axis.size * (i + 1) // count) for i in range(count))
    parts = [in_tiles(b, node, rest, {**tile, axis: span}) for span in spans]
    if axis.output is not None:
        return [b.concat(each, axis.output) for each in zip(*parts)]
    (y,), *others = parts
    for (other,) in others:
        y = b.op(_COMBINERS.get(node.op, "Add"), y, other)
    return [y]


def _on_tile(b: Builder, node: Node, tile: _Tile) -> Sequence[Value]:
    inputs, shape = list(node.inputs), list(node.y.shape)
    changes: dict[str, Any] = {}
    for axis, span in tile.items():
        read = span
        if axis.output is not None:
            shape[axis.output] = len(span)
            if axis.output > 1 and node.op in ("Conv", *POOLS):
                read, changes["pads"] = _halo(node, axis.output - 2, span, changes.get("pads"))
            if axis.output == 1 and (node.get("group") or 1) > 1:
                changes["group"] = len(span)
        elif span.start and node.op in ("Conv", "ConvTranspose", "Gemm"):
            inputs[2:] = [None] * len(inputs[2:])  # The first partial sum has the bias.
        for index, own in axis.inputs:
            if x := inputs[index]:
                inputs[index] = b.slice(x, own, read.start, read.stop)
    if node.op == "Resize" and node["sizes"] and not node["axes"]:
        changes["sizes"] = shape
    if node.op == "Expand" or (view_of(node) and node.op != "Transpose"):
        return [b.op("Expand" if node.op == "Expand" else "Reshape", inputs[0], shape=shape)]
    return b.like(node, *inputs, **changes)


def _halo(node: Node, axis: int, span: range, pads: list[int] | None) -> tuple[range, list[int]]:
    """The cells that some windows read, and the padding that is left to them."""
    window, size = params.window(node), node.x.shape[axis + 2]
    start = span.start * window.strides[axis] - window.pads[axis]
    end = start + (len(span) - 1) * window.strides[axis] + window.spans[axis]
    pads = list(pads or window.pads)
    pads[axis :: len(window.kernel)] = max(-start, 0), max(end - size, 0)
    return range(max(start, 0), min(end, size)), pads


def _axes(node: Node) -> list[_Axis]:
    """Those along which the operator treats every tile alike."""
    x, y, op = node.x, node.y, node.op

    def same(axes: Collection[int], inputs: Collection[int] = (0,)) -> list[_Axis]:
        return [_Axis(x.shape[a], tuple((i, a) for i in inputs), a) for a in axes]

    def but(*axes: int) -> list[int]:
        return [axis for axis in range(x.rank) if axis not in axes]

    if view := view_of(node):
        kept = ((axis, view.axis_from(x.shape, axis)) for axis in range(x.rank))
        return [_Axis(x.shape[axis], ((0, axis),), to) for axis, to in kept if to is not None]
    if op in ELEMENTWISE or op == "Expand":
        return [_broadcast(node, axis) for axis in range(y.rank)]
    if op in _ALONG_AN_AXIS:
        return same(but(params.axis(node)), range(len(node.operands)))
    if op in REDUCTIONS or op in ("ArgMax", "ArgMin"):
        reduced = params.reduced_axes(node)
        places = but(*reduced) if node["keepdims"] else range(y.rank)
        others = [_Axis(x.shape[a], ((0, a),), to) for a, to in zip(but(*reduced), places)]
        return others + [_Axis(x.shape[a], ((0, a),), None) for a in reduced if op in _COMBINERS]
    if op in POOLS | GLOBAL_POOLS and len(node.outputs) == 1:
        return same((0, 1)) + (_window_axes(node) if op in POOLS else [])
    match op:
        case "Conv" | "ConvTranspose":
            return same((0,)) + _channel_axes(node) + (_window_axes(node) if op == "Conv" else [])
        case "Gemm" | "MatMul" if min(v.rank for v in node.operands[:2]) > 1:
            return _product_axes(node)
        case "BatchNormalization" | "InstanceNormalization" if not node.get("training_mode"):
            channels = ((0, 1), *((index, 0) for index in range(1, len(node.operands))))
            return [*same((0,)), _Axis(x.shape[1], channels, 1)]
        case "LayerNormalization" | "RMSNormalization":
            return [_broadcast(node, axis) for axis in range(params.axis(node))]
        case "Gather":
            axis, indices = params.axis(node), node.operands[1]
            picks = [_Axis(n, ((1, a),), axis + a) for a, n in enumerate(indices.shape)]
            later = range(axis + 1, x.rank)
            picks += [_Axis(x.shape[a], ((0, a),), a + indices.rank - 1) for a in later]
            return same(range(axis)) + picks
        case "Pad":
            return same(
                [axis for axis, ends in enumerate(params.pad_widths(node)) if not any(ends)]
            )
        case "Resize" if not node["roi"]:
            named = {axis % x.rank for axis in node["axes"] or ()}
            scales = enumerate(params.resize_scales(node))
            return same([axis for axis, scale in scales if scale == 1 and axis not in named])
        case "DepthToSpace" | "SpaceToDepth" | "LRN":
            return same((0,))
    return []


def _broadcast(node: Node, axis: int, inputs: Collection[int] | None = None) -> _Axis:
    """An axis of the result, in those of the inputs that are not spread along it."""
    size, found = node.y.shape[axis], []
    for index, x in enumerate(node.operands):
        own = axis - node.y.rank + x.rank
        if (inputs is None or index in inputs) and own >= 0 and x.shape[own] == size:
            found.append((index, own))
    return _Axis(size, tuple(found), axis)


def _window_axes(node: Node) -> list[_Axis]:
    window = params.window(node)
    reaches_image = all(pad < span for pad, span in zip(window.pads, window.spans * 2))
    is_plain = reaches_image and node["auto_pad"] == "NOTSET" and not node.get("ceil_mode")
    return [_Axis(node.y.shape[a], ((0, a),), a) for a in range(2, node.y.rank) if is_plain]


def _channel_axes(node: Node) -> list[_Axis]:
    inputs, outputs = node.x.shape[1], node.y.shape[1]
    bias = ((2, 0),) if node.input(2) else ()
    if node["group"] == inputs == outputs:
        return [_Axis(outputs, ((0, 1), (1, 0), *bias), 1)]
    if node["group"] > 1:
        return []
    made, read = (0, 1) if node.op == "Conv" else (1, 0)
    return [_Axis(outputs, ((1, made), *bias), 1), _Axis(inputs, ((0, 1), (1, read)), None)]


def _product_axes(node: Node) -> list[_Axis]:
    (left, right), rank = node.operands[:2], node.y.rank
    rows, left_depth = (left.rank - 2, left.rank - 1)[:: -1 if node.get("transA") else 1]
    right_depth, columns = (right.rank - 2, right.rank - 1)[:: -1 if node.get("transB") else 1]
    axes = [_broadcast(node, axis) for axis in range(rank - 2)]
    for axis, own in ((rank - 2, (0, rows)), (rank - 1, (1, columns))):
        bias = _broadcast(node, axis, inputs=(2,))
        axes.append(bias._replace(inputs=(own, *bias.inputs)))
    return [*axes, _Axis(left.shape[left_depth], ((0, left_depth), (1, right_depth)), None)]
