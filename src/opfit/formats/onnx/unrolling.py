"""Loops and sequences of fixed length, as the plain nodes that they come to.

Import runs this for the shapes alone, so that `check` still shows the user's nodes. Two rewrites
run it for the nodes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from opfit import limits
from opfit.formats.onnx.custom_types import foreign_outputs
from opfit.formats.onnx.symbolic_shapes import SymbolicShapes
from opfit.formats.onnx.upgrade import Draft, upgrade
from opfit.ir import params
from opfit.ir.builder import Builder
from opfit.ir.graph import BOOL, INT64, OPAQUE, Body, Node, Value
from opfit.ir.schemas import OPSET
from opfit.ir.shape_inference import infer
from opfit.ir.types import type_of

LOOPS = ("Loop", "Scan")
SEQUENCE_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")
_MAX_NODES = 32 * limits.MAX_UNROLL


class NotFixed(Exception):
    """The nodes that run depend on the data, or are too many. The message says which."""


class Unroller:
    def __init__(self, b: Builder) -> None:
        self._b, self._shapes, self._room = b, SymbolicShapes(), _MAX_NODES

    def outputs(self, node: Node) -> Sequence[Value]:
        """Of one of the `LOOPS` or `SEQUENCE_READERS`. Raises `NotFixed`."""
        if node.op in LOOPS:
            return self._loop(node) if node.op == "Loop" else self._scan(node)
        elements = self._elements(node.x)
        if node.op == "SequenceLength":
            return [self._b.constant(len(elements), INT64)]
        if node.op == "SequenceAt":
            return [elements[_number(node.operands[1], "the position")]()]
        join = self._stack if node["new_axis"] else self._b.concat
        return [join([element() for element in elements], node["axis"])]

    def _loop(self, node: Node) -> list[Value]:
        count, condition, *states = node.explicit_inputs
        most = _number(count, "the trip count") if count else None
        going_on: Value | None = condition or self._b.constant(True, BOOL)
        counter: Value = next(iter(node["body"].graph.inputs.values()))
        passes: list[Sequence[Value]] = []
        while (most is None or len(passes) < most) and _number(going_on, "the condition"):
            _require_few(len(passes) + 1)
            index = Value.of(np.full([1] * len(counter.dims or ()), len(passes), INT64))
            going_on, *results = self._run(node, node["body"], [index, going_on, *states])
            passes.append(results[len(states) :])
            states = list(results[: len(states)])
        _require(passes, "it never runs")
        return [*filter(None, states), *(self._stack(each, 0) for each in zip(*passes))]

    def _scan(self, node: Node) -> list[Value]:
        given, count = list(filter(None, node.explicit_inputs)), node["num_scan_inputs"]
        is_plain = len(node.explicit_inputs) == len(node["body"].graph.inputs)
        _require(is_plain, "it is the batched Scan of opset 8")
        states, scanned = given[:-count], given[-count:]
        _require(all(x.static for x in scanned), "its length is open")
        zeros = (0,) * (len(given) + len(node.outputs))
        frames = [
            self._unstacked(x, axis % x.rank)[:: -1 if is_reversed else 1]
            for x, axis, is_reversed in zip(
                scanned, node["scan_input_axes"] or zeros, node["scan_input_directions"] or zeros
            )
        ]
        passes = []
        for frame in zip(*frames, strict=True):
            results = self._run(node, node["body"], [*states, *(part() for part in frame)])
            passes.append(results[len(states) :])
            states = results[: len(states)]
        _require(passes, "it never runs")
        stacks = zip(
            zip(*passes), node["scan_output_axes"] or zeros, node["scan_output_directions"] or zeros
        )
        return states + [self._stack(ys[:: -1 if back else 1], axis) for ys, axis, back in stacks]

    def _run(self, owner: Node, body: Body, arguments: Sequence[Value | None]) -> list[Value]:
        """One pass of a body, in which shapes and parameters may only now become known."""
        self._room -= len(body.graph.nodes) + 1
        _require(self._room >= 0, f"it would take more than {_MAX_NODES:,} nodes")
        new: dict[Value | None, Value | None] = dict(zip(body.graph.inputs.values(), arguments))
        new.update(zip(body.captures, owner.inputs[len(owner.explicit_inputs) :]))
        for old in body.graph.nodes:
            if not old.y.constant:
                new.update(zip(old.outputs, self._again(old, [new.get(x, x) for x in old.inputs])))
        return [new.get(y) or y for y in body.graph.outputs.values()]

    def _again(self, old: Node, inputs: list[Value | None]) -> Sequence[Value]:
        draft = Draft(old.op, inputs, dict(old.attrs), len(old.outputs))
        upgrade(draft, OPSET)
        outputs = infer(draft.op, draft.inputs, draft.attrs, draft.outputs)
        if outputs[0].dtype == OPAQUE and not outputs[0].opaque_type:
            outputs = foreign_outputs(draft, [type_of(y) for y in old.outputs])
        node = Node(draft.op, draft.inputs, draft.attrs, outputs, self._b.origin)
        if node.op in (*LOOPS, *SEQUENCE_READERS):
            return self.outputs(node)
        if node.op == "If":
            branch = "then_branch" if _number(node.x, "a branch") else "else_branch"
            return self._run(node, node[branch], [])
        constant = self._shapes.constant_for(node)
        return [constant] if constant else self._b.place(node)

    def _elements(self, sequence: Value) -> list[Callable[[], Value]]:
        """Each is made only if it is asked for."""
        edits = []
        while edit := sequence.made_by("SequenceErase", "SequenceInsert"):
            edits.append(edit)
            sequence = edit.x
        elements = self._first_elements(sequence)
        for edit in reversed(edits):
            position = edit.input(2 if edit.op == "SequenceInsert" else 1)
            at = _number(position, "a position") if position else None
            if edit.op == "SequenceErase":
                del elements[-1 if at is None else at]
            else:
                elements.insert(len(elements) if at is None else at, _given(edit.operands[1]))
        return elements

    def _first_elements(self, sequence: Value) -> list[Callable[[], Value]]:
        node = sequence.made_by("Loop", "SequenceConstruct", "SequenceEmpty", "SplitToSequence")
        if node is None:
            raise NotFixed("the sequence is not built in the graph")
        if node.op == "Loop":
            return self._elements(self._loop(node)[node.outputs.index(sequence)])
        if node.op != "SplitToSequence":
            return [*map(_given, node.operands)]
        x, split = node.x, node.input(1)
        _require(x.static and (split is None or split.constant), "the parts' sizes are open")
        axis = params.axis(node)
        if split is None and not node["keepdims"]:
            return self._unstacked(x, axis)
        if split and split.rank:
            borders = [0, *np.cumsum(split.data).tolist()]
        else:
            step = _number(split, "the size") if split else 1
            _require_few(x.shape[axis] // step)
            borders = [*range(0, x.shape[axis], step), x.shape[axis]]
        return [partial(self._b.slice, x, axis, *span) for span in itertools.pairwise(borders)]

    def _unstacked(self, x: Value, axis: int) -> list[Callable[[], Value]]:
        def part(index: int) -> Value:
            shape = (*x.shape[:axis], *x.shape[axis + 1 :])
            return self._b.reshape(self._b.slice(x, axis, index, index + 1), shape)

        _require_few(x.shape[axis])
        return [partial(part, index) for index in range(x.shape[axis])]

    def _stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self._b.concat([self._b.op("Unsqueeze", x, axes=(axis,)) for x in parts], axis)


def _given(value: Value) -> Callable[[], Value]:
    return lambda: value


def _number(value: Value | None, what: str) -> int:
    if value is None or value.scalar is None:
        raise NotFixed(f"{what} depends on the data")
    return int(value.scalar)


def _require_few(copies: int) -> None:
    _require(copies <= limits.MAX_UNROLL, f"it needs more than {limits.MAX_UNROLL} copies")


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise NotFixed(otherwise)
