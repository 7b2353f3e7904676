"""One transfer rule for each operator family: the same operator, in another frame."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from opfit.graph import params
from opfit.graph.ir import Node, Value
from opfit.graph.schemas import ELEMENTWISE, REDUCTIONS
from opfit.graph.spelling import SOFTMAXES
from opfit.graph.views import trace
from opfit.rewrites.base import Replacement, Rewriter, require, rewrite
from opfit.rewrites.frames import (
    Atom,
    Frame,
    atoms_of,
    candidate_frames,
    enter,
    leave,
    locate,
    plain_frame,
    stored_frame,
)

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_SHUFFLED = "x[2,3,4,5] | t = Transpose<perm=[2,0,3,1]>(x) r = Reshape<shape=[2,2,2,15]>(t) "


def _latest_first(values: Iterable[Value]) -> list[Value]:
    """Where layouts tie, follow the newest tensor: the region ahead is likelier to be like it."""

    def age(value: Value) -> int:
        producer = trace(value)[0].producer
        return -producer.serial if producer else 1

    return sorted(dict.fromkeys(values), key=age)


def _unique(frames: Iterable[Frame]) -> list[Frame]:
    return list(dict.fromkeys(frames))


def _aligned(x: Value, rank: int) -> dict[int, int]:
    return {rank - x.rank + axis: axis for axis in range(x.rank)}


def _broadcast_frames(operands: Sequence[Value], shape: Sequence[int]) -> list[Frame]:
    padded = [(1,) * (len(shape) - x.rank) + x.shape for x in operands]

    def role(atom: Atom) -> Hashable:
        return tuple(sizes[atom.axis] == 1 for sizes in padded)

    leads = _latest_first(x for x in operands if x.shape == tuple(shape) and not x.constant)
    stored = [stored_frame(x) for x in leads[:2]] or [plain_frame(shape)]
    options = [list(candidate_frames(frame, role)) for frame in stored]
    return _unique([*(frames[0] for frames in options), *(f for frames in options for f in frames)])


def _elementwise_frames(node: Node) -> list[Frame]:
    if node.op in _QUANTIZERS:
        require(node.operands[1].size == 1, "the scale varies along an axis")
        return _broadcast_frames([node.x], node.y.shape)
    return _broadcast_frames(node.operands, node.y.shape)


@rewrite(
    ELEMENTWISE,
    _QUANTIZERS,
    phase="layout",
    exactness="exact",
    choices=_elementwise_frames,
    examples=[_SHUFFLED + "y = Relu(r)", "#c[2,1,15] " + _SHUFFLED + "y = Mul(r, c)"],
)
def lay_out_elementwise(b: Rewriter, node: Node, frame: Frame) -> Value:
    """Run an elementwise operator in the layout of its input, or at a rank that is taken."""
    rank = node.y.rank
    operands = [
        x if x.size == 1 and x.rank == 0 and x.constant else enter(b, x, frame, _aligned(x, rank))
        for x in (node.operands[:1] if node.op in _QUANTIZERS else node.operands)
    ]
    (y,) = b.like(node, *operands, *node.inputs[len(operands) :])
    return leave(b, y, frame, node.y.shape)


@rewrite(
    "Expand",
    phase="layout",
    exactness="exact",
    choices=lambda node: _broadcast_frames([node.x], node.y.shape),
    examples=["x[3,1,1,2,1] | y = Expand<shape=[2,3,4,2,2,5]>(x)"],
)
def lay_out_expand(b: Rewriter, node: Node, frame: Frame) -> Value:
    """Expand at a rank that is taken."""
    x = enter(b, node.x, frame, _aligned(node.x, node.y.rank))
    shape = enter(Rewriter(), node.y.twin(), frame).shape
    return leave(b, b.op("Expand", x, shape=shape), frame, node.y.shape)


def _axis_frames(leads: Iterable[Value], axes: Sequence[int], scales: bool) -> list[Frame]:
    """Frames in which each of `axes` is an axis of its own, or with `scales`, leads one."""

    def role(atom: Atom) -> Hashable:
        return atom.axis if atom.axis in axes else None

    frames: list[Frame] = []
    for x in _latest_first(leads)[:2]:
        stored = stored_frame(x, axes)
        options = list(candidate_frames(stored, role))
        if scales:
            options = [stored, *options, *(f for frame in options for f in _led_by(frame, axes))]
        frames += [f for f in options if all(a.size for group in f for a in group[1:])]
    return _unique(frames)


def _led_by(frame: Frame, axes: Sequence[int]) -> Iterator[Frame]:
    """The frame, as an image, with its first whole axis joined to the group after it."""
    if len(frame) == 4 and frame[0] and frame[0][0].axis in axes:
        yield (), frame[0] + frame[1], *frame[2:]


def _keeps_runs(node: Node) -> bool:
    """Whether the operator takes or adds whole runs of cells, so that a longer run does as well."""
    return node.op in ("Concat", "Split")


def _single_axis_frames(node: Node) -> list[Frame]:
    require(node.x.rank, "a scalar has no axis")
    leads = node.activations if node.op == "Concat" else [node.x]
    largest = max(x.size for x in leads)
    leads = [x for x in leads if x.size == largest]
    return _axis_frames(leads, [params.axis(node)], _keeps_runs(node))


@rewrite(
    SOFTMAXES,
    ("ArgMax", "ArgMin", "Concat", "CumSum", "LpNormalization", "Split", "TopK"),
    phase="layout",
    exactness="exact",
    choices=_single_axis_frames,
    examples=[
        _SHUFFLED + "y = Softmax<axis=1>(r)",
        _SHUFFLED + "y = ArgMax<axis=3, keepdims=0>(r)",
        _SHUFFLED + "y, z = Split<axis=3, split=[6,9]>(r)",
        "a[2,1,3] c[2,2,3] | y = Concat<axis=1>(a, c, a)",
        "a[2,1,3] | y = Concat<axis=1>(a, a)",
    ],
)
def lay_out_axis(b: Rewriter, node: Node, frame: Frame) -> Replacement:
    """Run an operator that works along one axis with that axis where the target wants it."""
    axis = params.axis(node)
    index, scale = locate(frame, axis)
    changes: dict[str, Any] = {"axis": index}
    shapes = [y.shape for y in node.outputs]
    if node.op == "Split":
        changes["split"] = [shape[axis] * scale for shape in shapes]
    elif node.op in ("ArgMax", "ArgMin"):
        changes["keepdims"] = 1
        shapes = [(*node.x.shape[:axis], 1, *node.x.shape[axis + 1 :])]
    results = b.like(node, *(enter(b, x, frame) for x in node.operands), **changes)
    return [
        b.reshape(leave(b, result, frame, shape), y.shape)
        for result, shape, y in zip(results, shapes, node.outputs)
    ]


def _slice_frames(node: Node) -> list[Frame]:
    taken = params.slices(node)
    return _axis_frames([node.x], list(taken), all(part.step == 1 for part in taken.values()))


@rewrite(
    "Slice",
    phase="layout",
    exactness="exact",
    choices=_slice_frames,
    examples=[
        _SHUFFLED + "y = Slice<starts=[1], ends=[2], axes=[0]>(r)",
        _SHUFFLED + "y = Slice<starts=[1,-1], ends=[2,-99], axes=[1,3], steps=[1,-2]>(r)",
    ],
)
def lay_out_slice(b: Rewriter, node: Node, frame: Frame) -> Value:
    """Slice a tensor in the layout that it has, or at a rank that is taken."""
    bounds = []
    for axis, part in params.slices(node).items():
        index, scale = locate(frame, axis)
        end = part.stop * scale if part.stop >= 0 else -node.x.shape[axis] - 1
        bounds.append((part.start * scale, end, index, part.step))
    require(bounds, "it takes everything")
    starts, ends, axes, steps = zip(*bounds)
    y = b.op("Slice", enter(b, node.x, frame), starts=starts, ends=ends, axes=axes, steps=steps)
    return leave(b, y, frame, node.y.shape)


def _padded_axes(node: Node) -> list[int]:
    return [axis for axis, widths in enumerate(params.pad_widths(node)) if any(widths)]


@rewrite(
    "Pad",
    phase="layout",
    exactness="exact",
    choices=lambda node: _axis_frames([node.x], _padded_axes(node), scales=False),
    examples=[_SHUFFLED + "y = Pad<pads=[0,1,0,2,0,0,0,3]>(r)"],
)
def lay_out_pad(b: Rewriter, node: Node, frame: Frame) -> Value:
    """Pad a tensor in the layout that it has, or at a rank that is taken."""
    given = params.pad_widths(node)
    widths = [given[group[0].axis] if group else (0, 0) for group in frame]
    pads = [width[side] for side in (0, 1) for width in widths]
    (y,) = b.like(node, enter(b, node.x, frame), pads=pads, axes=None)
    return leave(b, y, frame, node.y.shape)


def _gather_frames(node: Node) -> list[Frame]:
    require(not node.x.constant, "a table has no layout")
    return _axis_frames([node.x], [params.axis(node)], scales=False)


@rewrite(
    "Gather",
    phase="layout",
    exactness="exact",
    choices=_gather_frames,
    examples=["#i=[[1,0],[14,-1]] " + _SHUFFLED + "y = Gather<axis=3>(r, i)"],
)
def lay_out_gather(b: Rewriter, node: Node, frame: Frame) -> Value:
    """Gather by a flat list of indices, in the layout that the data has."""
    x, indices = node.operands
    axis = params.axis(node)
    flat = b.reshape(indices, [indices.size])
    y = b.op("Gather", enter(b, x, frame), flat, axis=locate(frame, axis)[0])
    shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
    return b.reshape(leave(b, y, frame, shape), node.y.shape)


def _reduction_frames(node: Node) -> Iterator[tuple[Frame, tuple[int, ...]]]:
    axes = params.reduced_axes(node)
    stored = stored_frame(node.x)
    require(any(atom.axis in axes for atom in atoms_of(stored)), "there is nothing to reduce")
    for frame in _unique(candidate_frames(stored, lambda atom: atom.axis in axes)):
        reduced = [index for index, group in enumerate(frame) if group and group[0].axis in axes]
        yield frame, tuple(reduced)
        if len(frame) == 4 and not frame[2] and reduced == [3]:  # A reduction of whole images.
            yield frame, (2, 3)


@rewrite(
    REDUCTIONS,
    phase="layout",
    choices=_reduction_frames,
    examples=[_SHUFFLED + "y = ReduceSum<axes=[0,3], keepdims=0>(r)"],
)
def lay_out_reduction(b: Rewriter, node: Node, choice: tuple[Frame, tuple[int, ...]]) -> Value:
    """Reduce a tensor in the layout that it has, or with its axes where the target wants them."""
    frame, reduced = choice
    (y,) = b.like(node, enter(b, node.x, frame), axes=reduced, keepdims=1)
    return b.reshape(leave(b, y, frame, params.kept_shape(node)), node.y.shape)


def _trailing_frames(node: Node) -> list[Frame]:
    require(len(node.outputs) == 1, "the statistics are outputs too")
    normalized = node.x.shape[params.axis(node) :]
    require(all(x.shape == normalized for x in node.operands[1:]), "the scale is broadcast")
    axis, stored = params.axis(node), stored_frame(node.x)
    last = tuple(Atom(index) for index in range(axis, node.x.rank))
    rows = tuple(tuple(atom for atom in group if atom.axis < axis) for group in stored)
    filled = tuple(filter(None, rows))
    two = ((), (), *filled)[-2:] if len(filled) <= 2 else ((), atoms_of(rows))
    frames = [((), *two, last), (atoms_of(rows), last), ((), atoms_of(rows), last)]
    in_place = rows and not rows[-1]
    return _unique([(*rows[:-1], last), *frames] if in_place else frames)


@rewrite(
    "LayerNormalization",
    "RMSNormalization",
    phase="layout",
    choices=_trailing_frames,
    examples=["#s[2,15] #c[2,15] " + _SHUFFLED + "y = LayerNormalization<axis=2>(r, s, c)"],
)
def lay_out_normalization(b: Rewriter, node: Node, frame: Frame) -> Value:
    """Normalize over one last axis, at a rank that is taken."""
    affine = [b.reshape(value, [value.size]) for value in node.operands[1:]]
    (y,) = b.like(node, enter(b, node.x, frame), *affine, axis=-1)
    return leave(b, y, frame, node.y.shape)
