"""ONNX's own definitions of its composite operators."""

from __future__ import annotations

from typing import Any

import onnx

from opfit.formats.onnx.reader import Reader, Scope
from opfit.formats.onnx.tensors import TensorReader
from opfit.ir.graph import Node
from opfit.ir.schemas import OPSET, RANDOM, schema
from opfit.ir.serialize import single_node_model
from opfit.ir.shape_inference import ShapeError
from opfit.rewrites.base import Declined, Replacement, Rewriter, require, rewrite

_UNSTABLE = (
    *("GroupNormalization", "LayerNormalization", "MeanVarianceNormalization", "RMSNormalization"),
    *("Mish", "ReduceL2", "ReduceLogSumExp", "Softplus"),
)


@rewrite(
    "Attention",
    "LinearAttention",
    "RotaryEmbedding",
    phase="open",
    examples=["q[1,2,3,4] k[1,2,5,4] v[1,2,5,4] | y = Attention(q, k, v)"],
)
def open_attention(b: Rewriter, node: Node) -> Replacement:
    """Attention operators and RotaryEmbedding are opened early, and treated like any export."""
    return onnx_definition.build(b, node)


@rewrite("*", phase="fallback", examples=["x[2,9] | y = Softsign(x)"])
def onnx_definition(b: Rewriter, node: Node) -> Replacement:
    """A composite operator is the function body that ONNX defines it by."""
    defined: Any = schema(node.op)  # Its type stub lacks the function bodies.
    if defined is None or not (defined.has_function or defined.has_context_dependent_function):
        raise Declined("ONNX gives it no body")
    require(node.op not in _UNSTABLE, "its body cancels or overflows where the operator does not")
    require(node.op not in RANDOM and not node.bodies, "it is random, or has subgraphs")
    model = single_node_model(node.op, node.inputs, node.attrs, len(node.outputs), lambda _: False)
    call = model.graph.node[0]
    inputs = dict(zip(call.input, node.inputs))
    reader = Reader(b, TensorReader(None), origin=b.origin)
    parameters = {t.name: TensorReader(None).value(t, "") for t in model.graph.initializer}
    if defined.has_function:
        body = defined.function_body
    else:
        types = {entry.name: entry.type for entry in model.graph.input}
        serialized = [types.get(name, onnx.TypeProto()).SerializeToString() for name in call.input]
        context = defined.get_context_dependent_function(call.SerializeToString(), serialized)
        body = onnx.FunctionProto.FromString(context)
    require(body.node, "ONNX gives it no body in this form")
    defaults = [a.default_value for a in defined.attributes.values() if a.default_value.type]
    arguments = [inputs.get(name) or parameters.get(name) for name in call.input]
    del body.output[len(node.outputs) :]
    try:
        return reader.call(body, arguments, [*defaults, *call.attribute], Scope({}, OPSET))
    except (IndexError, KeyError, TypeError, AssertionError, ShapeError):
        raise Declined("its body cannot be read for these inputs") from None
