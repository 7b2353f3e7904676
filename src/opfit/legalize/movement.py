"""Data movement and type conversion on demand.

Rewrites wrap their nodes in views and Casts freely. Each stays pending, at no cost, until a node
has to read it. By then it has composed with its neighbours, and most often cancelled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice

from opfit.ir.builder import Builder
from opfit.ir.graph import DType, Node, Origin, Value
from opfit.ir.types import code_of
from opfit.ir.views import BORDER, VIEW, Shape, Step, View, trace, view_of
from opfit.legalize.conversion_target import Quote
from opfit.legalize.routes import routes
from opfit.legalize.transaction import Transaction
from opfit.rewrites.base import Declined
from opfit.rewrites.layout.propagation import lay_out_views


def pending_view(x: Value, view: View, origin: Origin) -> Value:
    if view == View.contiguous(x.shape):
        return x
    return Node(VIEW, [x], {"view": view}, [Value(x.dtype, view.shape)], origin).y


class Mover:
    """Knows which values are pending, and makes them real in the cheapest way that is taken."""

    def __init__(
        self,
        transaction: Transaction,
        quote: Callable[[Node], Quote | None],
        inputs: Iterable[Value],
        plain: bool,
    ) -> None:
        """With `plain`, a view is never split into steps of a lower rank."""
        self._transaction = transaction
        self._quote = quote
        self._most_routes = 1 if plain else None
        self._hosted = set(inputs)
        self._casts: set[Value] = set()
        self._unsettled: dict[Value, float] = {}
        """The user's views that are taken but best avoided, each with its cost so far."""
        self._routes: dict[tuple[DType, Shape, View], tuple[float, list[Step]]] = {}

    def is_pending(self, x: Value) -> bool:
        return self.is_pending_view(x) or x in self._casts

    def is_pending_view(self, x: Value) -> bool:
        return x in self._unsettled or bool(x.made_by(VIEW))

    def is_stranded(self, x: Value) -> bool:
        """Whether a tensor waits for a Cast that the target refuses."""
        source = trace(x)[0] if x.made_by(VIEW) else x
        return source in self._casts and bool(source.producer and not self._quote(source.producer))

    def is_hosted(self, x: Value) -> bool:
        """Whether the host has a tensor anyway, and can adapt it before handing it over."""
        return trace(x)[0] in self._hosted

    def state(self, x: Value) -> Hashable:
        """All that decides what it costs to read a tensor in one layout or another."""
        source, view = trace(x)
        made = tuple(self._transaction.views_of(source))
        return source.dims, view, made, source in self._hosted, source in self._casts

    def pending_cast(self, x: Value, dtype: DType, origin: Origin) -> Value:
        source, view = trace(x)
        cast = Node("Cast", [source], {"to": code_of(dtype)}, [Value(dtype, source.dims)], origin)
        self._casts.add(cast.y)
        return pending_view(cast.y, view, origin)

    def before_pending_cast(self, x: Value, origin: Origin) -> Value | None:
        source, view = trace(x)
        if source in self._casts and source.producer:
            return pending_view(source.producer.x, view, origin)
        return None

    def take(self, node: Node, view: View) -> Value:
        """The output of one of the user's Reshapes or Transposes: kept if it is taken."""
        if self.is_pending_view(trace(node.y)[0]):  # Two views that do not compose.
            node = node.with_inputs([self.real(node.x)])
        quote = None if node.x.made_by(VIEW) or node.x in self._casts else self._quote(node)
        if quote is None:
            return pending_view(node.x, view, node.origin)
        if not quote.settled or node.x in self._unsettled:
            self._unsettled[node.y] = quote.time + self._unsettled.get(node.x, 0)
        else:
            self._transaction.add_view(*trace(node.y), node.y)
        return node.y

    def leave(self, node: Node) -> Sequence[Value]:
        """Keep a node as it is, wherever it then runs."""
        node = self.on_real_inputs(node, anywhere=True)
        if view_of(node):  # Its readers must not compose it into views of their own.
            node = Node(BORDER, [node.y], {}, [node.y.twin()], node.origin)
        self._hosted.update(node.outputs)
        return node.outputs

    def on_real_inputs(self, node: Node, anywhere: bool) -> Node:
        inputs = tuple(x and self.real(x, anywhere) for x in node.inputs)
        return node if inputs == node.inputs else node.with_inputs(inputs)

    def real(self, x: Value, anywhere: bool = True) -> Value:
        """A tensor that real nodes compute. With `anywhere`, they may be the host's if need be."""
        if not self.is_pending(x):
            return x
        source, view = trace(x)
        y = self._transaction.views_of(source).get(view)
        if y is None:
            y = self._real_cast(x, anywhere) if x in self._casts else self._real_view(x, anywhere)
            self._transaction.add_view(source, view, y)
        return y

    def _real_cast(self, x: Value, anywhere: bool) -> Value:
        assert x.producer
        cast = x.producer.with_inputs(x.producer.inputs)
        quote = self._quote(cast)
        if quote:
            self._transaction.spend(quote.time)
            return self.on_real_inputs(cast, anywhere).y
        if not anywhere:
            raise Declined(f"the target cannot convert to {x.dtype}")
        return self.leave(cast)[0]

    def _real_view(self, x: Value, anywhere: bool) -> Value:
        source, view = trace(x)
        start = self.real(source, anywhere)
        if view == View.contiguous(source.shape):
            return start
        options = [(*self._route(start, view), start)]
        for other, value in self._transaction.views_of(source).items():
            if rest := other.inverse(source.shape).then(view):
                options.append((*self._route(value, rest), value))
        if x in self._unsettled:
            options.insert(0, (self._unsettled[x], [], x))
        cost, steps, first = min(options, key=lambda option: option[0])
        if cost == math.inf:
            if not anywhere and start not in self._hosted:
                raise Declined("the target has no way to rearrange an input")
            steps, first = view.plain_steps(source.shape), start
            self._transaction.spend(0, host_steps=1)
        else:
            self._transaction.spend(cost)
        y = _follow(first, steps, x) if steps else first
        y.cached_view = source, view  # Tracing its steps one by one might not show that.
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
            quote = self._quote(x.producer) if x.producer else None
            if quote is None:
                return math.inf
            total += quote.time
        return total


def _follow(x: Value, steps: Sequence[Step], wanted: Value) -> Value:
    assert wanted.producer
    b = Builder()
    b.origin = wanted.producer.origin
    if not b.origin.rewrites and (len(steps) > 1 or x is not wanted.producer.x):
        b.origin = b.origin.through(lay_out_views.name)
    for step in steps:
        x = b.op(step.op, x, **step.attrs)
    x.name = wanted.name
    return x
