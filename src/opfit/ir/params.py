"""A node's parameters in one form, however the file gave or omitted them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from opfit.ir.graph import Body, Node, Value
from opfit.ir.schemas import PARAMETERS


def has_runtime_parameters(node: Node) -> bool:
    """Whether a shape, axis, bound or the like is computed at run time."""
    return node.op in PARAMETERS and len(node.inputs) > 1


def trip_count(inputs: Sequence[Value | None], body: Body) -> int | None:
    """How often a Loop with these inputs runs, if no condition can end it early."""
    count, condition = inputs[:2]
    going_on = next(iter(body.graph.outputs.values()))
    stays_true = going_on.scalar or going_on is list(body.graph.inputs.values())[1]
    if count is None or count.scalar is None:
        return None
    is_fixed = stays_true and (condition is None or condition.scalar)
    return max(int(count.scalar), 0) if is_fixed else None


def axis(node: Node) -> int:
    """The `axis` attribute, counted from the front."""
    given: int = node["axis"]
    return given + node.x.rank if given < 0 else given


def reduced_axes(node: Node) -> tuple[int, ...]:
    """The axes that a reduction, ArgMax or ArgMin runs over, ascending."""
    if node.op in ("ArgMax", "ArgMin"):
        return (axis(node),)
    if axes := node["axes"]:
        return tuple(sorted({given % node.x.rank for given in axes}))
    return () if node["noop_with_empty_axes"] else tuple(range(node.x.rank))


def kept_shape(node: Node) -> list[int]:
    """The shape of a reduction's result, had it kept its axes."""
    axes = reduced_axes(node)
    return [1 if index in axes else size for index, size in enumerate(node.x.shape)]


def permutation(node: Node) -> tuple[int, ...]:
    return tuple(node["perm"] or reversed(range(node.x.rank)))


def slice_range(start: int, end: int, step: int, size: int) -> range:
    """The indices that ONNX's Slice takes. Unlike Python, it clamps a backward start to 0."""
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def slices(node: Node) -> dict[int, range]:
    """The indices that a Slice takes, for each axis that it does not take whole."""
    count, shape = len(node["starts"]), node.x.shape
    bounds = zip(node["starts"], node["ends"], node["steps"] or (1,) * count)
    taken = {
        given % len(shape): slice_range(start, end, step, shape[given])
        for given, (start, end, step) in zip(node["axes"] or range(count), bounds)
    }
    return {index: taken[index] for index in sorted(taken) if taken[index] != range(shape[index])}


def parts(node: Node) -> list[list[range]]:
    """For each output of a Slice or a Split, the indices that it takes on every axis."""
    if node.op == "Slice":
        cuts = [slices(node)]
    else:
        ends = accumulate((y.shape[axis(node)] for y in node.outputs), initial=0)
        cuts = [{axis(node): range(start, end)} for start, end in pairwise(ends)]
    return [[cut.get(i, range(size)) for i, size in enumerate(node.x.shape)] for cut in cuts]


def pad_widths(node: Node) -> list[tuple[int, int]]:
    """What a Pad adds before and after, on every axis."""
    widths, pads = [(0, 0)] * node.x.rank, node["pads"]
    for index, given in enumerate(node["axes"] or range(node.x.rank)):
        widths[given] = (pads[index], pads[index + len(pads) // 2])
    return widths


def axis_pads(rank: int, index: int, before: int, after: int) -> list[int]:
    """The `pads` of a Pad that touches one axis."""
    pads = [0] * (2 * rank)
    pads[index], pads[index + rank] = before, after
    return pads


def resize_scales(node: Node) -> tuple[float, ...]:
    """The factor on every axis that a Resize maps coordinates by."""
    axes = [given % node.x.rank for given in node["axes"] or range(node.x.rank)]
    given = node["scales"]
    if not given:
        given = [size / node.x.shape[index] for index, size in zip(axes, node["sizes"])]
        if pick := {"not_larger": min, "not_smaller": max}.get(node["keep_aspect_ratio_policy"]):
            given = [pick(given)] * len(axes)
    by_axis = dict(zip(axes, given))
    return tuple(by_axis.get(index, 1.0) for index in range(node.x.rank))


@dataclass(frozen=True, slots=True)
class Window:
    """How a convolution or a pool slides. `pads` lists all the starts, then all the ends."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]

    @property
    def spans(self) -> tuple[int, ...]:
        """The cells from the first tap to the last."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations))

    def attributes(self) -> dict[str, Any]:
        return {
            "kernel_shape": self.kernel,
            "strides": self.strides,
            "dilations": self.dilations if max(self.dilations) > 1 else None,
            "pads": self.pads,
        }


def weights(node: Node) -> tuple[int, ...]:
    """The shape of a convolution's weights."""
    return node.operands[3 if node.op == "QLinearConv" else 1].shape


def window(node: Node) -> Window:
    """A convolution's or pool's window. Resolving SAME padding needs the spatial sizes."""
    kernel = tuple(node["kernel_shape"] or weights(node)[2:])
    ones = (1,) * len(kernel)
    pads = tuple(node["pads"] or (0, 0) * len(kernel))
    given = Window(kernel, node["strides"] or ones, node.get("dilations") or ones, pads)
    mode = node["auto_pad"]
    if mode not in ("SAME_UPPER", "SAME_LOWER") and not node.get("output_shape"):
        return given
    totals = _total_padding(node, given)
    starts = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    ends = [total - start for total, start in zip(totals, starts)]
    return Window(kernel, given.strides, given.dilations, (*starts, *ends))


def _total_padding(node: Node, given: Window) -> list[int]:
    sizes: Any = node.x.dims
    axes = list(zip(sizes[2:], given.strides, given.spans))
    if node.op != "ConvTranspose":
        return [max(0, (math.ceil(n / s) - 1) * s + span - n) for n, s, span in axes]
    wanted = (node["output_shape"] or [n * s for n, s, _ in axes])[-len(axes) :]
    extra = node["output_padding"] or (0,) * len(axes)
    return [max(0, s * (n - 1) + e + span - w) for (n, s, span), e, w in zip(axes, extra, wanted)]
