"""Another basis for a tensor between two products, where scaling its channels is not enough.

If the second product takes small differences of channels that rise and fall together, it amplifies
the rounding of each. With nothing nonlinear in between, any invertible matrix can go into the first
and its inverse into the second. The best one balances signal against amplification in every
direction, and a rotation then spreads both evenly over the channels. That also keeps any one of
them from lying between two codes for most of an image, where its error would not average out.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opfit.ir import params
from opfit.ir.graph import Array, Graph, Node, Value
from opfit.quantize.calibrate.observers import Hessian
from opfit.quantize.equalize.constants import with_constants
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.weights.linear import Linear

_MAX_CHANNELS = 256
_RIDGE = 1e-3


@dataclass(frozen=True, eq=False)
class Bottleneck:
    source: Linear
    sink: Linear


def find_bottlenecks(graph: Graph, layers: Sequence[Layer]) -> list[Bottleneck]:
    """Dense convolutions that a pointwise one alone reads. No two share a node."""
    dense = {
        form.node: form
        for layer in layers
        if (form := layer.linear) and form.node.op == "Conv" and form.groups == 1 and form.bias
    }
    found, taken = [], set()
    for node, source in dense.items():
        reader = graph.sole_consumer(node.y)
        if reader in dense and node not in taken and 1 < node.y.shape[1] <= _MAX_CHANNELS:
            window = params.window(reader)
            if max(window.kernel) == 1 and not any(window.pads):
                found.append(Bottleneck(source, dense[reader]))
                taken.add(reader)
    return found


def mix_channels(graph: Graph, observed: Mapping[Bottleneck, Hessian]) -> Graph:
    """The graph with the same outputs. `observed` has the moments of each sink's input."""
    constants: dict[Node, dict[Value, Array]] = {}
    for bottleneck, hessian in observed.items():
        source, sink = bottleneck.source, bottleneck.sink
        assert source.bias and sink.bias
        if not hessian.finish():
            continue
        mean, reading = hessian.mean[0], sink.matrix(sink.weight.data)[0, :, :, 0]
        basis = _best_basis(hessian.second[0] - np.outer(mean, mean), reading.astype(np.float64))
        if basis is not None:
            constants[source.node] = {
                source.weight: np.tensordot(basis, source.weight.data, 1),
                source.bias: basis @ (source.bias.data - mean),
            }
            constants[sink.node] = {
                sink.weight: reading @ np.linalg.inv(basis),
                sink.bias: sink.bias.data + reading @ mean,
            }
    return with_constants(graph, constants)


def _best_basis(covariance: Array, reading: Array) -> Array | None:
    """None if the sink reads nothing that varies."""
    # Beside a large mean, float32 can lose the variation, and leave variances below zero.
    size, covariance = len(covariance), _power(covariance, 1)
    energies = np.einsum("oi,ij,oj->o", reading, covariance, reading)
    if not energies.mean() > 0:
        return None
    relative = reading / np.sqrt(energies + _RIDGE * energies.mean())[:, None]
    signal, amplification = (
        matrix + np.eye(size) * _RIDGE * matrix.diagonal().mean()
        for matrix in (covariance, relative.T @ relative)
    )
    root = _power(amplification, 0.5)
    balanced = root @ signal @ root
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0]
    basis: Array = rotation @ _power(balanced, -0.25) @ root
    return basis * math.sqrt(np.trace(signal) / np.trace(basis @ signal @ basis.T))


def _power(symmetric: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(symmetric)
    result: Array = (vectors * values.clip(min=0) ** exponent) @ vectors.T
    return result
