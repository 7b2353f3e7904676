"""A Where that guards something, as arithmetic on values that stay finite.

A product with a mask is a Where only if what it drops is finite. So a function that is guarded gets
a harmless argument wherever its result is dropped, and an infinite fill is put off until the
function that makes it finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from opfit.analysis.finite import leaves_domain, non_finite_readers, non_finite_values
from opfit.analysis.masks import LEAST_FILL
from opfit.ir import params
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOATS, Graph, Node, Value
from opfit.ir.schemas import ELEMENTWISE
from opfit.ir.views import trace, view_of
from opfit.rewrites.base import Declined, require
from opfit.rewrites.decompose.logic import blend

GUARDS_AS_ARITHMETIC = "guards-as-arithmetic"
_HARMLESS = {
    **dict.fromkeys(("Acos", "Asin", "Atanh", "Cosh", "Exp", "Sinh", "Tan"), (0, 0)),
    **dict.fromkeys(("Acosh", "Log", "Pow", "Reciprocal", "Sqrt"), (0, 1)),
    **dict.fromkeys(("Div", "Mod"), (1, 1)),
}
"""For each function that can leave its domain, the input that does it and a value that does not."""
_MAX_DEPTH = 32


class _Filled(NamedTuple):
    """A tensor that is `x` where `keep` is 1, and one huge or infinite number elsewhere."""

    keep: Value
    x: Value
    fill: Value


def guards_as_arithmetic(
    graph: Graph, is_taken: Callable[[Node], bool], has_ranges: bool, kept: Collection[Node]
) -> Graph:
    """With `has_ranges`, tensors will be integers, so even a Where that is taken loses its fill."""
    choices = [n for n in graph.nodes if n.op == "Where" and n.static and n.y.dtype in FLOATS]
    refused = {node for node in choices if not is_taken(node)}
    roots = set(choices if has_ranges else refused)
    return _Unguarder(graph, roots, refused, kept).run() if roots else graph


class _Unguarder:
    def __init__(
        self, graph: Graph, roots: set[Node], refused: set[Node], kept: Collection[Node]
    ) -> None:
        self._graph, self._roots, self._refused, self._kept = graph, roots, refused, kept
        self._unsafe, self._readers = non_finite_values(graph), non_finite_readers(graph)
        self._b = Builder()
        # All of these are by the values of the given graph.
        self._new: dict[Value, Value] = {}
        self._filled: dict[Value, _Filled] = {}
        self._peaks: dict[Value, Value] = {}
        self._defused: dict[tuple[Value, Value], Value] = {}

    def run(self) -> Graph:
        return rebuild(self._graph, self._edit, self._new)

    def _edit(self, old: Node, node: Node) -> Sequence[Value] | None:
        self._b.origin = node.origin.through(GUARDS_AS_ARITHMETIC)
        if old in self._kept or not old.static or len(old.outputs) > 1 or old.y.dtype not in FLOATS:
            return None
        with suppress(Declined):
            if old in self._roots:
                self._filled[old.y] = self._as_filled(old)
        with suppress(Declined):
            if old in self._refused and old in self._readers:
                return [self._b.op("Expand", self._choice(old, None, 0), shape=old.y.shape)]
            if old.op != "Where" and not self._filled.keys().isdisjoint(old.operands):
                return self._past_fill(old, node)
        return None

    def _masks(self, where: Node) -> tuple[Value, Value]:
        """Where it picks its first and its second input."""
        require(where.x.producer not in self._readers, "its condition tests for such values")
        mask = self._b.cast(self._new.get(where.x, where.x), where.y.dtype)
        return mask, self._b.sub(1, mask)

    # A function that is guarded.

    def _choice(self, where: Node, keep: Value | None, depth: int) -> Value:
        b = self._b
        masks = [b.mul(keep, mask) if keep else mask for mask in self._masks(where)]
        picked = [(mask, x) for mask, x in zip(masks, where.operands[1:]) if x.scalar != 0]
        terms = [b.mul(mask, self._defuse(x, mask, depth)) for mask, x in picked]
        require(terms, "it is all zeros")
        return b.add(*terms) if len(terms) == 2 else terms[0]

    def _defuse(self, old: Value, keep: Value, depth: int) -> Value:
        """The same as `old` where `keep` is 1, and finite where it is 0."""
        if old.constant:
            require(np.isfinite(old.data).all(), "a constant is not finite")
        if old not in self._unsafe:
            return self._new.get(old, old)
        node = old.producer
        if not (node and node.op in ELEMENTWISE and node.static) or node in self._kept:
            raise Declined("it may not be finite to begin with")
        require(depth < _MAX_DEPTH and not params.has_runtime_parameters(node), "it is no formula")
        if (old, keep) not in self._defused:
            self._defused[old, keep] = self._with_harmless_inputs(node, keep, depth + 1)
        return self._defused[old, keep]

    def _with_harmless_inputs(self, node: Node, keep: Value, depth: int) -> Value:
        if node.op == "Where":
            return self._choice(node, keep, depth)
        b = self._b
        require(all(x.dtype == keep.dtype for x in node.activations), "it changes the type")
        inputs = [self._defuse(x, keep, depth) for x in node.operands]
        if leaves_domain(node):
            index, harmless = _HARMLESS[node.op]
            inputs[index] = blend(b, keep, inputs[index], b.constant(harmless, keep.dtype))
        return b.like(node, *inputs)[0]

    # A fill that a later node makes finite.

    def _as_filled(self, where: Node) -> _Filled:
        for index, (fill, x) in enumerate((where.operands[1:], where.operands[:0:-1])):
            if fill.constant and fill.size and x.dims == where.y.dims and not x.constant:
                number = fill.data.flat[0]
                if abs(number) >= LEAST_FILL and (fill.data == number).all():
                    keep = self._masks(where)[1 - index]
                    if (inner := self._filled.get(x)) and inner.fill.scalar == number:
                        return inner._replace(keep=self._b.mul(keep, inner.keep))
                    return _Filled(keep, self._defuse(x, keep, 0), Value.of(np.array(number)))
        raise Declined("it has no huge fill")

    def _past_fill(self, old: Node, node: Node) -> Sequence[Value] | None:
        """A node on a filled tensor. Until one has a modest result, the given nodes stay."""
        b, source = self._b, next(x for x in old.operands if x in self._filled)
        keep, x, fill = self._filled[source]
        require(not params.has_runtime_parameters(old), "a parameter is computed")
        if old.op in ("ReduceMax", "ReduceMin"):
            self._peaks[old.y] = source
            return [self._extreme(old, keep, x, float(fill.data))]
        if view_of(old):
            keep, x = (b.like(old, b.op("Expand", v, shape=x.shape))[0] for v in (keep, x))
            self._filled[old.y] = _Filled(keep, x, fill)
            return None
        require(old.op in ELEMENTWISE and old.y.dims == x.dims, "it moves the fill")
        require(old.y.dtype == x.dtype, "it changes the type")

        def applied(to: Value) -> Value:
            return b.like(
                old, *(to if v is source else w for v, w in zip(old.inputs, node.inputs))
            )[0]

        others = [v for v in old.operands if v is not source]
        if all(v.scalar is not None for v in others):
            result = applied(fill).scalar
        else:
            require(old.op in ("Add", "Sub") and math.isinf(fill.data), "the fill would vary")
            is_peak = self._peaks.get(trace(others[0])[0]) is source
            require(is_peak or self._is_finite(others[0]), "two infinities could meet")
            result = float(fill.data) * (-1 if old.op == "Sub" and old.x is not source else 1)
        if result is None or math.isnan(result):
            return None
        index, harmless = _HARMLESS.get(old.op, (0, 0))
        is_at_risk = old.operands[index] is source
        if old.op not in ("Add", "Mul", "Sub") and (old.op != "Div" or is_at_risk):
            x = blend(b, keep, x, b.constant(harmless * is_at_risk, x.dtype))
        filled = _Filled(keep, applied(x), b.constant(result, x.dtype))
        if abs(result) < LEAST_FILL:
            return [blend(b, *filled)]
        self._filled[old.y] = filled
        return None

    def _is_finite(self, old: Value) -> bool:
        return bool(np.isfinite(old.data).all()) if old.constant else old not in self._unsafe

    def _extreme(self, old: Node, keep: Value, x: Value, fill: float) -> Value:
        """The opposite extreme of the row loses just as surely as an infinity does."""
        b, axes, is_max = self._b, params.reduced_axes(old), old.op == "ReduceMax"
        require(axes and fill == (-math.inf if is_max else math.inf), "the fill may win")
        loser = b.op("ReduceMin" if is_max else "ReduceMax", x, axes=axes)
        y = b.op(old.op, blend(b, keep, x, loser), axes=axes)
        keep = b.reshape(keep, (1,) * (x.rank - keep.rank) + keep.shape)
        empty = b.op("Log", b.op("ReduceMax", keep, axes=axes))  # -inf for a row of nothing else.
        return b.reshape(b.add(y, empty) if is_max else b.sub(y, empty), old.y.shape)
