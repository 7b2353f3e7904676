"""Telling a broken model from a fault in opfit, after something has gone wrong."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opfit.errors import OpfitError
from opfit.formats.onnx.load import Model
from opfit.session import RunError


@contextmanager
def blaming_a_broken_model(model: Model) -> Iterator[None]:
    """Turn an unexpected error into bad input, but only if onnxruntime cannot run the model either.

    No list of checks covers every way in which a node can be meaningless, and running each model
    beforehand would cost more than most commands take.
    """
    try:
        yield
    except (OpfitError, OSError):
        model.require_unchanged()
        raise
    except MemoryError as error:
        cause = f"The model needs more memory than there is. {error}".rstrip(". ")
        raise OpfitError(f"{cause}.", "Pin smaller shapes, or give fewer samples.") from None
    except Exception as fault:
        model.require_unchanged()
        from opfit.verify.verifier import Verifier  # Late: `check` has no other use for it.

        try:
            Verifier(model)
        except OpfitError as refusal:
            next_step = "Check any pinned shapes, or export the model again."
            raise OpfitError(refusal.cause, next_step) from fault
        raise


@contextmanager
def blaming_the_samples() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise OpfitError(
            f"The model cannot be run on the samples: {error}",
            "Check the samples' values, or leave out --calibration and quantize with the vendor's "
            "own tool.",
        ) from None
