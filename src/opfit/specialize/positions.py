"""What a decoder computes from nothing but the count of earlier tokens: masks and positions.

An export reads that count off the shape of its cache. A static cache no longer shows it, so the
host computes the same values from an input, by the model's own nodes. Which values those are, and
how their shapes grow, shows in the model specialized at two counts.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOATS, INT64, SMALL_BYTES, Graph, Node, Origin, Value
from opfit.ir.shape_inference import ShapeError, frozen
from opfit.rewrites.passes.masks import TAME_FILL
from opfit.samples.text import MASK
from opfit.specialize.decoder import Decoder
from opfit.specialize.sizes import restated

POSITION = "position"


class Positions:
    """The keys of a step are `past` slots of the cache, used from the first on, then its own."""

    def __init__(
        self,
        decoder: Decoder,
        length: int,
        sized: Mapping[int, Mapping[Value, Value]],
    ) -> None:
        """`sized` has what stands for each value at two counts. The larger fills the cache."""
        self._decoder, self._length = decoder, length
        self._fewer, self._past = sorted(sized)
        self._few, self._full = sized[self._fewer], sized[self._past]
        self._b = Builder()
        self.input = Value(INT64, (1,), POSITION)
        self._count = self._b.op("Min", self._b.op("Max", self.input, 0), self._past)
        self._made: dict[Value, Value] = {}

    @cached_property
    def own(self) -> Value:
        """The position of each token of the step, as [1, length]."""
        return _named(self._b.add(self._count, np.arange(self._length)[np.newaxis]), "own")

    def varies(self, value: Value) -> bool:
        """Whether a value of the open graph is constant at any one count, but not the same."""
        few, full = self._few.get(value), self._full.get(value)
        if not (few and full and full.constant):
            return False
        return few.dims != full.dims or not np.array_equal(few.data, full.data)

    def at_run_time(self, value: Value) -> Value:
        """A value that varies, in the shape that it has when the cache is full."""
        b, result = self._b, self._computed(value)
        few, full = self._few[value].shape, self._full[value].shape
        for axis in (axis for axis in range(len(full)) if few[axis] != full[axis]):
            if full[axis] != self._past + self._length:
                raise ShapeError(f"{value.name!r} grows with the cache, but not as its keys do")
            result = b.op("Gather", result, self._keys, axis=axis)
        # No row of such a mask is hidden whole, so a modest fill does what a huge one did.
        if few != full and result.dtype in FLOATS:
            result = b.op("Where", b.op("Greater", result, -TAME_FILL), result, -TAME_FILL)
        return _named(result, f"{value.name}/step")

    def hiding(self, mask: Value, window: int | None = None) -> Value:
        """An additive mask that also hides later tokens, unused slots and keys out of reach."""
        visible = _named(self._visible(window), f"visible_{window or 'all'}")
        return self._b.op("Where", visible, mask, -TAME_FILL)

    @cached_property
    def _keys(self) -> Value:
        """The position of each key. An unused slot has that of the step's last token."""
        b, own = self._b, self._b.reshape(self.own, (-1,))
        slots = b.op("Min", np.arange(self._past), b.add(self._count, self._length - 1))
        return b.concat([slots, own], 0)

    def _visible(self, window: int | None) -> Value:
        b, length = self._b, self._length
        is_used = b.op("Less", np.r_[: self._past, [-1] * length], self._count)
        age = b.sub(b.reshape(self.own, (length, 1)), self._keys)
        seen = b.op("And", is_used, b.op("Greater", age, -1))
        return b.op("And", seen, b.op("Less", age, window)) if window else seen

    def _computed(self, value: Value) -> Value:
        """By the model's own nodes, in the shape that it has in the original."""
        pending, needed = [value], set[Node]()
        while pending:
            x = pending.pop()
            if x in self._made or (x.producer in needed and self.varies(x)):
                continue
            if not self.varies(x):
                self._made[x] = self._full.get(x, x)
            elif x.producer is None or x.producer.op in ("Shape", "Size"):
                self._made[x] = self._source(x)
            else:
                needed.add(x.producer)
                pending += x.producer.operands
        for node in sorted(needed, key=lambda node: node.serial):
            outputs = [*map(self._open, node.outputs)]
            restated(node, [x and self._made[x] for x in node.inputs], outputs, node.origin)
            self._made.update(zip(node.outputs, outputs))
        return self._made[value]

    def _open(self, value: Value) -> Value:
        few, full = self._few[value], self._full[value]
        dims = [size if size == other else None for size, other in zip(full.shape, few.shape)]
        return _named(Value(full.dtype, dims), value.name)

    def _source(self, value: Value) -> Value:
        """Shapes and positions grow in step with the count. The mask is all ones."""
        b, few, full = self._b, self._few[value].data, self._full[value].data
        if value.producer is None and self._decoder.counted[value.name] == MASK:
            sizes = self._linear(np.array(few.shape), np.array(full.shape))
            one = np.ones((1,) * full.ndim, full.dtype)
            return Node("Expand", [Value.of(one), sizes], {}, [self._open(value)], Origin()).y
        return b.cast(self._linear(few.astype(INT64), full.astype(INT64)), value.dtype)

    def _linear(self, few: np.ndarray, full: np.ndarray) -> Value:
        slope = np.asarray((full - few) // (self._past - self._fewer))
        grown = self._b.mul(self._b.reshape(self._count, ()), slope)
        return self._b.add(grown, np.asarray(full - slope * self._past))


class OnHost(NamedTuple):
    graph: Graph
    nodes: list[str]
    """The names of those that read only the position."""
    results: dict[str, Value]
    """What `Positions` gave, under names that are the same for a step of any length."""


def on_host(graph: Graph) -> OnHost:
    """With each node that reads only the position made once: every layer slices the mask anew."""
    reached, results = {graph.inputs[POSITION]}, dict[str, Value]()
    made: dict[Hashable, Node] = {}

    def merge(old: Node, node: Node) -> Sequence[Value] | None:
        if not node.activations or not reached.issuperset(node.activations):
            return None
        key = node.op, frozen(node.attrs), len(node.outputs), *map(_identity, node.inputs)
        if key not in made:
            origin = Origin((f"{POSITION}/{node.op}_{len(made)}",))
            outputs = [y.twin("") for y in node.outputs]
            made[key] = Node(node.op, node.inputs, node.attrs, outputs, origin)
            reached.update(outputs)
        pairs = zip(old.outputs, made[key].outputs)
        results.update((x.name, y) for x, y in pairs if x.name.startswith(f"{POSITION}/"))
        return made[key].outputs

    return OnHost(rebuild(graph, merge), [node.name for node in made.values()], results)


def _named(value: Value, name: str) -> Value:
    value.name = value.name or f"{POSITION}/{name.lstrip('/')}"
    return value


def _identity(x: Value | None) -> Hashable:
    is_small = x and x.constant and x.nbytes <= SMALL_BYTES
    return (x.dtype, x.dims, x.data.tobytes()) if x and is_small else x
