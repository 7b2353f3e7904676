"""Sharing the cores between onnxruntime and numpy."""

from __future__ import annotations

from contextlib import AbstractContextManager


def one_blas_thread() -> AbstractContextManager[object]:
    """BLAS threads spin while they wait, which on a busy machine makes it ten times slower."""
    from threadpoolctl import threadpool_limits  # Late: only the quantizer needs it.

    limits: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limits
