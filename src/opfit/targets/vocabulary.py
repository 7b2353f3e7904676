"""The properties that a rule may name: how each reads in a sentence, and what values it has.

The functions are in `properties/`. This table stands apart so that listing a target needs no numpy.
"""

from __future__ import annotations

from typing import NamedTuple


class Term(NamedTuple):
    """A property. A yes-or-no one reads "SUBJECT must VERB ...", in the singular."""

    phrase: str
    kind: type | tuple[str, ...]
    """The type of its values, or the words that it chooses from."""


def _words(words: str) -> tuple[str, ...]:
    return tuple(words.split())


ELEMENT_TYPES = _words(
    "float float16 bfloat16 double bool string int2 int4 int8 int16 int32 int64 uint2 uint4 uint8 "
    "uint16 uint32 uint64 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz float4e2m1"
)
IDIOMS = _words(
    "Gelu GeluTanh HardSwish Swish QuickGelu Rsqrt Log2 Log10 LayerNorm RMSNorm L2Norm Variance "
    "Stack"
)
_GRANULARITIES = ("per tensor", "per channel", "per input channel", "per block")

ATTRIBUTES: dict[str, type] = {
    **dict.fromkeys(
        _words(
            "allowzero antialias batch_dims blocksize ceil_mode count_include_pad exclusive fmod "
            "group input_forget k keepdims largest layout linear_before_reset p reverse "
            "select_last_index sorted stash_type training_mode transA transB align_corners "
            "axis axis_w"
        ),
        int,
    ),
    **dict.fromkeys(_words("alpha beta constant_value max min"), float),
    **dict.fromkeys(
        _words(
            "approximate coordinate_transformation_mode direction equation mode nearest_mode "
            "padding_mode reduction"
        ),
        str,
    ),
}
"""ONNX's own attributes and constant parameters, as given or else by default."""

PRECISION = "precision"
TERMS: dict[str, Term] = {
    **{name: Term(name, kind) for name, kind in ATTRIBUTES.items()},
    PRECISION: Term("the precision", str),
    # Any node.
    "operator": Term("the ONNX operator", str),
    "version": Term("the operator version", int),
    "idiom": Term("the idiom that it is part of", (*IDIOMS, "none")),
    "follows_idiom": Term("the idiom that its last input comes from", (*IDIOMS, "none")),
    "inputs": Term("the number of inputs", int),
    "live_inputs": Term("each input must be computed at run time", bool),
    "outputs": Term("the number of outputs", int),
    "types": Term("each data type", ELEMENT_TYPES),
    "ranks": Term("the rank of each activation", int),
    "input_rank": Term("the first input's rank", int),
    "output_rank": Term("the output's rank", int),
    "operand_ranks": Term("the rank of each of the first two inputs", int),
    "batch": Term("axis 0 of each activation", int),
    "sizes": Term("each size of each activation", int),
    "channels": Term("the number of the output's channels", int),
    "height": Term("the input's height", int),
    "keeps_rank": Term("the output must keep the input's rank", bool),
    "empty": Term("a tensor must be empty", bool),
    "equal_types": Term("each input must be of the same type", bool),
    "equal_ranks": Term("each input must be of the same rank", bool),
    "equal_shapes": Term("each input must be of the same shape", bool),
    "constant_parameters": Term(
        "each shape, axis, bound or other parameter must be constant", bool
    ),
    "constant_first": Term("the first input must be constant", bool),
    "constant_weights": Term("the second input must be constant", bool),
    "constant_others": Term("every input after the first must be constant", bool),
    "constant_result": Term("the result must be known before the model runs", bool),
    "weight_rank": Term("the second input's rank", int),
    "weight_axes": Term("the number of axes that the second input varies along", int),
    "negative_input": Term("the first input must be able to go below zero", bool),
    "wide_integers": Term("an int64 result must be able to exceed 32 bits", bool),
    # Convolutions and pools.
    "spatial_rank": Term("the number of spatial axes", int),
    "kernel": Term("each kernel size", int),
    "dilated_kernel": Term("each kernel size after dilation", int),
    "strides": Term("each stride", int),
    "dilations": Term("each dilation", int),
    "dilated": Term("the kernel must be dilated", bool),
    "padded": Term("the input must be padded", bool),
    "centred_padding": Term(
        "the padding must be even on both sides and under half the window", bool
    ),
    "overhangs": Term("ceil_mode must add a window", bool),
    "global_window": Term("the window must cover the whole input", bool),
    "grouping": Term("the grouping", ("dense", "depthwise", "grouped")),
    "kernel_shape_given": Term("kernel_shape must be written out", bool),
    "kernel_shape_agrees": Term("kernel_shape must agree with the weights", bool),
    # Axes and reductions.
    "axes": Term("the axis", int),
    "axis_size": Term("the length of the axis that it works along", int),
    "axis_is_minus_rank": Term("the axis must be written as minus the rank", bool),
    "long_axes": Term("the number of axes longer than 1 that it works along", int),
    "reduces": Term("what it reduces", ("batch", "channel", "space", "several")),
    "spatial_coverage": Term("the spatial axes reduced", ("all", "all long ones", "not all")),
    "reduced_spatial_sizes": Term("each reduced spatial size", int),
    "spatial_sizes": Term("each spatial size", int),
    "takes_whole_axis": Term("k must be the whole length of the axis", bool),
    # Data movement.
    "perm": Term("each entry of the permutation", int),
    "moves_batch": Term("the permutation must move axis 0", bool),
    "steps": Term("each step", int),
    "pads": Term("each padding width", int),
    "padded_axes": Term("the number of padded axes", int),
    "scales": Term("each scale factor", float),
    "scaling": Term("the scaling", ("by powers of two", "by one even integer", "by other factors")),
    "whole_scales": Term("each scale factor must be a whole number", bool),
    "exact_scales": Term("each size times its scale factor must be a whole number", bool),
    "scales_space_only": Term("it must leave batch and channel alone", bool),
    # Arithmetic.
    "exponent": Term("the exponent", float),
    "squares": Term("it must square its input", bool),
    "follows_layer": Term("an input must come straight from a layer with weights", bool),
    "heads": Term("the number of heads", int),
    "stacks_single_rows": Term("the first input must be a stack of matrices of one row", bool),
    "lone_indices": Term("the number of indices that appear in one term only", int),
    "repeated_indices": Term("the number of indices that repeat within a term", int),
    "matrix_product": Term("the equation must be a plain matrix product", bool),
    "default_activations": Term("each gate must use its default activation", bool),
    "names_activations": Term("its activations must be listed", bool),
    "training": Term("it must be in training mode", bool),
    "clips_gates": Term("clip must be set", bool),
    "matching_branches": Term("each output must keep one shape and type in both branches", bool),
    # Models that are already quantized.
    "quantized": Term("it must be quantized already", bool),
    "quantized_type": Term("the input's quantized type", ELEMENT_TYPES),
    "mixed_quantized_types": Term("it must read activations of different quantized types", bool),
    "input_granularity": Term("the first input's quantization", _GRANULARITIES),
    "weight_granularity": Term("the second input's quantization", _GRANULARITIES),
    "weight_type": Term("the second input's quantized type", ELEMENT_TYPES),
    "symmetric_weights": Term("the second input must be quantized symmetrically", bool),
}

EVIDENCE = {
    **dict.fromkeys(("lone_indices", "matrix_product", "repeated_indices"), "equation"),
    **dict.fromkeys(("exact_scales", "scales_space_only", "scaling", "whole_scales"), "scales"),
    **dict.fromkeys(("long_axes", "reduces", "spatial_coverage"), "axes"),
    **dict.fromkeys(("centred_padding", "padded_axes"), "pads"),
    "axis_is_minus_rank": "axis",
    "kernel_shape_agrees": "kernel",
    "moves_batch": "perm",
    "takes_whole_axis": "k",
}
"""For a property whose own value says little, the one that a violation shows beside it."""
