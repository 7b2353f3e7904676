"""Giving attention masks a fill that the device can hold, with the same result in every row.

Left padding makes rows with nothing to attend to, and there the size of the fill shows. A huge one
swallows the logits, so the row comes out even. -inf makes it NaN, which a guard turns into zeros.
A modest fill does neither, so both are done by multiplying with the mask.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from opfit.analysis.masks import LEAST_FILL, fill_holders, is_indicator
from opfit.analysis.work import macs
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT16, Graph, Node, Origin, Value, nodes_between
from opfit.ir.schemas import MOVERS
from opfit.ir.views import trace

FINITE_MASKS, TAME_MASKS = "finite-masks", "tame-mask"
WIDE_FILL, TAME_FILL = 1e30, 1.5e4
"""-inf becomes twice this. Two such masks can be added, in float32 and in float16."""
_SWALLOWING = 1e8
_HOST_REASON = "It makes an attention mask whose fill the device's numbers cannot hold."


class _Tamed(NamedTuple):
    """A tensor with modest fills. The two indicators broadcast to it; None stands for all ones."""

    value: Value
    unswallowed: Value | None = None
    finite: Value | None = None
    is_bare: bool = False
    """It is zero wherever it holds no fill."""
    only_swallows: bool = False
    """It is zero wherever it is unswallowed."""


class Attention(Struct, frozen=True):
    softmax: Node
    masking: list[Node]
    """The nodes that bring fills to it."""
    guard: Node | None
    """The Where that turns its NaN rows into zeros."""
    has_infinity: bool
    largest_fill: float
    """Infinite where it is not known, as of a mask that the user feeds."""


def find_attentions(graph: Graph) -> list[Attention]:
    """Each Softmax that has a mask or a guard, unless a later test for NaN relies on its rows."""
    holders, found = fill_holders(graph), []
    guards = {node.inputs[2]: node for node in graph.nodes if _is_nan_guard(node)}
    tests = [node.x for node in graph.nodes if node.op == "IsNaN" and node.x not in guards]
    tested = set(nodes_between((), tests))
    for softmax in (node for node in graph.nodes if node.op == "Softmax" and node.static):
        reached = [softmax.x] * (softmax.x in holders)
        for value in reached:
            operands = value.producer.operands if value.producer else ()
            reached += [x for x in operands if x in holders and x not in reached]
        fills = [np.abs(x.data) for x in reached if x.constant]
        masking = [x.producer for x in reached if x.producer]
        is_known = all(x.constant or x.producer for x in reached) and all(map(_is_plain, masking))
        largest = max((float(x.max()) for x in fills), default=0) if is_known else np.inf
        has_infinity = any(np.isinf(x).any() for x in fills)
        guard = guards.get(softmax.y)
        if (reached or guard) and not (softmax in tested and not guard and largest == np.inf):
            found.append(Attention(softmax, masking, guard, has_infinity, largest))
    return found


def limit_fills(
    graph: Graph, attentions: Sequence[Attention], fill: float, name: str, selects: bool = False
) -> tuple[Graph, dict[str, str]]:
    """The new graph, and the names of the nodes that still see the old fills and need the host.

    With `selects`, a mask is applied by one Where in place of a Mul and an Add.
    """
    if not attentions:
        return graph, {}
    if any(node.y.dtype == FLOAT16 for each in attentions for node in each.masking):
        fill = min(fill, TAME_FILL)  # A wider fill that is cast on the way would be infinite again.
    new: dict[Value, Value] = {}
    tamer = _Tamer(fill_holders(graph), new, fill, name, selects)
    softmaxes = {attention.softmax for attention in attentions}
    guards = {a.guard: a.softmax for a in attentions if a.guard}
    masking = {node for attention in attentions for node in attention.masking}
    alone = {attention.masking[0] for attention in attentions if len(attention.masking) == 1}

    def edit(old: Node, node: Node) -> Sequence[Value] | None:
        b = tamer.builder
        b.origin = node.origin.through(name)
        if old in masking:
            tamer.visit(old, node, old in alone)
        elif old in softmaxes:
            return b.like(node, tamer.of(old.x).value)
        elif old in guards:
            weights, finite = node.operands[2], tamer.of(guards[old].x).finite
            return [b.mul(weights, finite) if finite else weights]
        return None

    tamed = rebuild(graph, edit, new)
    return tamed, _left_with_old_fills(tamed, fill) | tamer.on_host


class _Tamer:
    """Builds, beside each node that carries fills, its twin with modest ones."""

    def __init__(
        self,
        holders: frozenset[Value],
        new: dict[Value, Value],
        fill: float,
        name: str,
        selects: bool,
    ) -> None:
        self.builder, self._selects = Builder(), selects
        self.on_host: dict[str, str] = {}
        self._holders, self._new, self._fill, self._name = holders, new, fill, name
        self._tamed: dict[Value, _Tamed] = {}

    def of(self, old: Value) -> _Tamed:
        if old not in self._tamed:
            value = self._new.get(old, old)
            if old not in self._holders:
                is_zero = bool(value.constant) and not value.data.any()
                return _Tamed(value, is_bare=is_zero, only_swallows=is_zero)
            self._tamed[old] = self._constant(value) if old.constant else self._on_host(value)
        return self._tamed[old]

    def visit(self, old: Node, node: Node, is_alone: bool) -> None:
        """`is_alone` says that no other node masks the same Softmax.

        A node of no known form is left out here, and its result is clipped when it is read.
        """
        if not _is_plain(old):
            return
        b, parts = self.builder, [self.of(x) for x in old.operands]
        if old.op == "Add":
            tamed = self._sum(parts[0], parts[1], is_alone)
        elif old.op in ("Mul", "Sub"):
            tamed = self._scaled_indicator(old, parts)
        else:  # It picks or moves elements, and does the same to the indicators.
            picked = range(1, 3) if old.op == "Where" else range(len(parts))

            def applied(pick: Callable[[_Tamed], Value | None]) -> Value | None:
                if not any(pick(parts[index]) for index in picked):
                    return None
                operands = list(node.operands)
                for index in picked:
                    given = pick(parts[index]) or b.constant(1, operands[index].dtype)
                    is_spread = old.op in ("Cast", "Where") or given.dims == operands[index].dims
                    shape = operands[index].shape
                    operands[index] = given if is_spread else b.op("Expand", given, shape=shape)
                return b.like(node, *operands)[0]

            value = applied(lambda part: part.value)
            assert value
            indicators = applied(lambda part: part.unswallowed), applied(lambda part: part.finite)
            tamed = _Tamed(value, *indicators, *_shared_traits([parts[index] for index in picked]))
        self._tamed[old.y] = tamed

    def _limit(self, value: Value) -> float:
        return min(self._fill, TAME_FILL) if value.dtype == FLOAT16 else self._fill

    def _constant(self, value: Value) -> _Tamed:
        data, fill = value.data, self._limit(value)
        sizes = np.abs(data).astype(np.float64)
        limited = np.where(np.isinf(data), np.sign(data) * 2 * fill, data.clip(-fill, fill))
        swallows = (sizes >= _SWALLOWING) & np.isfinite(sizes) & (fill < _SWALLOWING)
        unswallowed, finite = (
            Value.of((~hidden).astype(value.dtype)) if hidden.any() else None
            for hidden in (swallows, np.isinf(sizes))
        )
        traits = not data[sizes < LEAST_FILL].any(), not data[~swallows].any()
        return _Tamed(
            Value.of(limited.astype(value.dtype), value.name), unswallowed, finite, *traits
        )

    def _on_host(self, value: Value) -> _Tamed:
        b, fill = Builder(), self._limit(value)
        b.origin = Origin((name := f"{value.name}/{self._name}",), (self._name,))
        self.on_host[name] = _HOST_REASON
        is_finite = b.op("Greater", value, -np.inf)
        limited = b.op("Where", is_finite, b.clip(value, -fill, None), -2 * fill)
        swallows = fill < _SWALLOWING and value.dtype != FLOAT16
        unswallowed = (
            b.cast(b.op("Greater", value, -_SWALLOWING), value.dtype) if swallows else None
        )
        return _Tamed(limited, unswallowed, b.cast(is_finite, value.dtype))

    def _sum(self, first: _Tamed, second: _Tamed, is_alone: bool = False) -> _Tamed:
        b = self.builder
        terms = self._swallowed(first, second, is_alone), self._swallowed(second, first, is_alone)
        total = b.add(*terms)
        for (term, mask), masked in zip(((first, second), (second, first)), terms):
            is_scaled = masked is not term.value and not term.unswallowed
            if self._selects and is_scaled and mask.only_swallows and mask.unswallowed:
                total = b.op("Where", b.op("Greater", mask.unswallowed, 0), term.value, mask.value)
        unswallowed, finite = (
            b.mul(one, other) if one and other else one or other
            for one, other in zip(first[1:3], second[1:3], strict=True)
        )
        return _Tamed(total, unswallowed, finite, *_shared_traits([first, second]))

    def _swallowed(self, term: _Tamed, by: _Tamed, is_alone: bool) -> Value:
        """A term with zeros where the other's fill would have swallowed it. Its own fills stay."""
        b, x, kept = self.builder, term.value, by.unswallowed
        if term.is_bare or kept is None or (is_alone and _leaves_some_of_every_row(kept)):
            return x
        if term.unswallowed:
            kept = b.sub(1, b.mul(term.unswallowed, b.sub(1, kept)))
        scaling = x.made_by("Div", "Mul")
        if scaling and scaling.operands[1].scalar and scaling.x.dims == x.dims:
            x, (kept,) = scaling.x, b.like(scaling, kept, scaling.inputs[1])  # It saves a node.
        return b.mul(x, kept)

    def _scaled_indicator(self, old: Node, parts: list[_Tamed]) -> _Tamed:
        """`(1 - mask) * -fill` or `(mask - 1) * fill`, either of which may be subtracted."""
        b = self.builder
        if old.op == "Sub":
            negated = parts[1]._replace(value=b.mul(parts[1].value, -1))
            return self._sum(parts[0], negated)
        fills, indicator = parts if old.x.constant else parts[::-1]
        hidden = b.mul(indicator.value, indicator.value)
        unswallowed = fills.unswallowed and b.sub(1, b.mul(hidden, b.sub(1, fills.unswallowed)))
        return _Tamed(
            b.mul(indicator.value, fills.value), unswallowed, None, *_shared_traits([fills])
        )


def _shared_traits(parts: Sequence[_Tamed]) -> tuple[bool, bool]:
    return all(part.is_bare for part in parts), all(part.only_swallows for part in parts)


def _is_plain(node: Node) -> bool:
    """Whether the twin of a node is the same operator on the twins of its inputs."""
    if node.op == "Mul":
        return len(node.activations) == 1 and is_indicator(node.activations[0])
    return node.op in ("Add", "Cast", "Sub", "Where", *MOVERS) and len(node.outputs) == 1


def _leaves_some_of_every_row(indicator: Value) -> bool:
    """Whether no row is masked whole, as in a causal mask. Only such a row shows its fill."""
    if not indicator.constant or indicator.rank < 2:
        return False
    return bool(indicator.data.any(axis=-1).all() and indicator.data.any(axis=-2).all())


def _is_nan_guard(node: Node) -> bool:
    test = node.x.made_by("IsNaN") if node.op == "Where" else None
    if test is None or test.x is not node.inputs[2] or not test.x.made_by("Softmax"):
        return False
    zeros = node.operands[1]
    return test.x.dims == node.y.dims and bool(zeros.constant) and not zeros.data.any()


def _left_with_old_fills(graph: Graph, fill: float) -> dict[str, str]:
    """The nodes ahead of every layer that still compute with a huge constant, as in a condition."""
    softmaxes = (trace(node.x)[0] for node in graph.nodes if node.op == "Softmax" and node.static)
    early, huge, found = set(graph.inputs.values()), set[Value](), {}
    for node in nodes_between((), softmaxes):
        if macs(node) or not early.issuperset(node.activations):
            continue
        early.update(node.outputs)
        constants = (x for x in node.operands if x.constant and x.dtype.kind == "f")
        is_huge = node.op != "Gather" and any(
            float(abs(x.data).max(initial=0)) > 4 * fill for x in constants
        )
        if is_huge or not huge.isdisjoint(node.operands):
            found[node.name] = _HOST_REASON
            is_clipped = any(name in node.origin.rewrites for name in (TAME_MASKS, FINITE_MASKS))
            huge.update(y for y in node.outputs if y.dtype.kind == "f" and not is_clipped)
    return found
