"""Rounding weights so that the layer's output changes least, rather than each weight."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opfit.ir.graph import FLOAT32, Array
from opfit.quantize.calibrate.observers import Hessian
from opfit.quantize.heuristics import HEURISTICS
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.weights.linear import Linear

_CHUNK = 32


def gptq(
    layer: Linear, weights: Array, encoding: Encoding, hessian: Hessian, centred: bool
) -> Array:
    """Round column after column, and move each error onto the columns that correlate with it.

    This is GPTQ, in the form that needs a Cholesky factor and no inverse. With `centred` the mean
    of the error is left to the bias.
    """
    scale = encoding.spread(encoding.scale, weights.ndim)
    steps = layer.matrix(weights / scale)
    groups, outputs = steps.shape[:2]
    blocks = hessian.blocked(steps.reshape(groups, outputs, -1))
    covariance = _covariance(hessian, centred)
    # The columns with the most signal are rounded first, which here means last in order.
    order = np.einsum("gii->gi", covariance).argsort()
    group = np.arange(len(order))[:, None]
    factor = np.linalg.cholesky(covariance[group[..., None], order[..., None], order[:, None]])
    feedback = (factor / np.einsum("gii->gi", factor)[:, None]).swapaxes(1, 2)
    columns = blocks.swapaxes(1, 2)[group, order]
    rounded = np.empty_like(columns)
    to_grid = encoding.rounded if encoding.is_float else _whole_numbers_within(steps)
    rounded[group, order] = _sweep(columns, np.ascontiguousarray(feedback, FLOAT32), to_grid)
    matrix = hessian.unblocked(rounded.swapaxes(1, 2), steps[0, 0].size).reshape(steps.shape)
    return encoding.rounded(layer.from_matrix(matrix) * scale)


def mean_shift(layer: Linear, weight_error: Array, hessian: Hessian) -> Array:
    """What an error in the weights adds to each output channel, on average."""
    matrix = layer.matrix(weight_error)
    flat = matrix.reshape(*matrix.shape[:2], -1)
    mean = hessian.unblocked(hessian.mean[:, None], flat.shape[2])
    shift: Array = (flat * mean).sum(axis=2).ravel()
    return shift


def _covariance(hessian: Hessian, centred: bool) -> Array:
    """Pulled towards independent columns of one size, the more so the fewer rows were seen.

    Otherwise a column that the samples never woke would be left with the errors of all the others.
    """
    covariance, mean = hessian.second, hessian.mean
    squares = np.einsum("gii->gi", covariance).copy()
    if centred:
        covariance -= mean[:, :, None] * mean[:, None]
    diagonal = np.einsum("gii->gi", covariance)
    shrinkage = 0.01 + HEURISTICS.shrinkage * mean.shape[1] / hessian.rows
    diagonal += shrinkage * (np.abs(diagonal) + np.abs(diagonal).mean(axis=1, keepdims=True))
    diagonal += 1e-3 * squares + 1e-30  # More than the products lost in float32.
    return covariance


def _whole_numbers_within(steps: Array) -> Callable[[Array], Array]:
    low, high = np.rint(steps.min()), np.rint(steps.max())
    return lambda x: np.rint(x).clip(low, high)


def _sweep(columns: Array, feedback: Array, to_grid: Callable[[Array], Array]) -> Array:
    rounded, errors = np.empty_like(columns), np.zeros_like(columns)
    for end in range(columns.shape[1], 0, -_CHUNK):
        start = max(end - _CHUNK, 0)
        wanted = columns[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for k in reversed(range(start, end)):
            nudge = feedback[:, k : k + 1, k + 1 : end] @ errors[:, k + 1 : end]
            rounded[:, k] = to_grid(wanted[:, k - start] + nudge[:, 0])
            errors[:, k] = columns[:, k] - rounded[:, k]
    return rounded


def with_shift(layer: Linear, weights: Array, shift: Array, hessian: Hessian) -> Array:
    """Weights that add about this much to each output channel, where the inputs' mean allows."""
    matrix = layer.matrix(weights)
    mean = hessian.mean[..., None]
    direction = np.linalg.solve(_covariance(hessian, centred=False), mean).swapaxes(1, 2)
    ones = hessian.unblocked(direction, matrix[0, 0].size) * (len(matrix) / len(mean))
    return layer.from_matrix(
        matrix + (shift.reshape(len(matrix), -1, 1) * ones).reshape(matrix.shape)
    )
