"""The search for the cheapest chain of rewrites that ends in nodes which the target takes.

The search is the builder that rewrites write to, so each node that a rewrite makes is lowered in
turn as it is made. An attempt ends early once it costs more than the best so far.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from opfit import limits
from opfit.analysis.bounds import bounds
from opfit.analysis.finite import is_finite
from opfit.analysis.work import macs
from opfit.ir.constant_folding import fold
from opfit.ir.graph import FLOATS, SMALL_BYTES, DType, Node, Value
from opfit.ir.schemas import REDUCTIONS
from opfit.ir.shape_inference import frozen
from opfit.ir.views import View, view_of
from opfit.legalize.movement import HOST_COST, Mover, pending_view
from opfit.legalize.pricing import Price, least_cost, own_op, price
from opfit.legalize.transaction import Application, Ledger, Plan
from opfit.rewrites.base import Declined, Phase, Rewrite, Rewriter
from opfit.rewrites.decompose.quantized import view_of_quantized
from opfit.rewrites.passes.idioms import LAY_OUT_VIEWS
from opfit.targets.legality import LegalityChecker

_MAX_DEPTH = 7
_MAX_OPTIONAL_DEPTH = 3
_MAX_INDICES = 4096
_FAIR_LAYOUT_COST = 3  # The node itself and about one Transpose, which no longer chain would beat.
_Choice = tuple[Rewrite | None, tuple[Any, ...]]
"""A rewrite and its variant. None stands for keeping the node."""


def by_operator(rewrites: Iterable[Rewrite]) -> dict[str, list[Rewrite]]:
    """Rewrites by their root operator, in order. Under "*" are those that take any."""
    index: dict[str, list[Rewrite]] = {}
    for rewrite in rewrites:
        for op in rewrite.ops:
            index.setdefault(op, []).append(rewrite)
    return index


class Search(Rewriter):
    """Lowers the nodes of one graph, each after its producers."""

    def __init__(
        self,
        checker: LegalityChecker,
        rewrites: Sequence[Rewrite],
        inputs: Iterable[Value],
        any_chain: bool = False,
    ) -> None:
        """With `any_chain`, the first chain found will do."""
        super().__init__()
        self.ledger = Ledger()
        self.mover = Mover(self.ledger, self._price, inputs, plain=LAY_OUT_VIEWS not in rewrites)
        self._any_chain = any_chain
        self._checker = checker
        self._tidyings = by_operator(r for r in rewrites if r.phase == "tidy")
        self._rewrites = by_operator(r for r in rewrites if r.phase != "tidy")
        self._worked: dict[Hashable, _Choice] = {}
        self._hopeless: dict[Hashable, set[Hashable]] = {}
        # The rest is about the node that is being lowered.
        self._own_op: str | None = None
        self._optional = False
        """It is taken as it is, so a chain must be short, unconditional and strictly better."""
        self._chain: list[tuple[Rewrite, str]] = []
        """The rewrites under way, each with its root, which guard against cycles."""
        self._phases: tuple[Phase, ...] = ("layout", "lower", "fallback")
        self._least_costs: dict[Hashable, float] = {}
        """For each kind of node met on the way: no chain costs less than this."""

    def lower(self, node: Node, spare_macs: float, optional_macs: float) -> Sequence[Value] | None:
        """Values for a node's outputs that the device computes, or None if there are none.

        A chain may add `spare_macs` multiply-adds, or `optional_macs` if the node is taken anyway.
        """
        self.origin, self._own_op = node.origin, own_op(node)
        if view := view_of(node):
            return [self.mover.take(node, view)]
        own = self._price(node)
        if self._is_plain(node, own):
            return node.outputs
        self._optional = own is not None
        self.ledger.most_macs = macs(node) + (optional_macs if own else spare_macs)
        self._least_costs.clear()
        key = self._signature(node)
        is_hopeless = key in self._hopeless and _facts(node) in self._hopeless[key]
        plan = None if is_hopeless else self._best(node, own, key)
        self.ledger.most_macs = math.inf
        if plan is None:
            self._hopeless.setdefault(key, set()).add(_facts(node))
            return None
        return self.ledger.adopt(plan)

    # What rewrites call.

    def place(self, node: Node) -> Sequence[Value]:
        if folded := fold(node):
            return folded
        if not node.static:
            raise Declined("a shape depends on the data")
        if view := view_of(node):
            return [self.view(node.x, view)]
        for tidying in self._tidyings.get(node.op, ()):
            if tidying.takes(node):
                with suppress(Declined):
                    return tidying.apply(self, node)
        own = self._price(node)
        if not self._phases or self._is_plain(node, own):
            return self._keep(node, own)
        key = self._signature(node)
        if self.ledger.room > self._least_costs.get(key, 0):
            plan = self._best(node, own, key)
            self._least_costs[key] = plan.cost if plan else self.ledger.room
            if plan:
                return self.ledger.adopt(plan)
        if node.op == "Cast" and self.mover.is_hosted(node.x):
            self.ledger.spend(HOST_COST)
            return self.mover.leave(node)
        raise Declined(f"the target does not take {node.op} here")

    def view(self, x: Value, view: View) -> Value:
        if x.constant:
            return view_of_quantized(x, view) or Rewriter().view(x, view)
        return pending_view(x, view, self.origin)

    def carry(self, x: Value, dtype: DType) -> Value:
        if x.constant or x.dtype == dtype:
            return self.cast(x, dtype)
        return self.mover.pending_cast(x, dtype, self.origin)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype != dtype and (carried := self.mover.before_pending_cast(x, self.origin)):
            return self.cast(carried, dtype)
        return super().cast(x, dtype)

    def accepts(self, node: Node) -> bool:
        found = self._price(node)
        return found is not None and found.settled

    @contextmanager
    def terminal(self) -> Iterator[None]:
        outer, self._phases = self._phases, self._phases[:1]
        try:
            yield
        finally:
            self._phases = outer

    # The search proper.

    def _best(self, node: Node, own: Price | None, key: Hashable) -> Plan | None:
        if key in self._worked:
            rewrite, variant = self._worked[key]
            usable = rewrite is None or self._may_use(rewrite, node)
            if usable and (plan := self._attempt(node, own, rewrite, variant, math.inf)):
                return plan
        best: Plan | None = None
        chosen: _Choice = None, ()
        least = least_cost(node)
        # A reduction may be better off as another operator, even where a new layout would do.
        fair = 0 if node.op in REDUCTIONS else _FAIR_LAYOUT_COST * least
        for rewrite, variant in self._choices(node, own):
            phase, found = rewrite and rewrite.phase, chosen[0] and chosen[0].phase
            if phase == "fallback" and (own or (best and found != "fallback")):
                continue
            is_fair = best and not best.doubts and best.cost % HOST_COST <= fair
            if phase == "lower" and found == "layout" and is_fair:
                continue
            bound = best.cost if best else math.inf
            if plan := self._attempt(node, own, rewrite, variant, bound):
                best, chosen = plan, (rewrite, variant)
                if plan.cost <= least or self._any_chain:
                    break
        if best:
            self._worked[key] = chosen
        return best

    def _choices(self, node: Node, own: Price | None) -> Iterator[_Choice]:
        """The ways to try. A tie goes to the earlier one."""
        follows_layout = any(map(self.mover.is_pending_view, node.operands))
        if own and not follows_layout:
            yield None, ()
        tensors = (*node.operands, *node.outputs)
        if node.activations and all(0 < x.nbytes <= limits.MAX_TENSOR_BYTES for x in tensors):
            rewrites = [*self._rewrites.get(node.op, ()), *self._rewrites.get("*", ())]
            may_change = not (own and (own.settled or node.idiom))
            for rewrite in rewrites:
                if (may_change or rewrite.phase == "layout") and self._may_use(rewrite, node):
                    yield from ((rewrite, variant) for variant in rewrite.variants(node))
        if own and follows_layout:
            yield None, ()

    def _may_use(self, rewrite: Rewrite, node: Node) -> bool:
        if rewrite.phase not in self._phases or not rewrite.takes(node):
            return False
        if rewrite.phase == "layout":
            return True
        if self._optional and rewrite.condition:
            return False
        depth = _MAX_OPTIONAL_DEPTH if self._optional else _MAX_DEPTH
        return len(self._chain) < depth and (rewrite, node.op) not in self._chain

    def _attempt(
        self,
        node: Node,
        own: Price | None,
        rewrite: Rewrite | None,
        variant: tuple[Any, ...],
        bound: float,
    ) -> Plan | None:
        if rewrite is None:
            return self.ledger.attempt(partial(self._keep, node, own), bound)
        is_layout = rewrite.phase == "layout"
        origin, phases = self.origin, self._phases
        self.origin, self._phases = origin.through(rewrite.name), () if is_layout else phases
        self._chain.append((rewrite, node.op))
        try:
            with self.idiom(node.idiom if is_layout else None):
                plan = self.ledger.attempt(partial(rewrite.apply, self, node, variant), bound)
        finally:
            self._chain.pop()
            self.origin, self._phases = origin, phases
        if plan is None or (plan.cost >= HOST_COST and not plan.device_nodes):
            return None
        plan.applications.append(Application(rewrite, node, variant))
        return plan

    def _keep(self, node: Node, own: Price | None) -> Sequence[Value]:
        if own is None:
            raise Declined(f"the target does not take {node.op} here")
        if self._optional and not own.settled and any(r.phase != "layout" for r, _ in self._chain):
            raise Declined("it would trade one doubtful node for another")
        self.ledger.spend(own.cost, own.macs, device_nodes=1, doubts=not own.settled)
        return self.mover.on_real_inputs(node, anywhere=False).outputs

    def _price(self, node: Node) -> Price | None:
        return price(node, self._checker, self._own_op)

    def _is_plain(self, node: Node, own: Price | None) -> bool:
        """Whether there is nothing to decide."""
        return bool(own and own.settled) and not any(map(self.mover.is_pending, node.operands))

    def _signature(self, node: Node) -> Hashable:
        """What like nodes share. It picks the first choice to try; that choice is still checked."""
        operands: list[Hashable] = []
        for x in node.operands:
            if x.constant:
                is_small = x.size == 1 or (x.dtype not in FLOATS and x.size <= _MAX_INDICES)
                operands.append((x.dtype, x.dims, x.data.tobytes() if is_small else None))
            elif x.size:
                reach = bounds(x) if node.op == "Pow" or x.dtype not in FLOATS else None
                operands.append((x.dtype, self.mover.state(x), reach))
        context = self._optional, self._phases, node.op == self._own_op
        return node.op, frozen(node.attrs), node.idiom, len(node.outputs), context, *operands


def _facts(node: Node) -> Hashable:
    """What else a rewrite may ask of the inputs, and so what two hopeless nodes must share too."""
    known = (x for x in node.operands if not x.constant or x.nbytes <= SMALL_BYTES)
    return tuple((is_finite(x), bounds(x)) for x in known)
