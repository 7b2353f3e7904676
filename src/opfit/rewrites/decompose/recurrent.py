"""LSTM, GRU and RNN, unrolled."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct

from opfit.ir.graph import Node, Value
from opfit.rewrites.base import Declined, Replacement, Rewriter, require, require_copies, rewrite

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
# The parameters that each activation takes from `activation_alpha` and `activation_beta`.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("Affine", "HardSigmoid", "ScaledTanh"), ("alpha", "beta")),
}
_Activation = Callable[[Value], Value]


class _Cell(Struct, frozen=True):
    """One direction of a recurrent node. Its weights are cut into gates, each [inputs, hidden]."""

    b: Rewriter
    node: Node
    recurrent: list[Value]
    late_bias: Value | None
    """A GRU's hidden bias where the reset gate applies to it."""
    peepholes: list[Value]
    activations: list[_Activation]

    def step(self, fed: list[Value], state: list[Value]) -> list[Value]:
        """The next state, from the input's part of each gate."""
        b, hidden = self.b, state[0]
        gate, *others = self.activations

        def recurring(index: int, source: Value = hidden) -> Value:
            return b.op("MatMul", source, self.recurrent[index])

        def total(index: int) -> Value:
            return b.add(fed[index], recurring(index))

        if self.node.op == "RNN":
            return [gate(total(0))]
        if self.node.op == "GRU":
            update, reset = gate(total(0)), gate(total(1))
            if self.node["linear_before_reset"]:
                memory = b.add(recurring(2), self.late_bias) if self.late_bias else recurring(2)
                memory = b.mul(reset, memory)
            else:
                memory = recurring(2, b.mul(reset, hidden))
            candidate = others[0](b.add(fed[2], memory))
            return [b.add(b.mul(b.sub(1, update), candidate), b.mul(update, hidden))]

        def peeping(index: int, cell: Value) -> Value:
            seen = (
                b.add(total(index), b.mul(cell, self.peepholes[index])) if self.peepholes else None
            )
            return gate(seen or total(index))

        admit = peeping(0, state[1])
        keep = b.sub(1, admit) if self.node["input_forget"] else peeping(2, state[1])
        cell = b.add(b.mul(keep, state[1]), b.mul(admit, others[0](total(3))))
        return [b.mul(peeping(1, cell), others[1](cell)), cell]


def _activations(b: Rewriter, node: Node, directions: int) -> Iterator[_Activation]:
    given = {name: list(node[f"activation_{name}"] or ()) for name in ("alpha", "beta")}
    by_lower_case = {name.lower(): name for name in _PARAMETERS}
    for written in node.attrs.get("activations") or _DEFAULTS[node.op] * directions:
        op = by_lower_case.get(written.lower())
        if op is None or not all(given[name] for name in _PARAMETERS[op]):
            raise Declined(f"the activation {written} or its parameters are not known")
        attrs = {name: given[name].pop(0) for name in _PARAMETERS[op]}

        def activate(x: Value, op: str = op, attrs: dict[str, float] = attrs) -> Value:
            if op == "Affine":
                return b.add(b.mul(x, attrs["alpha"]), attrs["beta"])
            if op == "ScaledTanh":
                return b.mul(b.op("Tanh", b.mul(x, attrs["beta"])), attrs["alpha"])
            return b.op(op, x, **attrs)

        yield activate


def _clipped(b: Rewriter, activation: _Activation, limit: float | None) -> _Activation:
    return activation if limit is None else lambda x: activation(b.clip(x, -limit, limit))


@rewrite(
    *_GATES,
    phase="canonicalize",
    exactness="exact",
    examples=[
        "x[3,1,4] #w[1,12,4] #r[1,12,3] | "
        'y = LSTM<hidden_size=3, activations=["Sigmoid","Tanh","Tanh"]>(x, w, r)'
    ],
)
def drop_default_activations(b: Rewriter, node: Node) -> Replacement:
    """A list of activations that only repeats the defaults is dropped."""
    named = tuple(name.title() for name in node.attrs.get("activations", ()))
    require(named in (_DEFAULTS[node.op], _DEFAULTS[node.op] * 2), "it names others, or none")
    return b.like(node, *node.inputs, activations=None, activation_alpha=None, activation_beta=None)


@rewrite(
    *_GATES,
    exactness="exact",
    examples=["x[3,1,4] #w[1,9,4] #r[1,9,3] | y = GRU<hidden_size=3>(x, w, r)"],
)
def explicit_states(b: Rewriter, node: Node) -> Replacement:
    """A recurrent node also gives its last states, though nothing reads them."""
    count = 3 if node.op == "LSTM" else 2
    require(len(node.outputs) < count, "it gives them already")
    with b.terminal():
        return b.emit(node.op, node.inputs, node.attrs, count)


@rewrite(
    *_GATES,
    finite_only=True,
    examples=[
        "x[3,2,4] #w[1,9,4] #r[1,9,3] int32 n=[0,2] h[1,2,3] | "
        'y, last = GRU<hidden_size=3>(x, w, r, "", n, h)',
        "x[3,2,4] #w[2,12,4] #r[2,12,3] #c[2,24] h[2,2,3] s[2,2,3] #p[2,9] | y, last, cell = "
        'LSTM<hidden_size=3, direction="bidirectional">(x, w, r, c, "", h, s, p)',
        "x[3,2,4] #w[1,9,4] #r[1,9,3] #c[1,18] | y, h = GRU<hidden_size=3, clip=1.0>(x, w, r, c)",
        "x[3,2,4] #w[1,9,4] #r[1,9,3] #c[1,18] int32 #n=[3,2] | y, last = "
        'GRU<hidden_size=3, linear_before_reset=1, direction="reverse">(x, w, r, c, n)',
        'x[3,1,4] #w[1,3,4] #r[1,3,3] | y = RNN<hidden_size=3, activations=["Relu"]>(x, w, r)',
    ],
)
def unroll_recurrence(b: Rewriter, node: Node) -> Replacement:
    """A recurrent node is its cell, once for each step, its input projected at once."""
    batch_first = node["layout"]

    def time_first(x: Value) -> Value:
        return b.transpose(x, (1, 0, 2)) if batch_first else x

    x = time_first(node.x)
    (steps, batch, _), (directions, _, size) = x.shape, node.operands[2].shape
    require_copies(steps)
    active = _active_steps(b, node, steps)
    activations = list(_activations(b, node, directions))
    count = len(_DEFAULTS[node.op])
    sequences, finals = [], []
    for direction in range(directions):

        def own(value: Value, direction: int = direction) -> Value:
            return b.reshape(b.slice(value, 0, direction, direction + 1), value.shape[1:])

        def by_gate(value: Value | None) -> list[Value]:
            rows = own(value) if value else None
            return (
                [b.slice(rows, 0, i, i + size) for i in range(0, rows.shape[0], size)]
                if rows
                else []
            )

        weights, recurrent = (
            [b.transpose(w, (1, 0)) for w in by_gate(v)] for v in node.operands[1:3]
        )
        biases = by_gate(node.input(3))
        late_bias = biases.pop() if biases and node.get("linear_before_reset") else None
        gates = _GATES[node.op]
        fed = [b.op("MatMul", x, w) for w in weights]
        for gate in range(gates * bool(biases)):
            fed[gate] = b.add(fed[gate], b.op("Sum", *biases[gate::gates]))
        functions = activations[direction * count :][:count]
        # The clip applies to the gates, and not to an LSTM's cell on its way out.
        functions[:2] = [_clipped(b, function, node["clip"]) for function in functions[:2]]
        cell = _Cell(b, node, recurrent, late_bias, by_gate(node.input(7)), functions)
        zeros = b.constant(np.zeros((batch, size)), x.dtype)
        initial = [node.input(5), node.input(6)][: 2 if node.op == "LSTM" else 1]
        state = [own(time_first(value)) if value else zeros for value in initial]
        hidden: dict[int, Value] = {}
        for step in range(steps)[:: -1 if direction or node["direction"] == "reverse" else 1]:
            now = [b.reshape(b.slice(part, 0, step, step + 1), (batch, size)) for part in fed]
            following = cell.step(now, state)
            hidden[step] = following[0]
            if active:
                on = b.reshape(b.slice(active, 0, step, step + 1), (batch, 1))
                hidden[step] = b.mul(on, following[0])
                following = [
                    b.add(b.mul(on, new), b.mul(b.sub(1, on), old))
                    for new, old in zip(following, state)
                ]
            state = following
        sequences.append(
            b.concat([b.reshape(hidden[t], (1, 1, batch, size)) for t in range(steps)], 0)
        )
        if active:  # An empty sequence ends in zeros, not in the state that it began with.
            state = [b.mul(b.reshape(b.slice(active, 0, 0, 1), (batch, 1)), part) for part in state]
        finals.append([b.reshape(value, (1, batch, size)) for value in state])
    y = b.concat(sequences, 1)
    states = [
        time_first(b.concat(parts, 0)) for parts in list(zip(*finals))[: len(node.outputs) - 1]
    ]
    return [b.transpose(y, (2, 0, 1, 3)) if batch_first else y, *states]


def _active_steps(b: Rewriter, node: Node, steps: int) -> Value | None:
    """1 for each step and sample within its sequence's length, or None if all are."""
    lengths = node.input(4)
    if lengths is None or (lengths.constant and (lengths.data == steps).all()):
        return None
    require(lengths.constant or b.holds_integers(steps, node.x.dtype), "the floats cannot count so")
    times = np.arange(steps, dtype=node.x.dtype).reshape(-1, 1)
    return b.clip(b.sub(b.cast(lengths, node.x.dtype), times), 0, 1)
