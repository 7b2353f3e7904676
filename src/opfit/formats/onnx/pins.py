"""Fixing a model's inputs: shapes, named dimensions and constant values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from opfit import shell
from opfit.errors import OpfitError, suggest
from opfit.ir.graph import OPAQUE, Dim, Graph, Value

_MAX_SHOWN, _MAX_FLAGS = 2, 6


class Pins(Struct, frozen=True):
    """What the user fixed, each by name."""

    shapes: Mapping[str, Sequence[int]] = {}
    dims: Mapping[str, int] = {}
    values: Mapping[str, Any] = {}
    sample_shapes: Mapping[str, Sequence[int]] = {}
    """The shapes of real inputs, which fix only what is still open."""


def pin(declared: Mapping[str, Value], pins: Pins) -> dict[str, Value]:
    """The inputs with their sizes fixed. One that is pinned to a value becomes a constant."""
    symbols = {dim for value in declared.values() for dim in value.dims or () if type(dim) is str}
    symbols |= {part for dim in symbols for part in _parts(dim) if not part.isdecimal()}
    for name in (*pins.shapes, *pins.values):
        if name not in declared:
            raise OpfitError(f"The model has no input {name!r}.", suggest(name, declared))
    for name, size in pins.dims.items():
        if name not in symbols:
            raise OpfitError(f"No input has a dimension {name!r}.", suggest(name, sorted(symbols)))
        _require_sizes(name, [size])
    sizes = dict(pins.dims)
    shapes = {}
    for name, shape in pins.shapes.items():
        _require_sizes(name, shape)
        shapes[name] = _fitted(name, declared[name].dims, shape, pins.dims, sizes)
    for name, shape in pins.sample_shapes.items():
        if name in declared and name not in pins.values:
            shapes[name] = _fitted(name, shapes.get(name, declared[name].dims), shape, {}, sizes)
    pinned = {}
    for name, value in declared.items():
        dims = shapes.get(name, value.dims)
        if dims is not None:
            dims = [_size(dim, sizes) for dim in dims]
        pinned[name] = Value(value.dtype, dims, name, opaque_type=value.opaque_type)
        if name in pins.values:
            pinned[name] = _constant(pinned[name], pins.values[name])
    return pinned


def require_static(inputs: Mapping[str, Value]) -> None:
    """Refuse an open dimension, and show the fewest flags that pin them all."""
    unpinned = {n: v for n, v in inputs.items() if not v.static and v.dtype != OPAQUE}
    if not unpinned:
        return
    named = [dim for value in unpinned.values() for dim in value.dims or () if type(dim) is str]
    parts = dict.fromkeys(part for dim in named for part in _parts(dim) if not part.isdecimal())
    by_shape = [_shape_flag(name, value) for name, value in unpinned.items()]
    by_dim = [f"--dim {shell.quote(f'{part}=SIZE')}" for part in parts]
    by_dim += [flag for flag, x in zip(by_shape, unpinned.values()) if None in (x.dims or [None])]
    fewest = min(len(by_shape), len(by_dim))
    ways = [" ".join(flags[:_MAX_FLAGS]) for flags in (by_shape, by_dim) if len(flags) == fewest]
    causes = [_open_shape(name, value) for name, value in unpinned.items()]
    if len(causes) > _MAX_SHOWN:
        causes[_MAX_SHOWN:] = [f"and {len(causes) - _MAX_SHOWN} more are open"]
    shown = " or ".join(dict.fromkeys(ways)) + " and so on" * (fewest > _MAX_FLAGS)
    is_decoder = any(name.startswith("past") for name in unpinned)
    add = "For a language model, add --context N. Otherwise add" if is_decoder else "Add"
    raise OpfitError(
        f"Accelerators need fixed sizes, but input {'; '.join(causes)}.",
        f"{add} {shown} with your sizes, or --inputs SAMPLES.",
    )


def switches(graph: Graph) -> list[str]:
    """The inputs that are the condition of an If, as in a merged decoder."""
    conditions = {node.x for node in graph.nodes if node.op == "If"}
    return [name for name, value in graph.inputs.items() if value in conditions]


def _open_shape(name: str, value: Value) -> str:
    if value.dims is None:
        return f"{name!r} has no declared shape"
    shown = ", ".join("?" if dim is None else str(dim) for dim in value.dims)
    return f"{name!r} has the open shape [{shown}]"


def _shape_flag(name: str, value: Value) -> str:
    dims = ("SIZE", "SIZE", "...") if value.dims is None else value.dims
    wanted = ",".join(str(dim) if isinstance(dim, int) or dim == "..." else "SIZE" for dim in dims)
    return f"--shape {shell.quote(f'{name}={wanted}')}"


def _parts(dim: str) -> list[str]:
    """The terms of a name such as `past_sequence_length + sequence_length`."""
    return [part.strip() for part in dim.split("+")]


def _size(dim: Dim, sizes: Mapping[str, int]) -> Dim:
    if not isinstance(dim, str):
        return dim
    if dim in sizes:
        return sizes[dim]
    terms = [int(part) if part.isdecimal() else sizes.get(part) for part in _parts(dim)]
    return dim if None in terms or len(terms) == 1 else sum(filter(None, terms))


def _require_sizes(name: str, sizes: Sequence[int]) -> None:
    if not all(isinstance(size, int | np.integer) and 0 <= size < 2**63 for size in sizes):
        raise OpfitError(f"{list(sizes)} is no size for {name!r}.", "Give whole numbers from 0 up.")


def _fitted(
    name: str,
    dims: Sequence[Dim] | None,
    shape: Sequence[int],
    fixed: Mapping[str, int],
    sizes: dict[str, int],
) -> Sequence[Dim]:
    """The shape, if the declaration allows it. The sizes of its symbols are added to `sizes`."""
    shape = [int(size) for size in shape]
    if dims is None:
        return shape
    known = [fixed.get(dim) if isinstance(dim, str) else dim for dim in dims]
    if len(dims) != len(shape) or any(k not in (None, size) for k, size in zip(known, shape)):
        wanted = [dim if size is None else size for dim, size in zip(dims, known)]
        raise OpfitError(
            f"Input {name!r} has the shape {wanted}, which contradicts {shape}.",
            "Only open dimensions can be pinned; export the model again to change the others.",
        )
    for dim, size in zip(dims, shape):
        if isinstance(dim, str):
            sizes.setdefault(dim, size)
    return shape


def _constant(declared: Value, given: Any) -> Value:
    try:
        wanted = np.asarray(given)
        data = wanted.astype(declared.dtype)
        if declared.dtype.kind in "iub" and not np.array_equal(data, wanted):
            raise ValueError
        if declared.static:
            fills = data.size == declared.size
            data = data.reshape(declared.shape) if fills else np.broadcast_to(data, declared.shape)
        elif declared.dims is not None and data.ndim != declared.rank:
            data = data.reshape([dim if isinstance(dim, int) else -1 for dim in declared.dims])
    except (ValueError, OverflowError):
        raise OpfitError(
            f"{given!r} is no value for input {declared.name!r}.",
            f"Give {declared.dtype} numbers: one, or enough for {list(declared.dims or ())}.",
        ) from None
    return Value.of(data, declared.name)
