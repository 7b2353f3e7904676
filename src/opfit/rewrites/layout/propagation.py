"""One transfer rule for each operator family: the same operator, in another layout."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from opfit.ir import params
from opfit.ir.graph import Node, Value
from opfit.ir.opsets import SOFTMAXES
from opfit.ir.schemas import ELEMENTWISE, REDUCTIONS, RESHAPES
from opfit.ir.views import trace, view_of
from opfit.rewrites.base import Declined, Replacement, Rewriter, require, rewrite
from opfit.rewrites.layout.layouts import (
    Atom,
    Layout,
    atoms_of,
    candidate_layouts,
    enter,
    is_interleaved,
    is_shuffled,
    leave,
    locate,
    plain_layout,
    stored_layout,
)

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_SHUFFLED = "x[2,3,4,5] | t = Transpose<perm=[2,0,3,1]>(x) r = Reshape<shape=[2,2,2,15]>(t) "


@rewrite(
    RESHAPES,
    "Transpose",
    phase="layout",
    exactness="exact",
    examples=["x[2,1,3] | y = Transpose<perm=[1,0,2]>(x)"],
)
def lay_out_views(b: Rewriter, node: Node) -> Value:
    """Reshapes and Transposes are merged, cancelled, or split into lower ranks."""
    if (view := view_of(node)) is None:
        raise Declined("the tensor is empty")
    return b.view(node.x, view)


def _latest_first(values: Iterable[Value]) -> list[Value]:
    """Where layouts tie, follow the newest tensor: the region ahead is likelier to be like it."""

    def age(value: Value) -> int:
        producer = trace(value)[0].producer
        return -producer.serial if producer else 1

    return sorted(dict.fromkeys(values), key=age)


def _unique(layouts: Iterable[Layout]) -> list[Layout]:
    return list(dict.fromkeys(layouts))


def _aligned(x: Value, rank: int) -> dict[int, int]:
    return {rank - x.rank + axis: axis for axis in range(x.rank)}


def _broadcast_layouts(operands: Sequence[Value], shape: Sequence[int]) -> list[Layout]:
    padded = [(1,) * (len(shape) - x.rank) + x.shape for x in operands]

    def role(atom: Atom) -> Hashable:
        return tuple(sizes[atom.axis] == 1 for sizes in padded)

    leads = _latest_first(x for x in operands if x.shape == tuple(shape) and not x.constant)
    # A shuffle that spreads has to be undone later on, at a cost that is not seen from here.
    leads = [x for x in leads if not is_shuffled(x)] or leads
    stored = [stored_layout(x) for x in leads[:2]] or [plain_layout(shape)]
    options = [list(candidate_layouts(layout, role)) for layout in stored]
    return _unique(
        [*(layouts[0] for layouts in options), *(f for layouts in options for f in layouts)]
    )


def _elementwise_layouts(node: Node) -> list[Layout]:
    if node.op in _QUANTIZERS:
        require(node.operands[1].size == 1, "the scale varies along an axis")
        return _broadcast_layouts([node.x], node.y.shape)
    return _broadcast_layouts(node.operands, node.y.shape)


@rewrite(
    ELEMENTWISE,
    _QUANTIZERS,
    phase="layout",
    exactness="exact",
    choices=_elementwise_layouts,
    examples=[_SHUFFLED + "y = Relu(r)", "#c[2,1,15] " + _SHUFFLED + "y = Mul(r, c)"],
)
def lay_out_elementwise(b: Rewriter, node: Node, layout: Layout) -> Value:
    """Run an elementwise operator in the layout of its input, or at a rank that is taken."""
    rank = node.y.rank
    operands = [
        x if x.size == 1 and x.rank == 0 and x.constant else enter(b, x, layout, _aligned(x, rank))
        for x in (node.operands[:1] if node.op in _QUANTIZERS else node.operands)
    ]
    (y,) = b.like(node, *operands, *node.inputs[len(operands) :])
    return leave(b, y, layout, node.y.shape)


@rewrite(
    "Expand",
    phase="layout",
    exactness="exact",
    choices=lambda node: _broadcast_layouts([node.x], node.y.shape),
    examples=["x[3,1,1,2,1] | y = Expand<shape=[2,3,4,2,2,5]>(x)"],
)
def lay_out_expand(b: Rewriter, node: Node, layout: Layout) -> Value:
    """Expand at a rank that is taken."""
    x = enter(b, node.x, layout, _aligned(node.x, node.y.rank))
    shape = enter(Rewriter(), node.y.twin(), layout).shape
    return leave(b, b.op("Expand", x, shape=shape), layout, node.y.shape)


def _axis_layouts(leads: Iterable[Value], axes: Sequence[int], scales: bool) -> list[Layout]:
    """Layouts in which each of `axes` is an axis of its own, or with `scales`, leads one."""

    def role(atom: Atom) -> Hashable:
        return atom.axis if atom.axis in axes else None

    layouts: list[Layout] = []
    for x in _latest_first(leads)[:2]:
        stored = stored_layout(x, axes)
        options = list(candidate_layouts(stored, role))
        if scales:
            options = [stored, *options, *(f for layout in options for f in _led_by(layout, axes))]
        layouts += [f for f in options if all(a.size for group in f for a in group[1:])]
    return _unique(layouts)


def _led_by(layout: Layout, axes: Sequence[int]) -> Iterator[Layout]:
    """The layout, as an image, with its first whole axis joined to the group after it."""
    if len(layout) == 4 and layout[0] and layout[0][0].axis in axes:
        yield (), layout[0] + layout[1], *layout[2:]


def _keeps_runs(node: Node) -> bool:
    """Whether the operator takes or adds whole runs of cells, so that a longer run does as well."""
    return node.op in ("Concat", "Split")


def _single_axis_layouts(node: Node) -> list[Layout]:
    require(node.x.rank, "a scalar has no axis")
    leads = node.activations if node.op == "Concat" else [node.x]
    largest = max(x.size for x in leads)
    leads = [x for x in leads if x.size == largest]
    return _axis_layouts(leads, [params.axis(node)], _keeps_runs(node))


@rewrite(
    SOFTMAXES,
    ("ArgMax", "ArgMin", "Concat", "CumSum", "LpNormalization", "Split", "TopK"),
    phase="layout",
    exactness="exact",
    choices=_single_axis_layouts,
    examples=[
        _SHUFFLED + "y = Softmax<axis=1>(r)",
        _SHUFFLED + "y = ArgMax<axis=3, keepdims=0>(r)",
        _SHUFFLED + "y, z = Split<axis=3, split=[6,9]>(r)",
        "a[2,1,3] c[2,2,3] | y = Concat<axis=1>(a, c, a)",
        "a[2,1,3] | y = Concat<axis=1>(a, a)",
    ],
)
def lay_out_axis(b: Rewriter, node: Node, layout: Layout) -> Replacement:
    """Run an operator that works along one axis with that axis where the target wants it."""
    axis = params.axis(node)
    index, scale = locate(layout, axis)
    changes: dict[str, Any] = {"axis": index}
    shapes = [y.shape for y in node.outputs]
    if node.op == "Split":
        changes["split"] = [shape[axis] * scale for shape in shapes]
    elif node.op in ("ArgMax", "ArgMin"):
        changes["keepdims"] = 1
        shapes = [(*node.x.shape[:axis], 1, *node.x.shape[axis + 1 :])]
    results = b.like(node, *(enter(b, x, layout) for x in node.operands), **changes)
    return [
        b.reshape(leave(b, result, layout, shape), y.shape)
        for result, shape, y in zip(results, shapes, node.outputs)
    ]


def _slice_layouts(node: Node) -> list[Layout]:
    taken = params.slices(node)
    return _axis_layouts([node.x], list(taken), all(part.step == 1 for part in taken.values()))


@rewrite(
    "Slice",
    phase="layout",
    exactness="exact",
    choices=_slice_layouts,
    examples=[
        _SHUFFLED + "y = Slice<starts=[1], ends=[2], axes=[0]>(r)",
        _SHUFFLED + "y = Slice<starts=[1,-1], ends=[2,-99], axes=[1,3], steps=[1,-2]>(r)",
    ],
)
def lay_out_slice(b: Rewriter, node: Node, layout: Layout) -> Value:
    """Slice a tensor in the layout that it has, or at a rank that is taken."""
    bounds = []
    for axis, part in params.slices(node).items():
        index, scale = locate(layout, axis)
        end = part.stop * scale if part.stop >= 0 else -node.x.shape[axis] - 1
        bounds.append((part.start * scale, end, index, part.step))
    require(bounds, "it takes everything")
    starts, ends, axes, steps = zip(*bounds)
    y = b.op("Slice", enter(b, node.x, layout), starts=starts, ends=ends, axes=axes, steps=steps)
    return leave(b, y, layout, node.y.shape)


def _padded_axes(node: Node) -> list[int]:
    return [axis for axis, widths in enumerate(params.pad_widths(node)) if any(widths)]


@rewrite(
    "Pad",
    phase="layout",
    exactness="exact",
    choices=lambda node: _axis_layouts([node.x], _padded_axes(node), scales=False),
    examples=[_SHUFFLED + "y = Pad<pads=[0,1,0,2,0,0,0,3]>(r)"],
)
def lay_out_pad(b: Rewriter, node: Node, layout: Layout) -> Value:
    """Pad a tensor in the layout that it has, or at a rank that is taken."""
    given = params.pad_widths(node)
    widths = [given[group[0].axis] if group else (0, 0) for group in layout]
    pads = [width[side] for side in (0, 1) for width in widths]
    (y,) = b.like(node, enter(b, node.x, layout), pads=pads, axes=None)
    return leave(b, y, layout, node.y.shape)


def _gather_layouts(node: Node) -> list[Layout]:
    require(not node.x.constant, "a table has no layout")
    return _axis_layouts([node.x], [params.axis(node)], scales=False)


@rewrite(
    "Gather",
    phase="layout",
    exactness="exact",
    choices=_gather_layouts,
    examples=["#i=[[1,0],[14,-1]] " + _SHUFFLED + "y = Gather<axis=3>(r, i)"],
)
def lay_out_gather(b: Rewriter, node: Node, layout: Layout) -> Value:
    """Gather by a flat list of indices, in the layout that the data has."""
    x, indices = node.operands
    axis = params.axis(node)
    flat = b.reshape(indices, [indices.size])
    y = b.op("Gather", enter(b, x, layout), flat, axis=locate(layout, axis)[0])
    shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
    return b.reshape(leave(b, y, layout, shape), node.y.shape)


def _reduction_layouts(node: Node) -> Iterator[tuple[Layout, tuple[int, ...]]]:
    axes = params.reduced_axes(node)
    stored = stored_layout(node.x)
    require(any(atom.axis in axes for atom in atoms_of(stored)), "there is nothing to reduce")
    for layout in _unique(candidate_layouts(stored, lambda atom: atom.axis in axes)):
        reduced = [index for index, group in enumerate(layout) if group and group[0].axis in axes]
        yield layout, tuple(reduced)
        if len(layout) == 4 and not layout[2] and reduced == [3]:  # A reduction of whole images.
            yield layout, (2, 3)


@rewrite(
    REDUCTIONS,
    phase="layout",
    choices=_reduction_layouts,
    examples=[_SHUFFLED + "y = ReduceSum<axes=[0,3], keepdims=0>(r)"],
)
def lay_out_reduction(b: Rewriter, node: Node, choice: tuple[Layout, tuple[int, ...]]) -> Value:
    """Reduce a tensor in the layout that it has, or with its axes where the target wants them."""
    layout, reduced = choice
    (y,) = b.like(node, enter(b, node.x, layout), axes=reduced, keepdims=1)
    return b.reshape(leave(b, y, layout, params.kept_shape(node)), node.y.shape)


def _trailing_layouts(node: Node) -> list[Layout]:
    require(len(node.outputs) == 1, "the statistics are outputs too")
    normalized = node.x.shape[params.axis(node) :]
    require(all(x.shape == normalized for x in node.operands[1:]), "the scale is broadcast")
    axis, stored = params.axis(node), stored_layout(node.x)
    last = tuple(Atom(index) for index in range(axis, node.x.rank))
    rows = tuple(tuple(atom for atom in group if atom.axis < axis) for group in stored)
    filled = tuple(filter(None, rows))
    two = ((), (), *filled)[-2:] if len(filled) <= 2 else ((), atoms_of(rows))
    layouts = [((), *two, last), (atoms_of(rows), last), ((), atoms_of(rows), last)]
    in_place = rows and not rows[-1]
    return _unique([(*rows[:-1], last), *layouts] if in_place else layouts)


@rewrite(
    "LayerNormalization",
    "RMSNormalization",
    phase="layout",
    choices=_trailing_layouts,
    examples=["#s[2,15] #c[2,15] " + _SHUFFLED + "y = LayerNormalization<axis=2>(r, s, c)"],
)
def lay_out_normalization(b: Rewriter, node: Node, layout: Layout) -> Value:
    """Normalize over one last axis, at a rank that is taken."""
    affine = [b.reshape(value, [value.size]) for value in node.operands[1:]]
    (y,) = b.like(node, enter(b, node.x, layout), *affine, axis=-1)
    return leave(b, y, layout, node.y.shape)


@rewrite(
    "Transpose",
    phase="fuse",
    exactness="exact",
    examples=[
        "x[4,2,6,3] #w[6,5] #c[5] | t = Transpose<perm=[0,2,1,3]>(x) h = Reshape<shape=[4,6,6]>(t) "
        "p = MatMul(h, w) a = Add(p, c) r = Reshape<shape=[2,2,2,3,5]>(a) "
        "y = Transpose<perm=[0,2,1,3,4]>(r)"
    ],
)
def reorder_rows_first(b: Rewriter, node: Node) -> Value:
    """A projection's rows are reordered ahead of it, in the move that joins its heads."""
    order = params.permutation(node)
    require(order[-1] == node.x.rank - 1, "it moves the columns")
    x, bias = _before_reshapes(b, node.x), None
    if x.made_by("Add"):
        x, bias = sorted(b.absorb(x, "Add").operands, key=lambda each: bool(each.constant))
        x = _before_reshapes(b, x)
    product = b.absorb(x, "Gemm", "MatMul")
    require(product.static and not product.get("transA"), "it has no rows")
    (x, weights, *given), columns = product.operands, node.x.shape[-1]
    require(weights.constant and weights.rank == 2 and product.y.shape[-1] == columns, "no layer")
    shifts = filter(None, (*given, bias))
    require(all(c.constant and c.shape[-1:] == (c.size,) for c in shifts), "the bias is no vector")
    require(is_interleaved(x), "its input is not moved anyway")
    rows = b.transpose(b.reshape(x, (*node.x.shape[:-1], -1)), order)
    (y,) = b.like(product, b.view(*trace(b.reshape(rows, x.shape))), weights, *given)
    return b.reshape(b.add(y, b.reshape(bias, [-1])) if bias else y, node.y.shape)


def _before_reshapes(b: Rewriter, x: Value) -> Value:
    while x.made_by(*RESHAPES):
        x = b.absorb(x, *RESHAPES).x
    return x
