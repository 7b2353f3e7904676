"""Fourier transforms of fixed length, as products with their basis."""

from __future__ import annotations

import numpy as np

from opfit.ir.graph import Array, Node, Value
from opfit.rewrites.base import Rewriter, known, require, require_table, rewrite


def _basis(cells: int, parts: int, length: int, inverse: bool, onesided: bool) -> Array:
    """What each real and imaginary input adds to each output: [cells, parts, bins, parts]."""
    units = np.eye(cells)[:, None] * np.array([1, 1j])[:parts, None]
    if inverse and onesided:
        return np.fft.irfft(units, length)[..., None]
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(units, length)
    spectrum = spectrum[..., : length // 2 + 1 if onesided else length]
    return np.stack([spectrum.real, spectrum.imag], -1)


@rewrite(
    "DFT",
    finite_only=True,
    examples=[
        "x[2,8,3,1] #a=1 | y = DFT<onesided=1>(x, , a)",
        "x[2,3,5,2] #n=8 | y = DFT<inverse=1>(x, n)",
        "x[2,9,2] #n=4 | y = DFT(x, n)",
        "x[2,5,2] | y = DFT<inverse=1, onesided=1>(x)",
    ],
)
def dft_as_product(b: Rewriter, node: Node) -> Value:
    """A DFT is a product with a constant matrix of sines and cosines."""
    x, given_length, given_axis = node.x, node.input(1), node.input(2)
    axis = (int(known(given_axis)) if given_axis else -2) % x.rank
    inverse, onesided = bool(node["inverse"]), bool(node["onesided"])
    cells, parts = x.shape[axis], x.shape[-1]
    length = node.y.shape[axis] if inverse else int(known(given_length)) if given_length else cells
    shape = (cells * parts, node.y.shape[axis] * node.y.shape[-1])
    require_table(shape[0] * max(shape[1], cells))
    matrix = b.derive(shape, x.dtype, lambda: _basis(cells, parts, length, inverse, onesided))
    order = [*range(axis), *range(axis + 1, x.rank - 1), axis, x.rank - 1]
    rows = b.transpose(x, order)
    y = b.op("MatMul", b.reshape(rows, (*rows.shape[:-2], -1)), matrix)
    y = b.reshape(y, [node.y.shape[index] for index in order])
    return b.transpose(y, [order.index(index) for index in range(x.rank)])


@rewrite(
    "STFT",
    finite_only=True,
    examples=[
        "x[2,41,1] #hop=4 #w[16] | y = STFT<onesided=1>(x, hop, w)",
        "x[1,30,2] #hop=5 #n=8 | y = STFT<onesided=0>(x, hop, , n)",
    ],
)
def stft_as_conv(b: Rewriter, node: Node) -> Value:
    """An STFT is a strided convolution whose filters are windowed sines and cosines."""
    x, window = node.x, node.input(2)
    length = window.size if window else int(known(node.input(3)))
    (batch, frames, bins, _), parts = node.y.shape, x.shape[2]
    require(frames, "the signal is shorter than a frame")
    require_table(2 * length * length * parts)

    def filters() -> Array:
        basis = _basis(length, parts, length, inverse=False, onesided=bins < length)
        return basis.transpose(2, 3, 1, 0)

    weights = b.derive((2 * bins, parts, length), x.dtype, filters)
    weights = b.mul(weights, window) if window else weights
    hop = int(known(node.input(1)))
    y = b.op("Conv", b.transpose(x, (0, 2, 1)), weights, kernel_shape=(length,), strides=(hop,))
    return b.reshape(b.transpose(y, (0, 2, 1)), (batch, frames, bins, 2))
