"""What an attempt has spent and made so far, so that it can be weighed, undone and redone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opfit.ir.graph import Node, Value
from opfit.ir.opsets import NotInOpset
from opfit.ir.shape_inference import ShapeError
from opfit.ir.views import View
from opfit.rewrites.base import Declined, Rewrite


class Application(NamedTuple):
    """One rewrite as it was applied, enough to test it on its own."""

    rewrite: Rewrite
    node: Node
    variant: tuple[Any, ...]


@dataclass(slots=True)
class Plan:
    """One way to lower a node."""

    bound: float = math.inf
    """The attempt is dropped once it costs this much."""
    cost: float = 0
    macs: int = 0
    device_nodes: int = 0
    doubts: int = 0
    """How many of those nodes are slow or risky."""
    outputs: Sequence[Value] = ()
    views: list[tuple[Value, View, Value]] = field(default_factory=list)
    applications: list[Application] = field(default_factory=list)


class Ledger:
    """The plan under way, and the views that exist as real tensors, which cost nothing again."""

    def __init__(self) -> None:
        self.plan = Plan()
        self.most_macs: float = math.inf
        self.ran_out_of_macs = False
        self._views: dict[Value, dict[View, Value]] = {}

    def spend(self, cost: float, macs: int = 0, device_nodes: int = 0, doubts: int = 0) -> None:
        plan = self.plan
        plan.cost += cost
        plan.macs += macs
        plan.device_nodes += device_nodes
        plan.doubts += doubts
        if plan.cost >= plan.bound:
            raise Declined("another chain is cheaper")
        if plan.macs > self.most_macs:
            self.ran_out_of_macs = True
            raise Declined("it adds too much work")

    @property
    def room(self) -> float:
        """What the plan under way may still spend."""
        return self.plan.bound - self.plan.cost

    def views_of(self, source: Value) -> dict[View, Value]:
        return self._views.get(source) or {}

    def add_view(self, source: Value, view: View, value: Value) -> None:
        if self._views.setdefault(source, {}).setdefault(view, value) is value:
            self.plan.views.append((source, view, value))

    def attempt(self, build: Callable[[], Sequence[Value]], bound: float) -> Plan | None:
        """Try a way of making some values. Nothing of it remains unless it is then adopted."""
        outer, plan = self.plan, Plan(min(bound, self.room))
        self.plan = plan
        try:
            plan.outputs = build()
        except (Declined, ShapeError, NotInOpset):
            return None
        finally:
            self.plan = outer
            for source, view, _ in plan.views:
                self._views[source].pop(view, None)
        return plan

    def adopt(self, plan: Plan) -> Sequence[Value]:
        self.spend(plan.cost, plan.macs, plan.device_nodes, plan.doubts)
        self.plan.applications += plan.applications
        for made in plan.views:
            self.add_view(*made)
        return plan.outputs
