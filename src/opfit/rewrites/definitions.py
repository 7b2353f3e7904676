"""ONNX's own definitions of its composite operators."""

from __future__ import annotations

import onnx

from opfit.graph.encode import single_node_model
from opfit.graph.ir import Node
from opfit.graph.reader import Reader, Scope
from opfit.graph.schemas import OPSET, RANDOM, schema
from opfit.graph.tensors import TensorReader
from opfit.rewrites.base import Declined, Replacement, Rewriter, require, rewrite


@rewrite(
    "*",
    examples=[
        "q[1,2,3,4] k[1,2,5,4] v[1,2,5,4] | y = Attention(q, k, v)",
        "x[2,3,4,5] | y = MeanVarianceNormalization(x)",
    ],
)
def onnx_definition(b: Rewriter, node: Node) -> Replacement:
    """A composite operator is the function body that ONNX defines it by."""
    defined = schema(node.op)
    if defined is None or not (defined.has_function or defined.has_context_dependent_function):
        raise Declined("ONNX gives it no body")
    require(node.op not in RANDOM and not node.bodies, "it is random, or has subgraphs")
    model = single_node_model(node.op, node.inputs, node.attrs, len(node.outputs), lambda _: False)
    call = model.graph.node[0]
    inputs = dict(zip((name for name in call.input), node.inputs))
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
    except (IndexError, KeyError, TypeError, AssertionError):
        raise Declined("its body cannot be read for these inputs") from None
