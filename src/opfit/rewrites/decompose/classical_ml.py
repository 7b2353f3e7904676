"""The operators of `ai.onnx.ml` that are arithmetic, as scikit-learn's pipelines export them."""

from __future__ import annotations

import math

import numpy as np

from opfit.ir import params
from opfit.ir.graph import FLOAT32, FLOAT64, INT64, Array, Node, Value
from opfit.rewrites.base import Replacement, Rewriter, require, rewrite

_ML = "ai.onnx.ml::"
_MAX_GAIN = 16  # By how much a Scaler may amplify the rounding of its input.
_X = "x[4,3] | y = ai.onnx.ml."
_SIX = "[0.5,-1.0,2.0,0.25,1.5,-0.75]"


def _features(b: Rewriter, x: Value) -> Value:
    require(x.dtype != FLOAT64 and x.dtype.kind in "fi", "float32 may not hold the values")
    return b.cast(x, FLOAT32)


def _rows(b: Rewriter, x: Value) -> Value:
    require(x.rank in (1, 2), "it is no table of features")
    return b.reshape(_features(b, x), (-1, x.shape[-1]))


def _numbers(node: Node, name: str) -> Array:
    require(isinstance(node[name], tuple), f"it has no {name}")
    return np.array(node[name], FLOAT32)


@rewrite(
    _ML + "Scaler",
    examples=[_X + "Scaler<offset=[0.5,-1.0,0.0], scale=[2.0,0.5,3.0]>(x)"],
)
def scaler_as_affine(b: Rewriter, node: Node) -> Value:
    """A Scaler is a Sub and a Mul."""
    x, offset, scale = _features(b, node.x), _numbers(node, "offset"), _numbers(node, "scale")
    require(x.rank <= 2 or offset.size == scale.size == 1, "it is no table of features")
    with np.errstate(divide="ignore"):
        reach = np.abs(offset) + 1 / np.abs(scale)  # Of each feature, before it is scaled.
    if not b.holds_integers(2, FLOAT32):  # Integers have one range for all the features.
        reach = reach.max()
    keeps_detail = (reach * np.abs(scale)).max() <= _MAX_GAIN and reach.max() < b.largest(FLOAT32)
    require(keeps_detail or b.holds_integers(2**24, FLOAT32), "rounding would swamp a feature")
    return b.mul(b.sub(x, offset), scale)


@rewrite(
    _ML + "Normalizer",
    phase="open",
    examples=[
        *(_X + f'Normalizer<norm="{norm}">(x)' for norm in ("L1", "MAX")),
        "+" + _X + 'Normalizer<norm="L2">(x)',  # Run in place, onnxruntime's kernel drops the sign.
    ],
)
def normalizer_as_div(b: Rewriter, node: Node) -> Value:
    """A Normalizer divides each row by its norm or its maximum, unless that is zero."""
    x = _rows(b, node.x)
    if node["norm"] == "MAX":
        peak = b.op("ReduceMax", x, axes=(1,))
        y = b.div(x, b.add(peak, b.cast(b.op("Equal", peak, 0), FLOAT32)))
    else:
        y = b.op("LpNormalization", x, axis=1, p=1 if node["norm"] == "L1" else 2)
    return b.reshape(y, node.y.shape)


@rewrite(
    _ML + "Binarizer",
    phase="open",
    exactness="exact",
    examples=[_X + "Binarizer<threshold=0.5>(x)"],
)
def binarizer_as_comparison(b: Rewriter, node: Node) -> Value:
    """A Binarizer is a comparison with its threshold."""
    require(node.x.dtype == FLOAT32, "it is not on float32")
    return b.cast(b.op("Greater", node.x, node["threshold"]), FLOAT32)


@rewrite(
    _ML + "Imputer",
    phase="open",
    exactness="exact",
    examples=[
        "x[4,3] | t = Floor(x) y = ai.onnx.ml.Imputer<imputed_value_floats=[1.5,2.5,3.5]>(t)",
        _X + "Imputer<imputed_value_floats=[1.5], replaced_value_float=nan>(x)",
    ],
)
def imputer_as_where(b: Rewriter, node: Node) -> Value:
    """An Imputer is a Where."""
    x, fill, missing = node.x, _numbers(node, "imputed_value_floats"), node["replaced_value_float"]
    require(x.dtype == FLOAT32 and x.rank in (1, 2), "it is no table of floats")
    require(fill.size in (1, x.shape[-1]), "it has no fill for each feature")
    return b.op(
        "Where", b.op("IsNaN", x) if math.isnan(missing) else b.op("Equal", x, missing), fill, x
    )


@rewrite(
    _ML + "ArrayFeatureExtractor",
    phase="open",
    exactness="exact",
    examples=["x[4,3] #i=[2,0] | y = ai.onnx.ml.ArrayFeatureExtractor(x, i)"],
)
def features_as_gather(b: Rewriter, node: Node) -> Value:
    """An ArrayFeatureExtractor is a Gather along the last axis."""
    x, indices = node.operands
    return b.reshape(b.op("Gather", x, b.reshape(indices, (-1,)), axis=x.rank - 1), node.y.shape)


@rewrite(
    _ML + "FeatureVectorizer",
    phase="open",
    exactness="exact",
    examples=["x[4,3] z[4,2] | y = ai.onnx.ml.FeatureVectorizer<inputdimensions=[2,3]>(x, z)"],
)
def features_as_concat(b: Rewriter, node: Node) -> Value:
    """A FeatureVectorizer is a Concat of its inputs, each cut or padded to its width."""
    tables = [_rows(b, x) for x in node.operands]
    widths = zip(tables, node["inputdimensions"], strict=True)
    pads = ((x, params.axis_pads(2, 1, 0, width - x.shape[1])) for x, width in widths)
    return b.concat([b.op("Pad", x, pads=each) for x, each in pads], 1)


@rewrite(
    _ML + "OneHotEncoder",
    phase="open",
    exactness="exact",
    examples=["x[4,3] | i = ArgMax<axis=1>(x) y = ai.onnx.ml.OneHotEncoder<cats_int64s=[2,0]>(i)"],
)
def categories_as_comparison(b: Rewriter, node: Node) -> Value:
    """A OneHotEncoder of numbers compares each with every category."""
    require(node["cats_int64s"] and node["zeros"], "it is on text, or fails on a new category")
    x = b.reshape(b.cast(node.x, INT64), (*node.x.shape, 1))
    return b.cast(b.op("Equal", x, np.array(node["cats_int64s"], INT64)), FLOAT32)


@rewrite(
    _ML + "LinearClassifier",
    _ML + "LinearRegressor",
    phase="open",
    examples=[
        _X + f"LinearRegressor<targets=2, coefficients={_SIX}, intercepts=[1.0,2.0]>(x)",
        *(
            f"x[4,2] | label, y = ai.onnx.ml.LinearClassifier<coefficients={_SIX}, "
            f'intercepts=[0.0,0.1,0.2], classlabels_ints=[7,3,5], post_transform="{name}">(x)'
            for name in ("LOGISTIC", "SOFTMAX")
        ),
    ],
)
def linear_model_as_gemm(b: Rewriter, node: Node) -> Replacement:
    """A linear regressor or classifier is a Gemm, and the label that of the best score."""
    x = _rows(b, node.x)
    weights = _numbers(node, "coefficients").reshape(-1, x.shape[1])
    bias = _numbers(node, "intercepts") if node["intercepts"] else None
    raw = b.op("Gemm", x, weights, bias, transB=1)
    transform, is_single = node["post_transform"], len(weights) == 1
    require(transform in ("NONE", "LOGISTIC", "SOFTMAX"), f"its scores go through {transform}")
    require(transform == "NONE" or not is_single, "it transforms a single score")
    scores = (
        raw
        if transform == "NONE"
        else b.op("Sigmoid" if transform == "LOGISTIC" else "Softmax", raw)
    )
    if node.op == _ML + "LinearRegressor":
        return scores
    require(not is_single, "it has one score for two classes")
    return [_label(b, node, raw), scores]


def _label(b: Rewriter, node: Node, scores: Value) -> Value:
    labels = node["classlabels_ints"] or node["classlabels_strings"]
    require(isinstance(labels, tuple), "its labels are not plain text")
    best = b.op("ArgMax", scores, axis=1, keepdims=0)
    is_index = labels == tuple(range(scores.shape[1]))
    return best if is_index else b.op("Gather", np.array(labels, node.y.dtype), best)


@rewrite(
    _ML + "SVMRegressor",
    phase="open",
    examples=[
        _X
        + "SVMRegressor<coefficients=[1.0,-2.0,0.5], rho=[0.25], kernel_params=[0.0,0.0,0.0]>(x)",
        *(
            _X + f"SVMRegressor<n_supports=2, support_vectors={_SIX}, coefficients=[1.0,-2.0], "
            f'rho=[0.25], kernel_type="{kernel}", kernel_params=[0.25,0.5,2.0]>(x)'
            for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
        ),
    ],
)
def support_vectors_as_layers(b: Rewriter, node: Node) -> Value:
    """A support vector regressor is its kernel on each vector, and a Gemm."""
    require(not node["one_class"] and node["post_transform"] == "NONE", "it transforms its score")
    x = _rows(b, node.x)
    if node["n_supports"]:
        x = _kernel(b, node, x, _numbers(node, "support_vectors").reshape(-1, x.shape[1]))
    weights = _numbers(node, "coefficients").reshape(1, -1)
    return b.op("Gemm", x, weights, _numbers(node, "rho")[:1], transB=1)


@rewrite(
    _ML + "SVMClassifier",
    phase="open",
    examples=[
        f"x[9,2] | label, y = ai.onnx.ml.SVMClassifier<support_vectors={_SIX}, {classes}, "
        'kernel_type="RBF", kernel_params=[0.25,0.0,3.0]>(x)'
        for classes in (
            "vectors_per_class=[2,1], classlabels_ints=[0,1], coefficients=[1.0,0.5,-1.5], "
            "rho=[0.1]",
            f"vectors_per_class=[1,1,1], classlabels_ints=[4,2,9], coefficients={_SIX}, "
            "rho=[0.1,-0.3,0.2]",
        )
    ],
)
def class_pairs_as_layers(b: Rewriter, node: Node) -> Replacement:
    """A support vector classifier is its kernel, a Gemm for all pairs of classes, and a vote."""
    require(not node["prob_a"], "its probabilities are found by iteration")
    require(node["post_transform"] == "NONE", "it transforms its scores")
    x, counts = _rows(b, node.x), _numbers(node, "vectors_per_class").astype(int)
    x = _kernel(b, node, x, _numbers(node, "support_vectors").reshape(-1, x.shape[1]))
    owners, classes = np.repeat(np.arange(counts.size), counts), np.eye(counts.size, dtype=FLOAT32)
    duals = _numbers(node, "coefficients").reshape(-1, owners.size)
    first, second = np.triu_indices(counts.size, 1)
    weights = duals[second - 1] * (owners == first[:, None]) + duals[first] * (
        owners == second[:, None]
    )
    scores = b.op("Gemm", x, weights, _numbers(node, "rho"), transB=1)
    wins = b.cast(b.op("Greater", scores, 0), FLOAT32)
    votes = b.op("Gemm", wins, classes[first] - classes[second], classes[second].sum(axis=0))
    both = b.concat([b.op("Neg", scores), scores], 1) if counts.size == 2 else scores
    return [_label(b, node, votes), both]


def _kernel(b: Rewriter, node: Node, x: Value, vectors: Array) -> Value:
    kind, (gamma, shift, degree) = node["kernel_type"], node["kernel_params"] or (0, 0, 0)
    if kind == "RBF":  # Expanding the square would cancel far from the origin.
        apart = b.mul(b.sub(b.reshape(x, (x.shape[0], 1, -1)), vectors), math.sqrt(abs(gamma)))
        squares = b.op("ReduceSumSquare", apart, axes=(2,), keepdims=0)
        return b.op("Exp", b.mul(squares, -math.copysign(1, gamma)))
    if kind == "LINEAR":
        return b.op("Gemm", x, vectors, transB=1)
    y = b.op(
        "Gemm", x, vectors * np.float32(gamma), np.full(len(vectors), shift, FLOAT32), transB=1
    )
    return b.op("Tanh", y) if kind == "SIGMOID" else b.op("Pow", y, degree)
