"""Convolutions, matrix products and gains for each channel in one form: weights and a bias."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opfit.ir import params
from opfit.ir.graph import FLOAT32, Array, Node, Value

_NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")


@dataclass(frozen=True, eq=False)
class Linear:
    """A node whose output channel c is linear in that channel's weights, plus bias[c]."""

    node: Node
    weight: Value
    bias: Value | None
    channel_axis: int
    """Of the input and of the output."""
    weight_axis: int
    """The axis of the weights that runs over the output channels."""
    groups: int = 1

    @property
    def x(self) -> Value:
        return self.node.activations[0]

    @property
    def is_channel_scale(self) -> bool:
        """Whether the weights are one factor for each channel, rather than a matrix."""
        return self.node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul")

    @property
    def is_norm(self) -> bool:
        return self.node.op in _NORMS

    def matrix(self, weights: Array) -> Array:
        """A view of the weights as [groups, outputs, inputs, taps]."""
        if self.is_channel_scale:
            return weights.reshape(-1, 1, 1, 1)
        grouped = weights.reshape(self.groups, -1, weights.shape[1], math.prod(weights.shape[2:]))
        return grouped.swapaxes(1, 2) if self.weight_axis else grouped

    def from_matrix(self, matrix: Array) -> Array:
        is_swapped = self.weight_axis and not self.is_channel_scale
        stored = matrix.swapaxes(1, 2) if is_swapped else matrix
        return np.ascontiguousarray(stored, FLOAT32).reshape(self.weight.shape)

    @property
    def has_patches(self) -> bool:
        return self.node.op in ("Conv", "Gemm", "MatMul")

    def patches(self, x: Array, most: int, random: np.random.Generator) -> Array:
        """What the matrix multiplies, at random places: [groups, places, inputs * taps]."""
        if self.node.op == "Conv":
            window = params.window(self.node)
            rank = len(window.kernel)
            if any(window.pads):
                x = np.pad(x, [(0, 0), (0, 0), *zip(window.pads[:rank], window.pads[rank:])])
            x = sliding_window_view(x, window.spans, tuple(range(2, x.ndim)))
            steps = (1, 1, *window.strides, *window.dilations)
            x = np.moveaxis(x[tuple(slice(None, None, step) for step in steps)], 1, rank + 1)
            places = x.shape[: rank + 1]
        else:
            x = x.reshape(-1, x.shape[-1])
            places = x.shape[:1]
        count = math.prod(places)
        chosen = random.choice(count, min(count, most), replace=False)
        rows = x[np.unravel_index(chosen, places)]
        return rows.reshape(len(chosen), self.groups, -1).swapaxes(0, 1)


def linear(node: Node, added: Value | None = None) -> Linear | None:
    """The node in that form, if it has it. `added` is the constant of an Add fused after it."""
    if node.op == "Mul":
        return _channel_gain(node)
    weight, bias = node.input(1), added or node.input(2)
    if not (weight and weight.constant and weight.dtype == FLOAT32 and weight.size):
        return None
    if node.activations != [node.x] or not node.static:
        return None
    last = node.y.rank - 1
    match node.op:
        case "Conv" | "ConvTranspose":
            weight_axis = int(node.op == "ConvTranspose")
            found = Linear(node, weight, bias, 1, weight_axis, node["group"])
        case "Gemm" if (node["alpha"], node["beta"], node["transA"]) == (1, 1, 0):
            found = Linear(node, weight, bias, 1, 1 - node["transB"])
        case "MatMul" if weight.rank == 2:
            found = Linear(node, weight, bias, last, 1)
        case op if op in _NORMS and weight.rank == 1:
            axis = 1 if node.get("axis") is None else last
            found = Linear(node, weight, bias, axis, 0, weight.size)
            if weight.size != node.y.shape[axis]:
                return None
        case _:
            return None
    channels = node.y.shape[found.channel_axis]
    return found if not bias or (bias.size, *bias.shape[-1:]) == (channels, channels) else None


def _channel_gain(node: Node) -> Linear | None:
    factor = next((value for value in node.operands if value.constant), None)
    if factor is None or len(node.activations) != 1 or node.y.dtype != FLOAT32 or not node.static:
        return None
    axis = varying_axis(factor, node.y)
    if axis is None or node.activations[0].dims != node.y.dims:
        return None
    return Linear(node, factor, None, axis, 0, factor.size)


def varying_axis(constant: Value, tensor: Value) -> int | None:
    """The one axis of a tensor along which a constant that broadcasts against it varies."""
    axes = [axis for axis, size in enumerate(constant.shape) if size > 1]
    return axes[0] + tensor.rank - constant.rank if len(axes) == 1 else None
