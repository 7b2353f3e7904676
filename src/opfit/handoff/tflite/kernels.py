"""Where an operator can compute on codes. Elsewhere it reads floats, which the NPU runs in fp16.

A type is listed if LiteRT 2.5 has the kernel and the driver of Acuity 6.54 takes it. DIV is not:
LiteRT's kernel stops with an error at a divisor that rounds to zero.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opfit.quantize.qdq.encoding import Encoding

_SIGNED, _BYTES, _ALL = {"int8"}, {"uint8", "int8"}, {"uint8", "int8", "int16"}
_TYPES = {
    op: types
    for types, names in (
        (_SIGNED, "ABS BATCH_MATMUL ELU EXP LOG RSQRT SQRT"),
        (_BYTES, "GELU HARD_SWISH LEAKY_RELU LOGISTIC MEAN PRELU RELU6 SOFTMAX SUM TANH"),
        (_BYTES, "DEPTH_TO_SPACE REDUCE_MAX REDUCE_MIN RESIZE_NEAREST_NEIGHBOR SPACE_TO_DEPTH"),
        (_BYTES, "CONV_2D DEPTHWISE_CONV_2D MAXIMUM MINIMUM MIRROR_PAD TRANSPOSE_CONV"),
        (_ALL, "ADD FULLY_CONNECTED MUL RELU SUB"),
        (_ALL, "CONCATENATION GATHER GATHER_ND MAX_POOL_2D PAD PADV2 SLICE STRIDED_SLICE TILE"),
    )
    for op in names.split()
}
_WIDE_ON_THE_NPU = ("CONV_2D", "DEPTHWISE_CONV_2D")
"""The NPU runs 16-bit activations only with 16-bit weights, and LiteRT only with 8-bit ones."""
_FIXED_OUTPUTS = {("LOGISTIC", "uint8"), ("LOGISTIC", "int8"), ("SOFTMAX", "int8")}


def probabilities(like: Encoding) -> Encoding:
    """The one encoding in which LiteRT's 8-bit kernels give a Sigmoid."""
    return Encoding(like.dtype, np.array(1 / 256, np.float32), np.array(np.iinfo(like.dtype).min))


def integer_forms(
    op: str, encodings: Sequence[Encoding | None], npu_only: bool
) -> list[Encoding] | None:
    """The same numbers in a type that the operator has a kernel for. The last is the output's."""
    found = [each for each in encodings if each]
    kinds, types = {each.dtype.name for each in found}, _TYPES.get(op, set())
    types = _ALL if npu_only and op in _WIDE_ON_THE_NPU else types
    if len(found) < len(encodings) or len(kinds) != 1:
        return None
    if kinds == {"uint8"} and types == _SIGNED:
        return [each.shifted_to(np.dtype("int8")) for each in found]
    output = found[-1]
    if (op, output.dtype.name) in _FIXED_OUTPUTS and not output.equals(probabilities(output)):
        return None
    return found if kinds <= types else None
