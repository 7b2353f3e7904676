"""What ONNX defines about each operator, and the families that opfit treats alike."""

from __future__ import annotations

from functools import cache
from typing import Any

import onnx

OPSET = 28
"""The opset whose meaning nodes have in memory: the newest that onnxruntime runs."""
OLDEST_OPSET = 7


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


REDUCTIONS = _family(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)
UNARY = _family(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp "
    "Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu "
    "Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
COMPARISONS = _family("Equal Greater GreaterOrEqual Less LessOrEqual")
BROADCASTING = COMPARISONS | _family(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub "
    "Sum Where Xor"
)
ELEMENTWISE = UNARY | BROADCASTING
RESHAPES = _family("Flatten Identity Reshape Squeeze Unsqueeze")
MOVERS = RESHAPES | _family("Concat Expand Slice Split Tile Transpose")
"""Operators that only copy their inputs' elements, whatever those are."""
POOLS = _family("AveragePool LpPool MaxPool")
GLOBAL_POOLS = _family("GlobalAveragePool GlobalLpPool GlobalMaxPool")
RANDOM = _family(
    "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)

PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(REDUCTIONS | {"Squeeze", "Unsqueeze"}, ("axes",)),
    "Clip": ("min", "max"),
    "CumSum": ("axis",),
    "Expand": ("shape",),
    "Pad": ("pads", "constant_value", "axes"),
    "Reshape": ("shape",),
    "Resize": ("roi", "scales", "sizes"),
    "Slice": ("starts", "ends", "axes", "steps"),
    "Split": ("split",),
    "Tile": ("repeats",),
    "TopK": ("k",),
    "Trilu": ("k",),
}
"""The inputs, from the second on, that are attributes in memory whenever they are constant."""
SCALAR_PARAMETERS = _family("min max axis constant_value k")


def split_op(op: str) -> tuple[str, str]:
    """The domain and the name of an operator."""
    domain, _, name = op.rpartition("::")
    return domain, name


@cache
def schema(op: str, opset: int = OPSET) -> onnx.defs.OpSchema | None:
    """The definition in force at an opset, if ONNX has one."""
    domain, name = split_op(op)
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


@cache
def attribute_types(op: str, opset: int = OPSET) -> dict[str, int]:
    """The `AttributeProto` type of each attribute."""
    found = schema(op, opset)
    attributes: dict[str, Any] = found.attributes if found else {}
    return {name: int(a.type) for name, a in attributes.items()}


@cache
def attribute_defaults(op: str) -> dict[str, Any] | None:
    """Every attribute and parameter, with its default or None. None for a custom operator."""
    if (found := schema(op)) is None:
        return None
    defaults = {name: attribute.default_value for name, attribute in found.attributes.items()}
    return dict.fromkeys(PARAMETERS.get(op, ())) | {
        name: plain_attribute(given) if given.type else None for name, given in defaults.items()
    }


def plain_attribute(attribute: onnx.AttributeProto) -> Any:
    """A number, a string or a tuple of them; any other attribute stays as it is."""
    kinds = onnx.AttributeProto
    match attribute.type:
        case kinds.INT:
            return attribute.i
        case kinds.INTS:
            return tuple(attribute.ints)
        case kinds.FLOAT:
            return attribute.f
        case kinds.FLOATS if attribute.floats:
            return tuple(attribute.floats)
        case kinds.STRING if attribute.s.isascii():
            return attribute.s.decode()
        case kinds.STRINGS if attribute.strings and all(s.isascii() for s in attribute.strings):
            return tuple(text.decode() for text in attribute.strings)
    return attribute
