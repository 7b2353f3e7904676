"""What the reader needs of TFLite's published schema. A test holds it against the schema itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opfit.ir.graph import OPAQUE, DType

INT4 = np.dtype(ml_dtypes.int4)
TYPES: tuple[DType, ...] = (
    *map(np.dtype, ("f4", "f2", "i4", "u1", "i8", "O", "?", "i2", "c8", "i1", "f8", "c16", "u8")),
    OPAQUE,  # RESOURCE
    OPAQUE,  # VARIANT
    *map(np.dtype, ("u4", "u2", INT4, ml_dtypes.bfloat16)),
)
"""By `TensorType`."""

_OPERATORS = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6
RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM
EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND
TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN
EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX
MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV
SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT
REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU
REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE
READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM
MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX
UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT
STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM
STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM
STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS
STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM
STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT
STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER
STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE
STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
OPERATORS = _OPERATORS.split()
"""By `BuiltinOperator`."""


class Field(NamedTuple):
    name: str
    kind: str
    """A letter of `struct`, "s" for a string, or "v" for a vector of int32."""
    default: Any


def _fields(listed: str) -> tuple[Field, ...]:
    parts = (field.replace("=", ":").split(":") for field in listed.split())
    return tuple(Field(name, kind, int(*default)) for name, kind, *default in parts)


_ACTIVATION = "fused_activation_function:b"
_STRIDES = "padding:b stride_w:i stride_h:i"
_DILATIONS = "dilation_w_factor:i=1 dilation_h_factor:i=1"
_CLIPS = f"{_ACTIVATION} cell_clip:f proj_clip:f"
_MASKS = "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i"
_OPTIONS = {
    1: f"{_STRIDES} {_ACTIVATION} {_DILATIONS}",
    2: f"{_STRIDES} depth_multiplier:i {_ACTIVATION} {_DILATIONS}",
    5: f"{_STRIDES} filter_width:i filter_height:i {_ACTIVATION}",
    6: f"rank:i {_ACTIVATION}",
    8: f"{_ACTIVATION} weights_format:b keep_num_dims:?",
    9: "beta:f",
    10: f"axis:i {_ACTIVATION}",
    13: "radius:i bias:f alpha:f beta:f",
    14: f"{_CLIPS} kernel_type:b",
    15: "new_height:i new_width:i align_corners:? half_pixel_centers:?",
    17: "new_shape:v",
    23: "axis:i batch_dims:i",
    27: "keep_dims:?",
    30: "squeeze_dims:v",
    31: f"time_major:? {_ACTIVATION}",
    32: f"{_MASKS} offset:?",
    49: f"{_STRIDES} {_ACTIVATION}",
    58: "min:f max:f num_bits:i narrow_range:?",
    59: "values_count:i axis:i",
    61: "axis:i",
    64: "num:i axis:i",
    69: f"{_CLIPS} merge_outputs:? time_major:?=1",
    71: f"{_CLIPS} time_major:? asymmetric_quantize_inputs:? diagonal_recurrent_tensors:?",
    74: "align_corners:? half_pixel_centers:?",
    75: "alpha:f",
    77: "mode:b",
    92: "then_subgraph_index:i else_subgraph_index:i",
    93: "cond_subgraph_index:i body_subgraph_index:i",
    101: "adj_x:? adj_y:?",
    102: "exclusive:? reverse:?",
    103: "init_subgraph_index:i",
    106: f"padding:b stride_d:i stride_w:i stride_h:i {_ACTIVATION} dilation_d_factor:i=1 "
    + _DILATIONS,
    111: "container:s shared_name:s",
    116: "approximate:?",
    **dict.fromkeys((7, 11, 12, 21, 28, 29), _ACTIVATION),
    **dict.fromkeys((19, 94), "block_size:i"),
}
OPTIONS = {code: _fields(listed) for code, listed in _OPTIONS.items()}
"""By `BuiltinOptions`: each table's fields, as far as the last one that is read."""
OPTIONS_2 = {21: _fields("name:s decomposition_subgraph_index:i")}
"""The same by `BuiltinOptions2`."""
