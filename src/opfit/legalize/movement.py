"""Data movement on demand.

Rewrites wrap their nodes in views freely, and a view stays pending, at no cost, until a node has to
read it. By then it has composed with its neighbours, and most often cancelled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import islice

from opfit.graph.builder import Builder
from opfit.graph.ir import DType, Node, Origin, Value
from opfit.graph.views import VIEW, Shape, Step, View, trace
from opfit.legalize.ledger import Ledger
from opfit.legalize.pricing import Price
from opfit.legalize.routes import routes
from opfit.rewrites.base import Declined
from opfit.rewrites.raising import LAY_OUT_VIEWS

HOST_COST = 1e13
"""Dearer than any work on the device, since it may add a stage."""


def pending_view(x: Value, view: View, origin: Origin) -> Value:
    if view == View.contiguous(x.shape):
        return x
    return Node(VIEW, [x], {"view": view}, [Value(x.dtype, view.shape)], origin).y


class Mover:
    """Turns pending views into the cheapest Reshapes and Transposes that the target takes."""

    def __init__(self, ledger: Ledger, price: Callable[[Node], Price | None], plain: bool) -> None:
        """With `plain`, a view is never split into steps of a lower rank."""
        self.hosted: set[Value] = set()
        """Tensors that the host has anyway, and can rearrange before it hands them over."""
        self._ledger = ledger
        self._most_routes = 1 if plain else None
        self._price = price
        self._doubtful: dict[Value, float] = {}
        self._routes: dict[tuple[DType, Shape, View], tuple[float, list[Step]]] = {}

    def take(self, node: Node, view: View) -> Value:
        """The output of one of the user's Reshapes or Transposes: kept if it is taken."""
        price = None if node.x.made_by(VIEW) else self._price(node)
        if price is None:
            return pending_view(node.x, view, node.origin)
        if not price.settled or node.x in self._doubtful:
            self._doubtful[node.y] = price.cost + self._doubtful.get(node.x, 0)
        else:
            self._ledger.add_view(*trace(node.y), node.y)
        return node.y

    def is_pending(self, x: Value) -> bool:
        return x in self._doubtful or bool(x.made_by(VIEW))

    def realize(self, x: Value, real: Callable[[Value], Value], anywhere: bool) -> Value:
        """A real tensor for a pending one. With `anywhere`, the host may make it if need be."""
        source, view = trace(x)
        made = self._ledger.views_of(source)
        if view in made:
            return made[view]
        start = real(source)
        if view == View.contiguous(source.shape):
            return start
        options = [(*self._route(start, view), start)]
        for other, value in made.items():
            if rest := other.inverse(source.shape).then(view):
                options.append((*self._route(value, rest), value))
        cost, steps, first = min(options, key=lambda option: option[0])
        if start is source and self._doubtful.get(x, math.nan) <= cost:
            cost, steps, first = self._doubtful[x], [], x
        on_host = cost == math.inf
        if on_host:
            if not anywhere and start not in self.hosted:
                raise Declined("the target has no way to rearrange an input")
            cost, steps, first = HOST_COST, view.plain_steps(source.shape), start
        self._ledger.spend(cost)
        y = _follow(first, steps, x) if steps else first
        y.facts["view"] = source, view
        self._ledger.add_view(source, view, y)
        return y

    def _route(self, start: Value, view: View) -> tuple[float, list[Step]]:
        key = start.dtype, start.shape, view
        if key not in self._routes:
            options = islice(routes(start.shape, view), self._most_routes)
            priced = ((self._cost(start.twin(), steps), steps) for steps in options)
            self._routes[key] = min(priced, key=lambda option: option[0])
        return self._routes[key]

    def _cost(self, x: Value, steps: Sequence[Step]) -> float:
        total = 0.0
        for step in steps:
            x = Builder().op(step.op, x, **step.attrs)
            assert x.producer
            price = self._price(x.producer)
            if price is None:
                return math.inf
            total += price.cost
        return total


def _follow(x: Value, steps: Sequence[Step], wanted: Value) -> Value:
    assert wanted.producer
    b = Builder()
    b.origin = wanted.producer.origin
    if not b.origin.rewrites and (len(steps) > 1 or x is not wanted.producer.x):
        b.origin = b.origin.through(LAY_OUT_VIEWS.name)
    for step in steps:
        x = b.op(step.op, x, **step.attrs)
    x.name = wanted.name
    return x
