"""Holding arrays against a model's inputs: harmless differences pass, the rest are named."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from opfit.errors import OpfitError
from opfit.ir.graph import FLOATS, OPAQUE, Array, DType, Value
from opfit.samples.arrays import UNNAMED

Shape = tuple[int, ...]


def match_names(
    where: str, given: Collection[str], declared: Mapping[str, Value]
) -> dict[str, str]:
    """The array that feeds each input. Spare arrays, such as labels, are ignored."""
    if list(given) == [UNNAMED] and len(declared) == 1:
        return dict.fromkeys(declared, UNNAMED)
    for name in declared:
        if name not in given:
            spare = [other for other in given if other not in declared and other != UNNAMED]
            found = f" It has {', '.join(map(repr, spare[:6]))}." if spare else ""
            raise OpfitError(
                f"{where} has no array for input {name!r}.{found}",
                f"Save an .npz with arrays named {', '.join(map(repr, declared))}.",
            )
    return {name: name for name in declared}


def split_shape(where: str, shape: Shape, declared: Value) -> tuple[int | None, Shape]:
    """How many samples an array stacks (None if it is just one), and the shape of each."""
    dims = declared.dims

    def fits(candidate: Shape) -> bool:
        return dims is None or (
            len(candidate) == len(dims)
            and all(type(dim) is not int or dim == size for dim, size in zip(dims, candidate))
        )

    if fits(shape):
        return None, shape
    if not shape and fits((1,)):
        return None, (1,)
    if shape and fits(shape[1:]):
        return shape[0], shape[1:]
    if shape and fits((1, *shape[1:])):  # Joined along a batch axis of 1.
        return shape[0], (1, *shape[1:])
    wanted = ", ".join("?" if dim is None else str(dim) for dim in dims or ())
    raise OpfitError(
        f"{where} has the shape {list(shape)} for input {declared.name!r}, which takes [{wanted}].",
        "Give one sample of that shape, or several stacked on a new first axis.",
    )


def require_type(where: str, dtype: DType, declared: Value) -> None:
    """Widths may differ, kinds may not: integers for a float input are usually raw pixels."""
    if declared.dtype != OPAQUE and _kind(dtype) != _kind(declared.dtype):
        raise OpfitError(
            f"{where} has the type {dtype} for input {declared.name!r}, "
            f"which takes {declared.dtype}.",
            "Prepare the samples as the model expects them, and save them in that type.",
        )


def converted(where: str, array: Array, declared: Value, may_hold_nan: bool) -> Array:
    """The array in the input's type, which must hold its values."""
    if declared.dtype == OPAQUE:
        return array
    if _kind(array.dtype) == "text":
        return array.astype(str).astype(object)
    with np.errstate(over="ignore"):
        result = array.astype(declared.dtype, order="C", copy=False)
    if declared.dtype not in FLOATS:
        holds = result is array or np.array_equal(result, array)
    elif np.isfinite(result).all():
        holds = True
    elif np.isnan(result).any() and not may_hold_nan:
        raise OpfitError(
            f"{where} has NaN in input {declared.name!r}.", "Mend that sample or take it out."
        )
    else:  # An infinity that was given, as in a mask, is meant.
        holds = np.array_equal(np.isinf(result), np.isinf(array))
    if not holds:
        raise OpfitError(
            f"{where} has values for input {declared.name!r} that its type, {declared.dtype}, "
            "cannot hold.",
            "Prepare the samples as the model expects them, and save them in that type.",
        )
    return result


def _kind(dtype: DType) -> str:
    if dtype.kind == "f" or dtype in FLOATS:
        return "float"
    return "integer" if dtype.kind in "iub" else "text" if dtype.kind in "OSU" else dtype.name
