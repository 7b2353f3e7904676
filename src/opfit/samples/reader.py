"""Samples from files, folders or memory, as one lazy sequence."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np
from msgspec import Struct

from opfit.analysis.work import sizes
from opfit.errors import OpfitError
from opfit.ir.graph import Array, Value
from opfit.samples import arrays, conform
from opfit.samples.conform import Shape
from opfit.samples.images import ImageDecoder, ImageOptions, is_image
from opfit.samples.listing import list_samples
from opfit.samples.text import is_text

Sample: TypeAlias = dict[str, Array]
SamplesLike: TypeAlias = (
    str | os.PathLike[str] | Mapping[str, Any] | Array | Sequence[Mapping[str, Any] | Array]
)
_Arrays: TypeAlias = Mapping[str, Array | arrays.StoredArray]


class _Inputs(NamedTuple):
    declared: Mapping[str, Value]
    may_hold_nan: Collection[str]
    states: Collection[str]


class _Batch(Struct, frozen=True):
    """The samples of one file or mapping."""

    where: str
    count: int | None
    """None for a single sample that is not stacked."""
    shapes: dict[str, Shape]
    read: Callable[[int], Sample]
    starts: Sequence[int] = ()
    """The samples at which a stream begins."""


class Samples(Sequence[Sample]):
    """Samples that are each read when they are asked for. A slice is as lazy."""

    def __init__(
        self,
        read: Callable[[int], Sample],
        indices: Sequence[int],
        shapes: dict[str, Shape],
        stacked: bool,
        files: Sequence[Path] = (),
        starts: Collection[int] = (),
    ) -> None:
        self.files = files
        self._read = read
        self.indices = indices
        """Each sample's place among all that were given."""
        self.shapes = shapes
        """Those of the first."""
        self.starts = starts
        """The samples that begin a file of steps, or bring a state of their own."""
        self.stacked = stacked
        """Whether they were given as a collection, even of one, and not as a single sample."""

    def picked(self, positions: Iterable[int]) -> Samples:
        indices = [self.indices[position] for position in positions]
        return Samples(self._read, indices, self.shapes, self.stacked)

    def changed(self, change: Callable[[Sample], Sample]) -> Samples:
        """The same samples, each changed as it is read."""

        def read(index: int) -> Sample:
            return change(self._read(index))

        shapes = {name: array.shape for name, array in read(self.indices[0]).items()}
        return Samples(read, self.indices, shapes, self.stacked, self.files, self.starts)

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Samples: ...
    def __getitem__(self, index: int | slice) -> Sample | Samples:
        if isinstance(index, slice):
            return Samples(self._read, self.indices[index], self.shapes, self.stacked)
        return self._read(self.indices[index])


def computed(read: Callable[[int], Sample], count: int) -> Samples:
    """Samples that opfit made itself, and so need no checks."""
    return Samples(read, range(count), {name: x.shape for name, x in read(0).items()}, True)


def read_samples(
    given: SamplesLike,
    declared: Mapping[str, Value],
    images: ImageOptions | None = None,
    may_hold_nan: Collection[str] = (),
    states: Collection[str] = (),
    ragged: bool = False,
) -> Samples:
    """Check names, shapes and types now, and values as each sample is read.

    `declared` holds the inputs to feed. Those that are constants, being pinned, are passed over.
    Those in `states` are zeros where they are not given. `ragged` samples may differ in shape.
    """
    declared = {name: value.twin(name) for name, value in declared.items() if not value.constant}
    inputs, paths = _Inputs(declared, may_hold_nan, states), list[Path]()
    if isinstance(given, str | os.PathLike):
        is_collection = Path(given).is_dir()
        paths = list_samples(Path(given)) if is_collection else [Path(given)]
        batches = _from_files(paths, inputs, images or ImageOptions())
    elif isinstance(given, Sequence):
        is_collection = True
        batches = [_from_memory(f"Sample {i}", item, inputs) for i, item in enumerate(given)]
    else:
        is_collection = False
        batches = [_from_memory("The data", given, inputs)]
    counts = [1 if batch.count is None else batch.count for batch in batches]
    starts = [0, *itertools.accumulate(counts)]
    if not starts[-1]:
        raise OpfitError("There are no samples in what was given.", "Give at least one.")
    for batch in () if ragged else batches:
        _require_same_shapes(batches[0], batch)

    def read(index: int) -> Sample:
        position = bisect.bisect_right(starts, index) - 1
        return batches[position].read(index - starts[position])

    stacked = is_collection or batches[0].count is not None
    streams = {first + index for first, batch in zip(starts, batches) for index in batch.starts}
    return Samples(read, range(starts[-1]), batches[0].shapes, stacked, paths, streams)


def _from_files(paths: Sequence[Path], inputs: _Inputs, options: ImageOptions) -> list[_Batch]:
    declared, pictures = inputs.declared, list(filter(is_image, paths))
    if is_text(paths[0]):
        raise OpfitError(
            f"{str(paths[0])!r} is text, and there is no tokenizer for it.",
            "Fit with --tokenizer tokenizer.json, or give the tokens in an .npz file.",
        )
    if not pictures:
        opened = lru_cache(maxsize=1)(arrays.open_arrays)  # One file is open at a time.
        return [_batch(repr(str(path)), partial(opened, path), inputs) for path in paths]
    if len(pictures) < len(paths):
        raise OpfitError(
            f"The image {str(pictures[0])!r} lies among .npz or .npy samples.",
            "Keep one kind of sample in the folder.",
        )
    zeros = _zero_states(inputs, ())
    declared = {name: value for name, value in declared.items() if name not in zeros}
    if len(declared) != 1:
        raise OpfitError(
            f"Images feed one input, but the model has {len(declared)}.",
            "Pin the others with --value, or pass .npz samples.",
        )
    [(name, value)] = declared.items()
    decoder = ImageDecoder(value, options, paths[0])
    count = len(paths) if len(paths) > 1 else None
    shapes = {name: decoder.shape} | {state: array.shape for state, array in zeros.items()}
    return [_Batch("", count, shapes, lambda index: {name: decoder.decode(paths[index])} | zeros)]


def _zero_states(inputs: _Inputs, given: Collection[str]) -> Sample:
    """An open size of a state is its batch, of 1."""
    missing = (name for name in inputs.declared if name in inputs.states and name not in given)
    values = {name: inputs.declared[name] for name in missing}
    return {name: np.zeros(sizes(value), value.dtype) for name, value in values.items()}


def _from_memory(where: str, given: Any, inputs: _Inputs) -> _Batch:
    named = given if isinstance(given, Mapping) else {arrays.UNNAMED: given}
    try:
        needed = {*inputs.declared, arrays.UNNAMED}
        held = {name: np.asarray(each if name in needed else ()) for name, each in named.items()}
    except ValueError as error:
        raise OpfitError(f"{where} is not made of arrays: {error}", "Pass numpy arrays.") from None
    return _batch(where, lambda: held, inputs)


def _batch(where: str, contents: Callable[[], _Arrays], inputs: _Inputs) -> _Batch:
    """An array that is not stacked, beside others that are, goes with every sample."""
    given, declared = contents(), inputs.declared
    zeros = _zero_states(inputs, given)
    keys = conform.match_names(where, given, {k: x for k, x in declared.items() if k not in zeros})
    counts, shapes = {}, {name: array.shape for name, array in zeros.items()}
    for name, key in keys.items():
        if isinstance(stored := given[key], arrays.StoredArray):
            stored.require_plain()
        conform.require_type(where, given[key].dtype, declared[name])
        count, shapes[name] = conform.split_shape(where, given[key].shape, declared[name])
        if count is not None:
            counts[name] = count
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} for {name!r}" for name, count in counts.items())
        raise OpfitError(
            f"{where} holds different numbers of samples: {listed}.", "Give as many for each input."
        )

    def read(index: int) -> Sample:
        place = f"{where}, at sample {index}," if counts else where
        sample = {}
        for name, key in keys.items():
            array = np.asarray(contents()[key][index if name in counts else ()])
            array, is_guarded = array.reshape(shapes[name]), name in inputs.may_hold_nan
            sample[name] = conform.converted(place, array, declared[name], is_guarded)
        return sample | zeros

    count, own = next(iter(counts.values()), None), keys.keys() & inputs.states
    starts = range(count or 1) if own & counts.keys() else range(bool(own or count))
    return _Batch(where, count, shapes, read, starts)


def _require_same_shapes(first: _Batch, other: _Batch) -> None:
    for name, shape in other.shapes.items():
        if shape != first.shapes[name]:
            raise OpfitError(
                f"{other.where} has the shape {list(shape)} for input {name!r}, "
                f"but {first.where} has {list(first.shapes[name])}.",
                "Pad or crop the samples to one shape.",
            )
