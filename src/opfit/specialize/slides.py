"""How a node's output positions depend on its input's, along the axes that are to be tiled."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from opfit.ir import params
from opfit.ir.graph import Node, Value
from opfit.ir.schemas import ELEMENTWISE, REDUCTIONS

Axes: TypeAlias = tuple[int, ...]
"""A tensor's axis for each direction of the tiles."""
Span: TypeAlias = tuple[int, int]
"""From a first position to just before a last."""

CONVOLUTIONS = ("Conv", "ConvTranspose")
_ALONG_ONE_AXIS = ("Concat", "Gather", "LogSoftmax", "Softmax", "Split")
_REPEATING = {("asymmetric", "floor")} | {
    (mode, rounding)
    for mode in ("half_pixel", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


class Slide(NamedTuple):
    """A window over zero padding. The defaults are those of a node that works point by point."""

    span: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    is_transposed: bool = False
    """Each input position spreads over `span` outputs, and the padding is cut off."""

    @property
    def ratio(self) -> Fraction:
        """Output positions for each input position."""
        return Fraction(self.stride) ** (1 if self.is_transposed else -1)

    @property
    def reads_padding(self) -> bool:
        return bool(self.before or self.after or (self.is_transposed and self.span > self.stride))

    def needs(self, wanted: Span) -> Span:
        first, last = wanted[0], wanted[1] - 1
        if self.is_transposed:
            first, last = first + self.before - self.span + 1, last + self.before
            return -(-first // self.stride), last // self.stride + 1
        return first * self.stride - self.before, last * self.stride - self.before + self.span

    def first_made(self, wanted: Span) -> int:
        """Where the output starts, if the node runs on what it needs without any padding."""
        return (
            self.needs(wanted)[0] * self.stride - self.before if self.is_transposed else wanted[0]
        )


class Motion(NamedTuple):
    """One node within tiles."""

    operands: dict[Value, Axes]
    """Those that are cut. The others are the same for every tile."""
    axes: Axes
    """Of its outputs."""
    slides: tuple[Slide, ...]
    changes: dict[str, Any]
    """The attributes with which it runs on a tile, unpadded."""


def motion(node: Node, x: Value, axes: Axes) -> Motion | None:
    """For an operand that is cut along `axes`. None if the node needs them whole."""
    values = (*node.operands, *node.outputs)
    if any(value.dims is None for value in values) or params.has_runtime_parameters(node):
        return None
    if node.op in ELEMENTWISE or node.op == "Concat":
        found = _broadcasting(node, tuple(axis - x.rank for axis in axes))
    elif node.activations != [x] or x is not node.x:
        return None
    elif node.op in (*CONVOLUTIONS, "AveragePool", "MaxPool"):
        found = _sliding(node, axes) if min(axes) > 1 and len(node.outputs) == 1 else None
    elif node.op in ("Pad", "Resize"):
        found = (_padding if node.op == "Pad" else _repeating)(node, axes)
    else:
        moved = _moved_axes(node, axes)
        found = None if moved is None else Motion({x: axes}, moved, (Slide(),) * len(axes), {})
    if found is None:
        return None
    cut = {**found.operands, **dict.fromkeys(node.outputs, found.axes)}
    is_fixed = all(set(open_axes(value)) <= set(cut.get(value, ())) for value in values)
    return found if is_fixed else None


def open_axes(value: Value) -> Axes:
    return tuple(axis for axis, size in enumerate(value.dims or ()) if type(size) is not int)


def _broadcasting(node: Node, from_end: Axes) -> Motion | None:
    if node.op == "Concat" and params.axis(node) - node.y.rank in from_end:
        return None
    operands = {}
    for x in node.operands:
        spans = [-axis <= x.rank and (x.dims or ())[axis] != 1 for axis in from_end]
        if any(spans):
            if x.constant or not all(spans):
                return None
            operands[x] = tuple(axis + x.rank for axis in from_end)
    axes = tuple(axis + node.y.rank for axis in from_end)
    return Motion(operands, axes, (Slide(),) * len(axes), {}) if operands else None


def _sliding(node: Node, axes: Axes) -> Motion | None:
    is_same = node["auto_pad"] in ("SAME_UPPER", "SAME_LOWER")
    is_unit = set(node["strides"] or (1,)) == {1} and node.op != "ConvTranspose"
    if (
        node.get("output_shape")
        or node.get("ceil_mode")
        or (is_same and not node.static and not is_unit)
    ):
        return None
    sized = Value(node.x.dtype, [size if type(size) is int else 1 for size in node.x.dims or ()])
    window = params.window(node.with_inputs([sized, *node.inputs[1:]]))
    rank, pads, is_transposed = len(window.kernel), list(window.pads), node.op == "ConvTranspose"
    extra, slides = list(node.get("output_padding") or (0,) * rank), []
    for i in (axis - 2 for axis in axes):
        ends = pads[i], pads[i + rank] - extra[i]
        slides.append(Slide(window.spans[i], window.strides[i], *ends, is_transposed))
        pads[i] = pads[i + rank] = extra[i] = 0
    pads_with_zeros = node.op in CONVOLUTIONS or node.get("count_include_pad")
    has_gaps = is_transposed and any(slide.span < slide.stride for slide in slides)
    if has_gaps or (any(slide.reads_padding for slide in slides) and not pads_with_zeros):
        return None
    changes = {"auto_pad": None, "pads": pads, "output_padding": extra if any(extra) else None}
    return Motion({node.x: axes}, axes, tuple(slides), changes)


def _padding(node: Node, axes: Axes) -> Motion | None:
    widths = params.pad_widths(node)
    slides = tuple(Slide(1, 1, *widths[axis]) for axis in axes)
    is_zero = node["mode"] == "constant" and not node["constant_value"]
    if not is_zero and any(slide.reads_padding for slide in slides):
        return None
    rest = [(0, 0) if axis in axes else width for axis, width in enumerate(widths)]
    pads = [width[side] for side in (0, 1) for width in rest]
    return Motion({node.x: axes}, axes, slides, {"pads": pads, "axes": None})


def _repeating(node: Node, axes: Axes) -> Motion | None:
    kind = node["coordinate_transformation_mode"], node["nearest_mode"]
    if node["mode"] != "nearest" or kind not in _REPEATING or not (node["scales"] or node.static):
        return None
    scales = params.resize_scales(node)
    if any(scale != int(scale) for scale in scales):
        return None
    slides = tuple(Slide(int(scales[a]), int(scales[a]), is_transposed=True) for a in axes)
    return Motion({node.x: axes}, axes, slides, {"scales": scales, "sizes": None, "axes": None})


def _moved_axes(node: Node, axes: Axes) -> Axes | None:
    """Where the axes go, through a node that works across others alone."""
    rank = node.x.rank
    worked: Sequence[int]
    if node.op == "Transpose":
        return tuple(map(params.permutation(node).index, axes))
    if node.op == "Unsqueeze":
        added = {axis % node.y.rank for axis in node["axes"]}
        kept = [axis for axis in range(node.y.rank) if axis not in added]
        return tuple(kept[axis] for axis in axes)
    if node.op in _ALONG_ONE_AXIS:
        worked = [params.axis(node)]
    elif node.op in REDUCTIONS or node.op == "Squeeze":
        worked = node["axes"] or range(rank)
    elif node.op == "Slice":
        worked = node["axes"] or range(len(node["starts"]))
    elif node.op in ("LayerNormalization", "RMSNormalization"):
        worked = range(params.axis(node), rank)
    elif node.op == "BatchNormalization" and not node["training_mode"]:
        worked = [1]
    elif node.op == "MatMul" and node.operands[1].rank == 2:
        worked = [-1]
    else:
        return None
    across = {axis % rank for axis in worked}
    if across.intersection(axes) or (node.y.rank != rank and node.y.rank != rank - len(across)):
        return None
    gone = across if node.y.rank < rank else ()
    return tuple(axis - sum(other < axis for other in gone) for axis in axes)
