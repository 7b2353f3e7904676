"""The search for the cheapest chain of rewrites that ends in nodes which the target takes.

The search is the builder that rewrites write to, so each node that a rewrite makes is lowered in
turn as it is made. It is branch and bound: an attempt ends once it costs more than the best so far.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from opfit import limits
from opfit.analysis.bounds import bounds
from opfit.analysis.idioms import NO_ROLE, IdiomRole
from opfit.analysis.work import macs
from opfit.ir import params
from opfit.ir.constant_folding import fold
from opfit.ir.graph import FLOATS, SMALL_BYTES, DType, Node, Value
from opfit.ir.quantized_weights import view_of_quantized
from opfit.ir.schemas import REDUCTIONS
from opfit.ir.shape_inference import frozen
from opfit.ir.views import View, view_of
from opfit.legalize.conversion_target import ConversionTarget, Quote
from opfit.legalize.movement import Mover, pending_view
from opfit.legalize.trace import DEAD_ENDS, KEEP, Trace
from opfit.legalize.transaction import UNBOUNDED, Application, Cost, Plan, Pruned, Transaction
from opfit.results.explanation import Attempt
from opfit.rewrites.base import Arithmetic, Declined, Phase, Rewrite, Rewriter, by_operator
from opfit.rewrites.layout.propagation import lay_out_views

_MAX_DEPTH = 7
_MAX_OPTIONAL_DEPTH, _MAX_OPTIONAL_NODES = 3, 24
_MAX_INDICES = 4096
_FAIR_LAYOUT_COST = 3  # The node itself and about one Transpose, which no longer chain would beat.


class _Choice(NamedTuple):
    rewrite: Rewrite | None = None
    """None stands for keeping the node."""
    variant: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return self.rewrite.name if self.rewrite else KEEP

    @property
    def phase(self) -> Phase | None:
        return self.rewrite.phase if self.rewrite else None


class Root(NamedTuple):
    """A node of the graph, with what the graph shows about it and what a chain for it may add."""

    node: Node
    role: IdiomRole = NO_ROLE
    is_finite: bool = True
    spare_macs: float = math.inf
    optional_macs: float = 0
    """The smaller allowance, should the target take the node anyway."""


class Search(Rewriter):
    """Lowers the nodes of one graph, each after its producers."""

    def __init__(
        self,
        target: ConversionTarget,
        rewrites: Sequence[Rewrite],
        inputs: Iterable[Value],
        arithmetic: Arithmetic,
        trace: Trace,
        any_chain: bool = False,
    ) -> None:
        """With `any_chain`, the first chain found will do."""
        super().__init__(arithmetic)
        self.transaction = Transaction()
        self.mover = Mover(self.transaction, self._quote, inputs, lay_out_views not in rewrites)
        self._target, self._trace, self._any_chain = target, trace, any_chain
        self._clean_ups = by_operator(r for r in rewrites if r.phase == "canonicalize")
        self._rewrites = by_operator(r for r in rewrites if r.phase != "canonicalize")
        self._worked: dict[Hashable, _Choice] = {}
        self._hopeless: dict[Hashable, set[Hashable]] = {}
        self._refusals: dict[Hashable, list[Attempt]] = {}
        # The rest is about the root that is being lowered.
        self._root_op: str | None = None
        self._optional = False
        """It is taken as it is, so a chain must be short, unconditional and strictly better."""
        self._role = NO_ROLE
        """Of the nodes that are being made."""
        self._chain: list[tuple[Rewrite, str]] = []
        """The rewrites under way, each with its root, which guard against cycles."""
        self._phases: tuple[Phase, ...] = ("layout", "lower", "fallback")
        self._least_costs: dict[Hashable, Cost] = {}
        """For each kind of node met on the way: no chain costs less than this."""

    def lower(self, root: Root) -> Sequence[Value] | None:
        """Values for a node's outputs that the device computes, or None if there are none."""
        node, self._role, self.is_finite = root[:3]
        self.origin, self._root_op = node.origin, node.op
        if view := view_of(node):
            return [self.mover.take(node, view)]
        own = self._own_quote(node)
        if self._is_plain(node, own):
            return node.outputs
        self._optional = own is not None
        self.transaction.most_macs = macs(node) + (root.optional_macs if own else root.spare_macs)
        key = self._signature(node)
        recorded: dict[str, Attempt] = {}
        if self._trace.follows(node):
            recorded = self._record_every_choice(node, own, key, self._trace.attempts)
        self._least_costs.clear()
        is_hopeless = key in self._hopeless and _operand_bounds(node) in self._hopeless[key]
        plan = None if is_hopeless else self._best(node, own, key)
        if plan is None and not self._any_chain:
            if not is_hopeless:  # Once for each kind of node, so that the report can say why.
                self._refusals[key] = []
                self._record_every_choice(node, own, key, self._refusals[key])
            self._trace.refusals[node.name] = self._refusals[key]
        self.transaction.most_macs = math.inf
        if plan is None:
            self._hopeless.setdefault(key, set()).add(_operand_bounds(node))
            return None
        if chosen := recorded.get(repr(self._worked[key])):
            chosen.outcome, chosen.detail = "chosen", f"costs {plan.cost}"
        return self.transaction.commit(plan)

    # What rewrites call.

    def place(self, node: Node) -> Sequence[Value]:
        if folded := fold(node):
            return folded
        if not node.static:
            raise Declined("a shape depends on the data")
        if view := view_of(node):
            return [self.view(node.x, view)]
        for clean_up in self._clean_ups.get(node.op, ()):
            if clean_up.takes(node):
                with suppress(Declined):
                    return clean_up.apply(self, node)
        own = self._own_quote(node)
        if not self._phases or self._is_plain(node, own):
            return self._keep(node, own)
        key, room = self._signature(node), self.transaction.room
        if room > self._least_costs.get(key, Cost()):
            plan = self._best(node, own, key)
            self._least_costs[key] = plan.cost if plan else room
            if plan:
                return self.transaction.commit(plan)
        if node.op == "Cast" and self.mover.is_hosted(node.x):
            self.transaction.spend(0, host_steps=1)
            return self.mover.leave(node)
        if room < UNBOUNDED:
            raise Pruned(f"no chain for its {node.op} is cheap enough")
        raise Declined(f"no chain places its {node.op}")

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
        quote = self._quote(node)
        return quote is not None and quote.settled

    def expect(self, nodes: int, elements: int = 0) -> None:
        if self._optional and nodes > _MAX_OPTIONAL_NODES:
            raise Pruned(f"a node that the target takes is not worth {nodes:,} others")
        costs = self._target.costs
        least = costs.least_per_node * nodes + costs.least_per_element * elements
        if Cost(0, least) >= self.transaction.room:
            raise Pruned(f"its {nodes:,} nodes cannot be cheaper than another chain")

    @contextmanager
    def terminal(self) -> Iterator[None]:
        outer, self._phases = self._phases, self._phases[:1]
        try:
            yield
        finally:
            self._phases = outer

    @contextmanager
    def idiom(self, name: str | None) -> Iterator[None]:
        outer, self._role = self._role, IdiomRole(name)
        try:
            yield
        finally:
            self._role = outer

    # The search proper.

    def _best(
        self,
        node: Node,
        own: Quote | None,
        key: Hashable,
        recorded: dict[str, Attempt] | None = None,
    ) -> Plan | None:
        """What worked for a like node is tried first. `recorded` gets each choice's attempt."""
        known = self._worked.get(key)
        if known and not (known.rewrite and self._objection(known.rewrite, node)):
            plan, attempt = self._attempt(node, own, known, UNBOUNDED)
            if plan:
                if attempt:
                    attempt.outcome = "chosen"
                return plan
        best: Plan | None = None
        chosen, chosen_attempt = _Choice(), None
        least = self._target.costs.least_time(node)
        # A reduction may be better off as another operator, even where a new layout would do.
        fair = 0 if node.op in REDUCTIONS else _FAIR_LAYOUT_COST * least
        for choice in self._choices(node, own):
            if choice.phase == "fallback" and (own or (best and chosen.phase != "fallback")):
                continue
            is_fair = best and not best.unsettled and best.cost.time <= fair
            if choice.phase == "lower" and chosen.phase == "layout" and is_fair:
                continue
            plan, attempt = self._attempt(node, own, choice, best.cost if best else UNBOUNDED)
            if recorded is not None and attempt:
                recorded[repr(choice)] = attempt
            if plan:
                best, chosen, chosen_attempt = plan, choice, attempt
                if plan.cost <= Cost(0, least) or self._any_chain:
                    break
        if best:
            self._worked[key] = chosen
        if chosen_attempt and recorded is None:
            chosen_attempt.outcome = "chosen"
        return best

    def _record_every_choice(
        self, node: Node, own: Quote | None, key: Hashable, into: list[Attempt]
    ) -> dict[str, Attempt]:
        """A dry run with no shortcut. It leaves no mark, so explaining never changes the result."""
        recorded: dict[str, Attempt] = {}
        worked, over_budget = dict(self._worked), self.transaction.went_over_budget
        self._worked.pop(key, None)
        self._least_costs.clear()
        with self._trace.recording(into):
            self._best(node, own, key, recorded)
        self._worked, self.transaction.went_over_budget = worked, over_budget
        return recorded

    def _choices(self, node: Node, own: Quote | None) -> Iterator[_Choice]:
        """The ways to try. A tie goes to the earlier one."""
        follows_layout = any(map(self.mover.is_pending_view, node.operands))
        if (own and not follows_layout) or (not own and self._trace.is_recording):
            yield _Choice()
        tensors = (*node.operands, *node.outputs)
        if node.activations and all(0 < x.nbytes <= limits.MAX_TENSOR_BYTES for x in tensors):
            may_change = not (own and (own.settled or self._role.member_of))
            for rewrite in (*self._rewrites.get(node.op, ()), *self._rewrites.get("*", ())):
                if rewrite.phase in self._phases and (may_change or rewrite.phase == "layout"):
                    yield from self._variants(rewrite, node)
        if own and follows_layout:
            yield _Choice()

    def _variants(self, rewrite: Rewrite, node: Node) -> list[_Choice]:
        try:
            if objection := self._objection(rewrite, node):
                raise Declined(objection)
            return [_Choice(rewrite, variant) for variant in rewrite.variants(node)]
        except Declined as error:
            self._trace.dead_end(rewrite.name, node, error)
            return []

    def _objection(self, rewrite: Rewrite, node: Node) -> str | None:
        """Why a rewrite may not be tried at this point of the chain."""
        if rewrite.phase not in self._phases:
            return "nothing but a layout may change here"
        if not rewrite.takes(node):
            return "a shape or a parameter is computed at run time"
        if rewrite.finite_only and not self.is_finite:
            return "an input may be infinite or NaN, which it would spread"
        if rewrite.phase == "layout":
            return None
        if self._optional and rewrite.condition:
            return "a node that the target takes is not worth a condition"
        if (rewrite, node.op) in self._chain:
            return "it would go round in a circle"
        depth = _MAX_OPTIONAL_DEPTH if self._optional else _MAX_DEPTH
        return None if len(self._chain) < depth else "the chain is long enough"

    def _attempt(
        self, node: Node, own: Quote | None, choice: _Choice, bound: Cost
    ) -> tuple[Plan | None, Attempt | None]:
        """The plan, if the choice leads to one within the bound, and its record, if one is kept."""
        trace, build = self._trace, partial(self._build, node, own, choice)
        steps: list[Attempt] | None = [] if trace.is_recording else None
        try:
            with trace.recording(steps):
                plan = self.transaction.attempt(build, bound)
            if choice.rewrite and plan.cost.host_steps and not plan.device_nodes:
                raise Declined("all of it would run on the host")
        except DEAD_ENDS as error:
            trace.dead_end(choice.name, node, error, steps)
            return None, None
        if choice.rewrite:
            plan.applications.append(Application(choice.rewrite, node, choice.variant))
        if steps is None:
            return plan, None
        return plan, trace.add(choice.name, node, "beaten", f"costs {plan.cost}", steps)

    def _build(self, node: Node, own: Quote | None, choice: _Choice) -> Sequence[Value]:
        rewrite, variant = choice
        if rewrite is None:
            return self._keep(node, own)
        outer = self.origin, self._phases, self._role
        self.origin = self.origin.through(rewrite.name)
        if rewrite.phase == "layout":
            self._phases = ()
        else:
            self._role = NO_ROLE
        self._chain.append((rewrite, node.op))
        try:
            return rewrite.apply(self, node, variant)
        finally:
            self._chain.pop()
            self.origin, self._phases, self._role = outer

    def _keep(self, node: Node, own: Quote | None) -> Sequence[Value]:
        if own is None:
            raise Declined(self._why_refused(node) if self._trace.is_recording else "it is refused")
        if self._optional and not own.settled and any(r.phase != "layout" for r, _ in self._chain):
            raise Declined(f"its {node.op} would be slow or risky too")
        self.transaction.spend(own.time, own.macs, nodes=1, unsettled=not own.settled)
        return self.mover.on_real_inputs(node, anywhere=False).outputs

    def _why_refused(self, node: Node) -> str:
        refusal = self._target.refusal(node, self._target.checker.assess(node, self._role))
        return f"{node.op} is refused. {refusal or 'Only the importer knows it.'}".rstrip(".")

    def _quote(self, node: Node) -> Quote | None:
        role = self._role if node.op == self._root_op or not view_of(node) else NO_ROLE
        return self._target.quote(node, role, is_new=node.op != self._root_op)

    def _own_quote(self, node: Node) -> Quote | None:
        """None also if it reads a type that the target has no way to convert to."""
        return None if any(map(self.mover.is_stranded, node.operands)) else self._quote(node)

    def _is_plain(self, node: Node, own: Quote | None) -> bool:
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
        context = self._optional, self._phases, self._role, self.is_finite, node.op == self._root_op
        # Slices that differ only in where they start come in hundreds, and fare alike.
        form = frozen(node.attrs)
        if node.op == "Slice" and not params.has_runtime_parameters(node):
            form = tuple((axis, len(r), r.step) for axis, r in params.slices(node).items())
        return node.op, form, len(node.outputs), context, *operands


def _operand_bounds(node: Node) -> Hashable:
    """What else a rewrite may ask of the inputs, and so what two hopeless nodes must share too."""
    return tuple(bounds(x) for x in node.operands if not x.constant or x.nbytes <= SMALL_BYTES)
