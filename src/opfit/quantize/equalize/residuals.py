"""Rotating a transformer's residual stream, which spreads its few huge channels over all of them.

A normalization without its scale and bias commutes with any rotation that keeps the direction of
the mean. Those two go into the products that read it, so the rotation costs the device nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from opfit.analysis.idioms import find_idioms
from opfit.ir import params
from opfit.ir.graph import FLOAT32, Array, Graph, Node, Value
from opfit.ir.schemas import RESHAPES
from opfit.quantize.equalize.constants import with_constants
from opfit.quantize.equalize.regions import output_axis
from opfit.quantize.simulate.layers import find_layers
from opfit.quantize.weights.linear import Linear
from opfit.targets.schemes import Scheme

ROTATE_RESIDUALS = "rotate-residuals"
_MOVES = RESHAPES | {"Gather", "GlobalAveragePool", "ReduceMean", "Slice", "Transpose"}
"""Of a normalization's output too, these give the same with its bias added before or after."""
_NORMS = ("LayerNormalization", "RMSNormalization")


_Place: TypeAlias = tuple[Value, int | None, Linear | None]
"""A tensor, its channel axis, and the normalization whose scale it already has."""


class _NotClosed(Exception):
    """The rotation would reach a node that cannot undo it."""


@dataclass
class Stream:
    channels: int
    axes: dict[Value, int] = field(default_factory=dict)
    sources: dict[Linear, None] = field(default_factory=dict)
    sinks: dict[Linear, Linear | None] = field(default_factory=dict)
    """Each with the normalization before it."""
    norms: dict[Linear, None] = field(default_factory=dict)
    addends: dict[tuple[Node, Value], int] = field(default_factory=dict)
    """Constants, each with its channel axis."""


def find_streams(graph: Graph, scheme: Scheme) -> Iterator[Stream]:
    """Those that several normalizations read."""
    finder, seen = _Finder(graph, scheme), set[Value]()
    seeds = [(node.x, x.channel_axis) for node, x in finder.forms.items() if node.op in _NORMS]
    for x, axis in (
        *seeds,
        *((idiom.x, idiom.details["axes"][-1]) for idiom in finder.idioms.values()),
    ):
        if x not in seen and x.static:
            stream = Stream(x.shape[axis])
            with suppress(_NotClosed):
                finder.grow(stream, x, axis)
                yield from [stream] * (len(stream.norms) > 1)
            seen.update(stream.axes)


class _Finder:
    def __init__(self, graph: Graph, scheme: Scheme) -> None:
        self._graph, self._borders = graph, {*graph.inputs.values(), *graph.output_values}
        # A product's bias counts as its own here, also where the device adds it apart.
        layers = find_layers(graph, 0, replace(scheme, fusions={"MatMul": ("Add",)}), ())
        self.forms = {layer.nodes[0]: layer.linear for layer in layers if layer.linear}
        spelled = (idiom for idiom in find_idioms(graph) if idiom.name == "RMSNorm")
        self.idioms = {node: idiom for idiom in spelled for node in idiom.nodes}

    def grow(self, stream: Stream, seed: Value, axis: int) -> None:
        pending: list[_Place] = [(seed, axis, None)]
        for x, wanted, norm in pending:
            if wanted is None or stream.axes.get(x, wanted) != wanted:
                raise _NotClosed
            if x not in stream.axes:
                stream.axes[x] = wanted
                if x in self._borders or not x.producer:
                    raise _NotClosed
                pending += () if norm else self._upstream(stream, x.producer, wanted)
                for node in self._graph.consumers[x]:
                    pending += self._downstream(stream, node, x, wanted, norm)

    def _downstream(
        self, stream: Stream, node: Node, x: Value, axis: int, norm: Linear | None
    ) -> Iterator[_Place]:
        form, idiom = self.forms.get(node), self.idioms.get(node)
        if idiom and not norm and idiom.details["axes"] == (axis,):
            yield idiom.y, axis, None
        elif form and node.op in (*_NORMS, "Mul") and not norm and form.channel_axis == axis:
            stream.norms[form] = None
            yield node.y, axis, form
        elif form:
            _require_dense(form, axis, norm)
            stream.sinks[form] = norm
        elif node.op in _MOVES or (node.op in ("Add", "Concat") and not norm):
            yield node.y, _axis_after(node, x, axis), norm
        else:
            raise _NotClosed

    def _upstream(self, stream: Stream, node: Node, axis: int) -> Iterator[_Place]:
        if idiom := self.idioms.get(node):
            yield idiom.x, axis, None
        elif form := self.forms.get(node):
            _require_dense(form, axis)
            stream.sources[form] = None
        elif node.op in (*_MOVES, "Add", "Concat"):
            for x in node.operands[: 1 if node.op == "Gather" else None]:
                own = next((at for at in range(x.rank) if _axis_after(node, x, at) == axis), None)
                if not x.constant:
                    yield x, own, None
                elif own is None or x.producer:
                    raise _NotClosed
                else:
                    stream.addends[node, x] = own
        else:
            raise _NotClosed


def _axis_after(node: Node, x: Value, axis: int) -> int | None:
    return output_axis(node, x, axis) if node.static else None


def _require_dense(form: Linear, axis: int, norm: Linear | None = None) -> None:
    if form.is_channel_scale or form.groups > 1 or form.channel_axis != axis:
        raise _NotClosed
    if norm and norm.bias and norm.bias.data.any():
        is_padded = form.node.op.startswith("Conv") and any(params.window(form.node).pads)
        if not form.bias or is_padded or form.node.op == "ConvTranspose":
            raise _NotClosed


def rotate(graph: Graph, stream: Stream) -> Graph:
    rotation = _rotation(stream.channels)
    constants: dict[Node, dict[Value, Array]] = defaultdict(dict)

    def turned(data: Array, axis: int) -> Array:
        return np.moveaxis(np.tensordot(data, rotation, (axis, 0)), -1, axis)

    for (node, x), axis in stream.addends.items():
        constants[node][x] = turned(x.data, axis)
    for form in stream.norms:
        constants[form.node] = {
            x: np.full(x.shape, x is form.weight) for x in form.node.operands if x.constant
        }
    for form in dict.fromkeys((*stream.sinks, *stream.sources)):
        matrix = form.matrix(form.weight.data)
        bias = form.bias.data.ravel() if form.bias else None
        if norm := stream.sinks.get(form):
            if norm.bias and bias is not None:
                bias = bias + matrix[0].sum(axis=2) @ norm.bias.data
            matrix = matrix * norm.weight.data[:, None]
        if form in stream.sinks:
            matrix = turned(matrix, 2)
        if form in stream.sources:
            matrix, bias = turned(matrix, 1), None if bias is None else turned(bias, 0)
        constants[form.node][form.weight] = form.from_matrix(matrix)
        if form.bias and bias is not None:
            holder = form.node if form.bias in form.node.inputs else graph.consumers[form.node.y][0]
            constants[holder][form.bias] = bias
    return with_constants(graph, constants, ROTATE_RESIDUALS)


def _rotation(size: int) -> Array:
    """A random one, but for leaving the vector of ones as it is."""
    random = np.random.default_rng(0)
    bases = (random.standard_normal((size, size)) for _ in range(2))
    first, second = (np.linalg.qr(np.hstack([np.ones((size, 1)), x[:, 1:]]))[0] for x in bases)
    return np.asarray(first @ second.T, FLOAT32)
