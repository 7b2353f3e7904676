"""The real FFT of audio front ends. No graph holds a complex tensor, so its readers compute it."""

from __future__ import annotations

import numpy as np

from opfit.formats.tflite.importer import Importer, converts, require
from opfit.formats.tflite.source import Operator
from opfit.ir.graph import FLOAT32, Value
from opfit.ir.views import View

_LONGEST = 4096


@converts("COMPLEX_ABS", "IMAG", "REAL")
def _part_of_spectrum(g: Importer, op: Operator) -> None:
    b, maker = g.b, g.producer(op.x)
    while maker and maker.op in ("RESHAPE", "SQUEEZE"):
        maker = g.producer(maker.x)
    require(maker and maker.op == "RFFT2D", "its input comes from no FFT")
    assert maker
    (*frames, height, width), (rows, length) = g.shape(maker.x), g.ints(maker.input(1))
    require(height == rows == 1 and 0 < length <= _LONGEST, "the FFT is 2-D, or too long")
    x = g.read_as(maker.x, View.contiguous((int(np.prod(frames)), width)))

    def product(wave: np.ufunc) -> Value:
        def matrix() -> np.ndarray:
            times = np.arange(width)[:, None]  # A longer frame is cut, and a shorter one padded.
            angles = -2 * np.pi * (times * np.arange(length // 2 + 1) % length) / length
            return np.asarray(wave(angles) * (times < length))

        return b.op("MatMul", x, b.derive((width, length // 2 + 1), FLOAT32, matrix))

    real, imaginary = product(np.cos), product(np.sin)
    size = b.op("Sqrt", b.add(b.mul(real, real), b.mul(imaginary, imaginary)))
    g.write(op.y, {"REAL": real, "IMAG": imaginary}.get(op.op, size), shape=g.shape(op.x))


@converts("RFFT2D")
def _real_fft(g: Importer, op: Operator) -> None:
    *frames, _, _ = g.shape(op.x)
    rows, length = g.ints(op.input(1))
    g.keep(op, [(*frames, rows, length // 2 + 1)])
