"""Counting multiply-adds and bytes. An open size counts as 1: ask `is_counted` first."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opfit.ir import params
from opfit.ir.graph import Node, Value
from opfit.ir.schemas import ELEMENTWISE, RESHAPES
from opfit.ir.views import trace

_RUNTIME = "com.microsoft::"
_FUSED = {
    _RUNTIME + name
    for name in (
        *("Attention", "DynamicQuantizeMatMul", "FusedConv", "FusedGemm", "FusedMatMul"),
        *("GroupQueryAttention", "MatMulIntegerToFloat", "MatMulNBits", "MultiHeadAttention"),
        *("QGemm", "QLinearConv"),
    )
}


class Sizes(NamedTuple):
    """The shapes that a real run gave to tensors whose shapes are open, by the tensors' names."""

    shapes: Mapping[str, Sequence[int]]

    def value(self, value: Value) -> Value:
        is_shown = not value.static and value.name in self.shapes
        return Value(value.dtype, self.shapes[value.name]) if is_shown else value

    def node(self, node: Node) -> Node:
        """A stand-in for the node to count work on."""
        if node.static or not self.shapes:
            return node
        inputs = [value and self.value(value) for value in node.inputs]
        outputs = [self.value(value).twin() for value in node.outputs]
        return Node(node.op, inputs, node.attrs, outputs, node.origin)


NO_SIZES = Sizes({})


def sizes(value: Value | None) -> tuple[int, ...]:
    if value is None or value.dims is None:
        return ()
    return value.shape if value.static else tuple(d if type(d) is int else 1 for d in value.dims)


def elements(value: Value | None) -> int:
    return math.prod(sizes(value))


def byte_count(value: Value) -> int:
    return elements(value) * value.dtype.itemsize


def macs(node: Node) -> int:
    """The multiply-adds of a node, with those of its subgraphs."""
    if node.op in ELEMENTWISE or node.op in RESHAPES:
        return 0
    inputs, y = node.inputs, node.y
    match node.op.removeprefix(_RUNTIME) if node.op in _FUSED else node.op:
        case "Conv" | "ConvInteger" | "FusedConv" | "DeformConv":
            return elements(y) * math.prod(sizes(inputs[1])[1:])
        case "QLinearConv":
            return elements(y) * math.prod(sizes(inputs[3])[1:])
        case "ConvTranspose":
            return elements(node.x) * math.prod(sizes(inputs[1])[1:])
        case "MatMul" | "MatMulInteger" | "QLinearMatMul" | "MatMulIntegerToFloat" | "MatMulNBits":
            return elements(y) * _last(node.x)
        case "FusedMatMul" if node.attrs.get("transA"):
            return elements(y) * math.prod(sizes(node.x)[0 if node["transBatchA"] else -2 :][:1])
        case "FusedMatMul" | "DynamicQuantizeMatMul":
            return elements(y) * _last(node.x)
        case "Gemm" | "FusedGemm" | "QGemm":
            return elements(node.x) * _last(y)
        case "Einsum" if len(inputs) > 1:
            return _einsum_macs(node)
        case "LSTM" | "GRU" | "RNN":
            steps = math.prod(sizes(node.x)[:2])
            return steps * (elements(inputs[1]) + elements(inputs[2]))
        case "Attention" | "MultiHeadAttention" | "GroupQueryAttention":
            return _attention_macs(node)
        case "ReduceSum" | "ReduceMean" | "GlobalAveragePool" | "AveragePool":
            product = (trace(node.x)[0] if node.x.static else node.x).made_by("Mul")
            is_outer = product and elements(node.x) > max(map(elements, product.inputs))
            return elements(node.x) if is_outer else 0
        case "ai.onnx.ml::LinearClassifier" | "ai.onnx.ml::LinearRegressor":
            return math.prod(sizes(node.x)[:-1]) * _count(node["coefficients"])
        case "ai.onnx.ml::SVMClassifier" | "ai.onnx.ml::SVMRegressor":
            weights = _count(node["coefficients"]) + _count(node["support_vectors"])
            return math.prod(sizes(node.x)[:-1]) * weights
        case "LinearAttention":  # Its state is written and read once for each token.
            return 2 * elements(y) * math.prod(sizes(node.outputs[-1])[-2:-1])
        case "CausalConvWithState":
            return elements(y) * math.prod(sizes(inputs[1])[1:])
        case "If":
            return max(sum(map(macs, body.graph.nodes)) for body in node.bodies)
        case "Loop" | "Scan" if node["body"].unrolled:
            return sum(map(macs, node["body"].unrolled))
        case "Loop" | "Scan":
            return sum(map(macs, node["body"].graph.nodes)) * (_passes(node) or 1)
    return 0


def is_counted(node: Node) -> bool:
    """Whether `macs` is the node's real work, and not a guess at open sizes or at a trip count."""
    if not node.bodies:
        return node.static or not macs(node)
    if not macs(node):
        return True
    if unrolled := node.bodies[0].unrolled:
        return all(map(is_counted, unrolled))
    inner = (each for body in node.bodies for each in body.graph.nodes)
    return all(map(is_counted, inner)) and (node.op == "If" or _passes(node) is not None)


def has_weights(node: Node) -> bool:
    return node.op in ("Conv", "Gemm", "MatMul") and bool(node.operands[1].constant)


def _passes(node: Node) -> int | None:
    if node.op == "Loop":
        return params.trip_count(node.inputs, node["body"])
    scanned = node.explicit_inputs[-node["num_scan_inputs"]]
    steps = scanned.dims[(node["scan_input_axes"] or (0,))[0]] if scanned and scanned.dims else None
    return steps if isinstance(steps, int) else None


def _count(numbers: object) -> int:
    return len(numbers) if isinstance(numbers, tuple) else 0


def _last(value: Value) -> int:
    return math.prod(sizes(value)[-1:])


def _einsum_macs(node: Node) -> int:
    terms = node["equation"].replace(" ", "").partition("->")[0].split(",")
    extent: dict[str | int, int] = {}
    for term, operand in zip(terms, node.inputs):
        before, _, after = term.partition("...")
        shape = sizes(operand)
        labels = [*before, *reversed(range(len(shape) - len(before) - len(after))), *after]
        for label, size in zip(labels, shape):
            extent[label] = max(extent.get(label, 1), size)
    return math.prod(extent.values())


def _attention_macs(node: Node) -> int:
    query, key = node.x, node.input(1)
    if node.op == "com.microsoft::Attention":  # Its second input is the joined projection.
        tokens = math.prod(sizes(query)[:-1])
        return tokens * elements(key) + 2 * elements(node.y) * math.prod(sizes(query)[1:2])
    present = node.outputs[1] if len(node.outputs) > 1 else key or query
    # A query may have the keys and values packed into it, so the output is the safer measure.
    return (min(elements(query), elements(node.y)) + elements(node.y)) * math.prod(
        sizes(present)[-2:-1]
    )
