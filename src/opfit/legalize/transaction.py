"""What an attempt has spent and made so far, so that it can be weighed, undone and redone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opfit.ir.graph import Node, Value
from opfit.ir.views import View
from opfit.rewrites.base import Rewrite


class Cost(NamedTuple):
    """Compared in this order: a step on the host may add a stage, which no time makes up for."""

    host_steps: float = 0
    time: float = 0

    def __str__(self) -> str:
        return f"{self.time:,.0f}" + f" and {self.host_steps} on the host" * bool(self.host_steps)


UNBOUNDED = Cost(math.inf, math.inf)


class Pruned(Exception):
    """The attempt might work, but is not worth finishing. The message says why."""


class Application(NamedTuple):
    """One rewrite as it was applied, enough to test it on its own."""

    rewrite: Rewrite
    node: Node
    variant: tuple[Any, ...]


@dataclass(slots=True)
class Plan:
    """One way to lower a node."""

    bound: Cost = UNBOUNDED
    """The attempt is pruned once it costs this much."""
    cost: Cost = field(default_factory=Cost)
    macs: int = 0
    device_nodes: int = 0
    unsettled: int = 0
    """How many of those nodes are slow or risky."""
    outputs: Sequence[Value] = ()
    views: list[tuple[Value, View, Value]] = field(default_factory=list)
    applications: list[Application] = field(default_factory=list)


class Transaction:
    """The plan under way, and the views that exist as real tensors, which cost nothing again."""

    def __init__(self) -> None:
        self.plan = Plan()
        self.most_macs: float = math.inf
        self.went_over_budget = False
        self._views: dict[Value, dict[View, Value]] = {}

    def spend(
        self, time: float, macs: int = 0, nodes: int = 0, unsettled: int = 0, host_steps: float = 0
    ) -> None:
        plan = self.plan
        plan.cost = Cost(plan.cost.host_steps + host_steps, plan.cost.time + time)
        plan.macs += macs
        plan.device_nodes += nodes
        plan.unsettled += unsettled
        if plan.cost >= plan.bound:
            raise Pruned("another chain is cheaper")
        if plan.macs > self.most_macs:
            self.went_over_budget = True
            raise Pruned("it adds too much work")

    @property
    def room(self) -> Cost:
        """What the plan under way may still spend."""
        bound, cost = self.plan.bound, self.plan.cost
        return Cost(bound.host_steps - cost.host_steps, bound.time - cost.time)

    def views_of(self, source: Value) -> dict[View, Value]:
        return self._views.get(source) or {}

    def add_view(self, source: Value, view: View, value: Value) -> None:
        if self._views.setdefault(source, {}).setdefault(view, value) is value:
            self.plan.views.append((source, view, value))

    def attempt(self, build: Callable[[], Sequence[Value]], bound: Cost) -> Plan:
        """Try a way of making some values. Nothing of it remains unless it is then committed."""
        outer, plan = self.plan, Plan(min(bound, self.room))
        self.plan = plan
        try:
            plan.outputs = build()
        finally:
            self.plan = outer
            for source, view, _ in plan.views:
                self._views[source].pop(view, None)
        return plan

    def commit(self, plan: Plan) -> Sequence[Value]:
        host_steps, time = plan.cost
        self.spend(time, plan.macs, plan.device_nodes, plan.unsettled, host_steps)
        self.plan.applications += plan.applications
        for made in plan.views:
            self.add_view(*made)
        return plan.outputs
