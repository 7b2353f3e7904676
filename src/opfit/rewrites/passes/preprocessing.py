"""Folding what a model does to a raw frame into its first convolution.

A Cast, a Transpose, a new channel order and arithmetic for each channel are all one affine map of
the pixels. The convolution's weights take the order and the scale, and its bias the mean. Where it
pads, the mean must come off before it: as the input's zero point if that can be, or else by an Add.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from opfit.analysis.work import macs
from opfit.ir import params
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT32, FLOATS, Array, Graph, Node, Origin, Value
from opfit.ir.schemas import RESHAPES
from opfit.ir.views import View
from opfit.rewrites.base import Declined, known, require
from opfit.rewrites.fuse.layers import batch_norm_affine, channel_affine

FOLD_PREPROCESSING = "fold-preprocessing"
_UINT8 = np.dtype("uint8")
_CHANNEL_COUNTS = (3, 4, 1)
_NEGLIGIBLE_LEVELS = 1e-4  # What float32 makes of a whole mean, on its way through a scale.


class _Pixels(NamedTuple):
    """A tensor that is `frame[channels] * scale + shift`, with its axes in some order."""

    frame: Value
    axes: str
    """A letter of "nchw" for each axis, or "1" for one of size 1."""
    channels: Array
    scale: Array
    shift: Array
    origin: Origin


def fold_preprocessing(
    graph: Graph, accepts: Callable[[Node], bool], pinned: Collection[Node]
) -> Graph:
    found = {x: pixels for x in graph.inputs.values() if (pixels := _as_frame(x))}
    if not found or not any(map(macs, graph.nodes)):
        return graph
    for node in (each for each in graph.nodes if each.static and each not in pinned):
        if node.activations and all(x in found for x in node.activations):
            with suppress(Declined):
                found.update(zip(node.outputs, _traced(node, [found[x] for x in node.activations])))
    folder = _Folder(accepts)

    def replace(old: Node, _: Node) -> Sequence[Value] | None:
        if old.op == "Conv" and old not in pinned:
            pad = old.x.made_by("Pad")
            pad = pad if pad and pad not in pinned and _pads_with_zeros(pad) else None
            if (x := found.get((pad or old).x)) and _takes_weights(old, x):
                return [folder.convolution(old, x, pad)]
        if (y := found.get(old.y)) and len(old.outputs) == 1 and _saves_nodes(y):
            return [folder.tensor(y, old.y)]
        return None

    return rebuild(graph, replace)


def _as_frame(x: Value) -> _Pixels | None:
    if x.dtype != _UINT8 or not x.static or x.rank not in (3, 4) or not (axes := _frame_axes(x)):
        return None
    count = x.shape[axes.index("c")]
    unchanged = np.arange(count), np.ones(count), np.zeros(count)
    return _Pixels(x, _labelled(axes, x.shape), *unchanged, Origin())


def _frame_axes(frame: Value) -> str | None:
    ways = ((count, axes) for count in _CHANNEL_COUNTS for axes in ("nhwc", "nchw"))
    own = ((count, axes[-frame.rank :]) for count, axes in ways)
    return next((axes for count, axes in own if frame.shape[axes.index("c")] == count), None)


def _labelled(axes: str, shape: Sequence[int]) -> str:
    return "".join("1" if size == 1 else axis for axis, size in zip(axes, shape))


def _traced(node: Node, given: Sequence[_Pixels]) -> list[_Pixels]:
    """What the node's outputs are of the frame."""
    x = given[0]._replace(origin=given[0].origin.merged(node.origin))
    require(not params.has_runtime_parameters(node), "a parameter is computed")
    if node.op == "Cast":
        require(node.y.dtype in FLOATS, "it casts to no float")
        return [x]
    if node.op == "Transpose":
        return [x._replace(axes="".join(x.axes[axis] for axis in params.permutation(node)))]
    if node.op in RESHAPES:
        return [x._replace(axes=_reshaped(x.axes, node.x.shape, node.y.shape))]
    if node.op in ("Gather", "Slice", "Split"):
        return [_picked(x, node, y, taken) for y, taken in zip(node.outputs, _parts(node, x))]
    if node.op == "Concat":
        return [_joined(node, [x, *given[1:]])]
    require(node.y.dtype in FLOATS and len(given) == 1, "it is integer, or mixes pixels")
    scale, shift = _affine(node, x)
    require(np.isfinite([scale, shift]).all() and scale.all(), "it loses the pixels")
    return [x._replace(scale=x.scale * scale, shift=x.shift * scale + shift)]


def _reshaped(axes: str, before: Sequence[int], after: Sequence[int]) -> str:
    require([n for n in before if n != 1] == [n for n in after if n != 1], "it merges or cuts axes")
    letters = iter(axes.replace("1", ""))
    return "".join("1" if size == 1 else next(letters) for size in after)


def _parts(node: Node, x: _Pixels) -> list[Array]:
    """The channels that each output takes."""
    require("c" in x.axes, "there is one channel")
    axis = x.axes.index("c")
    if node.op == "Gather":
        require(params.axis(node) == axis and node.operands[1].rank <= 1, "it picks no channels")
        return [known(node.operands[1]).ravel()]
    parts = params.parts(node)
    whole = [range(size) for size in node.x.shape]
    require(
        all([*part[:axis], whole[axis], *part[axis + 1 :]] == whole for part in parts), "it crops"
    )
    return [np.array(part[axis], int) for part in parts]


def _picked(x: _Pixels, node: Node, y: Value, taken: Array) -> _Pixels:
    require(0 < taken.size <= max(_CHANNEL_COUNTS), "it takes no channel, or too many")
    axes = x.axes if y.rank == node.x.rank else x.axes.replace("c", "")
    channels, scale, shift = (each[taken] for each in (x.channels, x.scale, x.shift))
    return x._replace(axes=_labelled(axes, y.shape), channels=channels, scale=scale, shift=shift)


def _joined(node: Node, parts: Sequence[_Pixels]) -> _Pixels:
    axis, first = params.axis(node), parts[0]
    axes = {each.axes[:axis] + "c" + each.axes[axis + 1 :] for each in parts}
    are_channels = all(each.axes[axis] in "c1" and each.frame is first.frame for each in parts)
    require(
        len(parts) == len(node.inputs) and len(axes) == 1 and are_channels, "it joins no channels"
    )
    require((joined := axes.pop()).count("c") == 1, "it joins along a new axis")
    origin = first.origin
    for each in parts:
        origin = origin.merged(each.origin)
    channels, scale, shift = map(
        np.concatenate, zip(*((p.channels, p.scale, p.shift) for p in parts))
    )
    return _Pixels(first.frame, _labelled(joined, node.y.shape), channels, scale, shift, origin)


def _affine(node: Node, x: _Pixels) -> tuple[Array, Array]:
    axis = x.axes.find("c")
    if node.op == "BatchNormalization":
        require(axis == 1 or (axis < 0 and node.x.shape[1] == 1), "it is not for each channel")
        return batch_norm_affine(node)
    require(node.op in ("Add", "Div", "Mul", "Sub"), "it is not affine")
    return channel_affine(node, range(axis, axis + 1))[1:]


def _pads_with_zeros(pad: Node) -> bool:
    if not pad.static or len(pad.inputs) > 1 or pad["mode"] != "constant" or pad["constant_value"]:
        return False
    return params.pad_widths(pad)[:2] == [(0, 0)] * 2


def _takes_weights(node: Node, x: _Pixels) -> bool:
    """Whether the node is a plain convolution of the image, with float weights of its own."""
    if node.op != "Conv" or not node.static or node["group"] != 1 or node.x.rank != 4:
        return False
    is_upright = all(axis in (letter, "1") for axis, letter in zip(x.axes, "nchw"))
    return is_upright and all(each.constant and not each.producer for each in node.operands[1:])


def _saves_nodes(x: _Pixels) -> bool:
    """A Cast or a view alone is as short as it can be."""
    count = x.frame.shape[(_frame_axes(x.frame) or "").index("c")]
    return len(x.channels) == count and bool(x.shift.any() or (x.scale != 1).any())


class _Folder:
    """Makes the nodes, and reads each frame only once in each way."""

    def __init__(self, accepts: Callable[[Node], bool]) -> None:
        self._b, self._accepts = Builder(), accepts
        self._images: dict[tuple[Value, float, int], Value] = {}

    def convolution(self, conv: Node, x: _Pixels, pad: Node | None) -> Value:
        b, weights, bias = self._b, known(conv.operands[1]).astype(float), conv.input(2)
        image, mixing, shift = self._read(x)
        if (pad or any(params.window(conv).pads)) and shift.any():
            image, mixing, shift = self._centred(image, mixing, shift)
        image = b.cast(image, conv.x.dtype)
        image = b.like(pad, image)[0] if pad else image
        offsets = (known(bias) if bias else 0) + np.einsum("ochw,c->o", weights, shift)
        folded = np.einsum("ochw,cf->ofhw", weights, mixing)
        b.origin = conv.origin.merged(x.origin).through(FOLD_PREPROCESSING)
        parameters = (b.constant(each, image.dtype) for each in (folded, offsets))
        return b.like(conv, image, *parameters)[0]

    def tensor(self, x: _Pixels, like: Value) -> Value:
        """For any other reader: one operator on the frame at most."""
        b, (image, mixing, shift) = self._b, self._read(x)
        if np.array_equal(mixing, np.eye(len(mixing))):
            image = self._shifted(image, shift)
        else:
            image = self._mixed(image, mixing, shift)
        order = sorted(range(4), key=lambda axis: x.axes.find("nchw"[axis]))
        view = View(View.transposing(image.shape, order).digits, like.shape)
        return b.cast(b.view(image, view), like.dtype)

    def _read(self, x: _Pixels) -> tuple[Value, Array, Array]:
        """The frame as a float NCHW image, with the matrix and the shift that lead on to `x`."""
        b, frame, axes = self._b, x.frame, _frame_axes(x.frame) or ""
        b.origin = x.origin.through(FOLD_PREPROCESSING)
        means = -x.shift / x.scale
        # The largest scale stays on the input, so that no weight sinks under float16's range.
        step = float(np.float32(abs(x.scale).max()))
        zero = int(np.clip(np.rint(means.mean()), 0, 255))
        reader = b.op("DequantizeLinear", frame, np.array(step, FLOAT32), np.array(zero, _UINT8))
        if not (reader.producer and self._accepts(reader.producer)):
            reader, step, zero = b.cast(frame, FLOAT32), 1.0, 0
        if (frame, step, zero) not in self._images:
            view = View.transposing(frame.shape, [axes.index(a) for a in "nchw" if a in axes])
            batched = View(view.digits, (1, *view.shape)[-4:])
            self._images[frame, step, zero] = b.view(reader, batched)
        image = self._images[frame, step, zero]
        mixing = np.eye(image.shape[1])[x.channels] * (x.scale / step)[:, None]
        mixing = np.where(abs(mixing - 1) < 1e-6, 1, mixing)
        left = np.where(abs(zero - means) < _NEGLIGIBLE_LEVELS, 0, zero - means)
        return image, mixing, left * x.scale

    def _centred(self, image: Value, mixing: Array, shift: Array) -> tuple[Value, Array, Array]:
        """The same map with no shift left, which the zeros of a padding would lack."""
        own, none = np.linalg.lstsq(mixing, shift)[0], np.zeros_like(shift)
        if np.allclose(mixing @ own, shift, 1e-9, 1e-12):
            return self._shifted(image, own), mixing, none
        return self._mixed(image, mixing, shift), np.eye(len(shift)), none

    def _shifted(self, image: Value, shift: Array) -> Value:
        return self._b.add(image, shift.reshape(-1, 1, 1).astype(FLOAT32)) if shift.any() else image

    def _mixed(self, image: Value, mixing: Array, shift: Array) -> Value:
        weights, bias = mixing[..., None, None].astype(FLOAT32), shift.astype(FLOAT32)
        return self._b.op("Conv", image, weights, bias, kernel_shape=(1, 1))
