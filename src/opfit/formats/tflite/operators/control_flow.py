"""Loops, branches, calls and resource variables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opfit import limits
from opfit.formats.tflite.importer import Held, Importer, body_of, converts, require
from opfit.formats.tflite.source import Operator
from opfit.formats.tflite.state import Resource
from opfit.ir.graph import BOOL, FLOAT32, INT64, OPAQUE, Node, Value
from opfit.ir.shape_inference import ShapeError

_MAX_UNROLLED_OPERATORS = 100_000


def _hold_all(g: Importer, op: Operator, results: Sequence[Held]) -> None:
    for tensor, held in zip(op.outputs, results, strict=True):
        g.hold(tensor, held)


def _truth(g: Importer, held: Held) -> Value:
    return g.b.reshape(g.value_of(held), ())


def _require_no_variables(arguments: Sequence[Held]) -> None:
    require(
        all(held.value.dtype != OPAQUE for held in arguments), "it is given a variable or a list"
    )


@converts("WHILE")
def _while(g: Importer, op: Operator) -> None:
    """Unrolled for as long as the condition folds to a constant, and otherwise a Loop."""
    test, body = op.options["cond_subgraph_index"], op.options["body_subgraph_index"]
    variables, state = g.context.variables, [g.held(tensor) for tensor in op.operands]
    before = dict(variables.current)
    for _ in range(limits.MAX_UNROLL + 1):
        goes_on = _truth(g, g.call(test, state)[0]).scalar
        if goes_on is None or g.context.operators_read > _MAX_UNROLLED_OPERATORS:
            break
        if not goes_on:
            _hold_all(g, op, state)
            return
        state = g.call(body, state)
    looped = _loop(g, op, test, body)
    require(variables.current == before, "it uses a variable, and cannot be unrolled")
    _hold_all(g, op, looped)


def _loop(g: Importer, op: Operator, test: int, body: int) -> list[Held]:
    start, subgraph = [g.held(tensor) for tensor in op.operands], g.subgraph(body)
    _require_no_variables(start)
    passed = zip(start, subgraph.inputs, subgraph.outputs, strict=True)
    carried = [n for n, (held, x, y) in enumerate(passed) if x is not y or not held.value.constant]
    first = [g.value_of(start[n]) for n in carried]

    def placed(values: Sequence[Value]) -> list[Held]:
        changed = dict(zip(carried, map(Held, values)))
        return [changed.get(n, held) for n, held in enumerate(start)]

    inputs = [value.twin("") for value in first]
    after = g.call(body, placed(inputs))
    outputs = [g.value_of(after[n]) for n in carried]
    is_steady = all((x.dtype, x.dims) == (y.dtype, y.dims) for x, y in zip(inputs, outputs))
    require(is_steady, "a shape changes from one pass to the next")
    again, begins = (_truth(g, g.call(test, state)[0]) for state in (after, start))
    attrs = {"body": body_of([Value(INT64, ()), Value(BOOL, ()), *inputs], [again, *outputs])}
    results = [value.twin("") for value in first]
    return placed(Node("Loop", [None, begins, *first], attrs, results, g.b.origin).outputs)


@converts("IF")
def _if(g: Importer, op: Operator) -> None:
    test, *arguments = map(g.held, op.operands)
    branches = {f"{way}_branch": op.options[f"{way}_subgraph_index"] for way in ("then", "else")}
    if (condition := _truth(g, test)).constant:
        taken = branches["then_branch" if condition.scalar else "else_branch"]
        _hold_all(g, op, g.call(taken, arguments))
        return
    _require_no_variables(arguments)
    before = dict(g.context.variables.current)
    captures = {held.value: held.value.twin() for held in arguments if not held.value.constant}
    inside = [held._replace(value=captures.get(held.value, held.value)) for held in arguments]
    first, second = ([*map(g.value_of, g.call(index, inside))] for index in branches.values())
    require(g.context.variables.current == before, "a branch uses a variable")
    is_alike = [(y.dtype, y.dims) for y in first] == [(y.dtype, y.dims) for y in second]
    require(is_alike, "its branches give different shapes")
    attrs = {
        name: body_of((), ys, [*captures.values()]) for name, ys in zip(branches, (first, second))
    }
    node = Node("If", [condition, *captures], attrs, [y.twin("") for y in first], g.b.origin)
    _hold_all(g, op, [*map(Held, node.outputs)])


@converts("STABLEHLO_COMPOSITE")
def _composite(g: Importer, op: Operator) -> None:
    arguments = [g.held(tensor) for tensor in op.operands]
    _hold_all(g, op, g.call(op.options["decomposition_subgraph_index"], arguments))


@converts("CALL_ONCE")
def _call_once(g: Importer, op: Operator) -> None:
    """What it assigns is where the variables start."""
    variables = g.context.variables
    outer = variables.current, variables.assigned
    variables.current, variables.assigned = {}, set()
    g.call(op.options["init_subgraph_index"], [])
    starts = variables.current.items()
    variables.initial |= {key: x for key, x in starts if isinstance(key, Resource) and x.constant}
    variables.current, variables.assigned = outer


@converts("VAR_HANDLE")
def _variable_handle(g: Importer, op: Operator) -> None:
    handle, names = Value(OPAQUE, None), (op.options[n] or "" for n in Resource._fields)
    g.context.variables.handles[handle] = Resource(*names)
    g.hold(op.y, Held(handle))


def _resource(g: Importer, op: Operator) -> Resource:
    if resource := g.context.variables.handles.get(g.held(op.x).value):
        return resource
    raise ShapeError("its first input is no variable")


@converts("ASSIGN_VARIABLE")
def _assign_variable(g: Importer, op: Operator) -> None:
    variables, resource = g.context.variables, _resource(g, op)
    variables.current[resource] = g.read(op.operands[1])
    variables.assigned.add(resource)


@converts("READ_VARIABLE")
def _read_variable(g: Importer, op: Operator) -> None:
    variables, resource = g.context.variables, _resource(g, op)
    if current := variables.current.get(resource):
        g.hold(op.y, Held(current))
        return
    dtype = FLOAT32 if op.y.quantization else op.y.dtype
    initial = variables.initial.get(resource) or g.b.op(
        "Expand", np.zeros((), dtype), shape=op.y.shape
    )
    if resource not in variables.changing:
        g.hold(op.y, Held(initial))
        return
    g.write(op.y, variables.recall(g.b, resource, op.y, initial))
