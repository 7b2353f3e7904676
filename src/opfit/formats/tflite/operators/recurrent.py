"""Recurrent layers, step by step.

ONNX's own LSTM cannot stand in: converters clip the cell at 10, and it has no such clip.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opfit import limits
from opfit.formats.tflite.importer import Importer, body_of, converts, require
from opfit.formats.tflite.operators.elementwise import ACTIVATION
from opfit.formats.tflite.source import Operator, Tensor
from opfit.ir.graph import FLOAT32, Node, Value
from opfit.ir.views import View

_Step: TypeAlias = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""From one step's projected input and the state to the next state, whose first is the output."""
_NORM_EPSILON = 1e-8
_STARTS_AFRESH = (
    "A recurrent layer over a whole sequence starts from zeros on each run, as it does in LiteRT "
    "after reset_all_variables."
)


def _sequence(g: Importer, op: Operator) -> Value:
    """The input as [steps, batch, features]."""
    shape = g.shape(op.x)
    if len(shape) == 2:
        return g.read_as(op.x, View.contiguous((1, *shape)))
    return g.read(op.x, (0, 1, 2) if op.options["time_major"] else (1, 0, 2))


def _write_sequence(g: Importer, op: Operator, tensor: Tensor, y: Value) -> None:
    if len(g.shape(op.x)) == 2:
        g.write(tensor, y, shape=y.shape[1:])
    else:
        g.write(tensor, y, () if op.options["time_major"] else (1, 0, 2))


def _recalled(g: Importer, tensor: Tensor, shape: Sequence[int]) -> Value:
    return g.context.variables.recall(g.b, tensor, tensor, Value(FLOAT32, shape))


def _run(
    g: Importer,
    x: Value,
    weights: Value,
    bias: Value | None,
    step: _Step,
    widths: Mapping[Tensor, int],
    backward: bool = False,
) -> Value:
    """The output of each step. `widths` has the variables that hold the state."""
    b, (steps, batch, _) = g.b, x.shape
    is_streamed = steps == 1 and not g.depth  # A layer of one step lives on what it remembers.
    if is_streamed:
        state: Sequence[Value] = [_recalled(g, t, (batch, width)) for t, width in widths.items()]
    else:
        g.context.notes[_STARTS_AFRESH] = None
        state = [b.op("Expand", np.zeros((), FLOAT32), shape=(batch, n)) for n in widths.values()]
    projected = b.op("Gemm", b.reshape(x, (steps * batch, -1)), weights, bias, transB=1)
    if steps > limits.MAX_UNROLL:
        return _scanned(g, b.reshape(projected, (steps, batch, -1)), step, state, backward)
    outputs = {}
    for time in range(steps)[:: -1 if backward else 1]:
        state = step(b.slice(projected, 0, time * batch, (time + 1) * batch), state)
        outputs[time] = state[0]
    if is_streamed:
        g.context.variables.current.update(zip(widths, state))
    return b.reshape(b.concat([outputs[time] for time in range(steps)], 0), (steps, batch, -1))


def _scanned(g: Importer, x: Value, step: _Step, state: Sequence[Value], backward: bool) -> Value:
    before, row = [value.twin("") for value in state], Value(x.dtype, x.shape[1:])
    after = step(row, before)
    attrs: dict[str, Any] = {
        "body": body_of([*before, row], [*after, after[0]]),
        "num_scan_inputs": 1,
    }
    if backward:
        attrs |= {"scan_input_directions": (1,), "scan_output_directions": (1,)}
    results = [*(value.twin("") for value in state), Value(x.dtype, (x.shape[0], *state[0].shape))]
    return Node("Scan", [*state, x], attrs, results, g.b.origin).outputs[-1]


def _lstm(
    g: Importer, op: Operator, x: Value, given: Sequence[Tensor | None], backward: bool = False
) -> Value:
    """`given` is in the order of LSTM's inputs, from the second on."""
    b, options = g.b, op.options
    require(not options["diagonal_recurrent_tensors"], "its recurrent weights are diagonal")
    values = [g.optional(tensor) for tensor in (*given[:17], *given[19:], *[None] * 4)]
    gates = [gate for gate in range(4) if values[gate]]  # Without the first, it is 1 - forget.
    weights, recurrent, bias = (
        b.concat([*filter(None, values[first : first + 4])], 0) for first in (0, 4, 11)
    )
    peepholes = [*values[8:10], None, values[10]]
    biases, (projection, offset), gains = values[11:15], values[15:17], values[17:21]
    cells = weights.shape[0] // len(gates)

    def clipped(value: Value, limit: float) -> Value:
        return b.clip(value, -limit, limit) if limit > 0 else value

    def step(projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        output, cell = state
        summed = b.add(projected, b.op("Gemm", output, recurrent, transB=1))
        attrs = {"axis": 1, "split": [cells] * len(gates)}
        parts = dict(zip(gates, b.emit("Split", [summed], attrs, len(gates))))

        def gate(index: int, cell: Value) -> Value:
            part = parts[index]
            if peephole := peepholes[index]:
                part = b.add(part, b.mul(cell, peephole))
            if gain := gains[index]:
                part = b.op("LayerNormalization", part, gain, biases[index], epsilon=_NORM_EPSILON)
            return g.activated(part, options[ACTIVATION]) if index == 2 else b.op("Sigmoid", part)

        forget = gate(1, cell)
        admit = gate(0, cell) if 0 in gates else b.sub(1.0, forget)
        cell = b.add(b.mul(forget, cell), b.mul(admit, gate(2, cell)))
        cell = clipped(cell, options["cell_clip"])
        output = b.mul(gate(3, cell), g.activated(cell, options[ACTIVATION]))
        if projection:
            output = b.op("Gemm", output, projection, offset, transB=1)
            output = clipped(output, options["proj_clip"])
        return output, cell

    require(len(holders := [*filter(None, given[17:19])]) == 2, "it names no state")
    widths = dict(zip(holders, (recurrent.shape[1], cells)))
    return _run(g, x, weights, None if any(gains) else bias, step, widths, backward)


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _one_way_lstm(g: Importer, op: Operator) -> None:
    require(not op.options["kernel_type"], "it is of the basic kind")
    _write_sequence(g, op, op.y, _lstm(g, op, _sequence(g, op), op.inputs[1:]))


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def _two_way_lstm(g: Importer, op: Operator) -> None:
    require(not any(op.inputs[39:]), "it has an auxiliary input")
    x, given = _sequence(g, op), op.inputs
    both = [
        _lstm(g, op, x, [*given[1:18], *given[35:37]]),
        _lstm(g, op, x, [*given[18:35], *given[37:39]], backward=True),
    ]
    for tensor, y in zip(
        op.outputs, [g.b.concat(both, 2)] if op.options["merge_outputs"] else both
    ):
        _write_sequence(g, op, tensor, y)


@converts("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(g: Importer, op: Operator) -> None:
    weights, recurrent, bias = map(g.read, op.operands[1:4])

    def step(projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        summed = g.b.add(projected, g.b.op("Gemm", state[0], recurrent, transB=1))
        return [g.activated(summed, op.options[ACTIVATION])]

    widths = {op.operands[4]: g.shape(op.operands[1])[0]}
    _write_sequence(g, op, op.y, _run(g, _sequence(g, op), weights, bias, step, widths))


@converts("SVDF")
def _svdf(g: Importer, op: Operator) -> None:
    """Each filter keeps its last few features, and weighs them over time."""
    require(not g.depth, "it keeps state within a subgraph")
    b, (x, features, times) = g.b, map(g.read, op.operands[:3])
    holder, batch, (filters, length) = op.operands[-1], g.shape(op.x)[0], g.shape(op.operands[2])
    memory = b.reshape(_recalled(g, holder, (batch, filters * length)), (batch, filters, length))
    newest = b.reshape(b.op("Gemm", x, features, transB=1), (batch, filters, 1))
    memory = b.concat([b.slice(memory, 2, 1, length), newest], 2)
    g.context.variables.current[holder] = b.reshape(memory, (batch, -1))
    weighed = b.reshape(b.mul(memory, times), (batch, filters // op.options["rank"], -1))
    y = b.op("ReduceSum", weighed, axes=[2], keepdims=0)
    if bias := g.optional(op.input(3)):
        y = b.add(y, bias)
    g.write(op.y, y, (), op.options[ACTIVATION])
