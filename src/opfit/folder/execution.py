"""Running a plan's stages: the variant that holds an input, and tile by tile where it says so."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opfit.errors import OpfitError
from opfit.formats.onnx.source import open_model
from opfit.ir.graph import Array
from opfit.results.plan import DECODE, Plan, PlanDirection, PlanPadding, PlanVariant
from opfit.runtime.hoisting import HoistedSession
from opfit.runtime.originals import Runs
from opfit.runtime.runner import session_of
from opfit.samples.windows import along, window
from opfit.session import RunError

Tensors: TypeAlias = dict[str, Any]
_FIT_AGAIN = "Fit the model again."


class Executor:
    """A stage is loaded when it is first needed, and its quantized twin in its place if wanted."""

    def __init__(self, folder: Path, plan: Plan, quantized: bool) -> None:
        self.plan, self._folder = plan, folder
        decoding = (
            i for variant in plan.variants if variant.name == DECODE for i in variant.stages
        )
        self._hoisted = {plan.stages[index].quantized for index in decoding}
        self._files = [(quantized and stage.quantized) or stage.file for stage in plan.stages]
        self._sessions: dict[str, Runs] = {}

    @property
    def files(self) -> tuple[str, ...]:
        """Those that have run."""
        return tuple(file for file in self._files if file in self._sessions)

    @property
    def is_quantized(self) -> bool:
        return self._files != [stage.file for stage in self.plan.stages]

    def run(self, feeds: Mapping[str, Any], what: str = "the input") -> Tensors:
        """The outputs, from the smallest variant that holds the inputs."""
        padding = self.plan.padding
        for variant in self.plan.programs:
            if not self.plan.variants or _takes(variant, feeds):
                return self.run_variant(variant, feeds, what)
            if padding:
                length = _length(padding, {name: x.shape for name, x in feeds.items()})
                size = _length(padding, {x.name: x.shape or () for x in variant.inputs})
                if 0 < length < size and _takes(
                    variant, full := along(feeds, padding.inputs, size)
                ):
                    return along(self.run_variant(variant, full, what), padding.outputs, length)
        raise _no_variant(self.plan, feeds, what)

    def run_variant(self, variant: PlanVariant, feeds: Mapping[str, Any], what: str) -> Tensors:
        tensors = dict(feeds)
        loops = {index: tiles for tiles in self.plan.tiles for index in tiles.stages}
        for tiles, group in itertools.groupby(variant.stages, loops.get):
            run = partial(self._run_stages, list(group), what)
            tensors |= in_tiles(tiles.directions if tiles else (), run, tensors)
        if missing := [tensor.name for tensor in variant.outputs if tensor.name not in tensors]:
            raise OpfitError(f"No stage gives the output {missing[0]!r}.", _FIT_AGAIN)
        return {tensor.name: tensors[tensor.name] for tensor in variant.outputs}

    def _run_stages(self, stages: Sequence[int], what: str, tensors: Tensors) -> Tensors:
        for file in (self._files[index] for index in stages):
            if file not in self._sessions:
                with _blaming(f"Cannot load {file!r}", _FIT_AGAIN):
                    start = HoistedSession if file in self._hoisted else session_of
                    self._sessions[file] = start(open_model(self._folder / file))
            with _blaming(f"{file!r} fails on {what}", "Check that sample's values."):
                tensors.update(self._sessions[file].run(tensors))
        return tensors


def in_tiles(
    directions: Sequence[PlanDirection], run: Callable[[Tensors], Tensors], tensors: Tensors
) -> Tensors:
    """What `run` makes of each tile, joined. With no directions, it runs once on the whole."""
    if not directions:
        return run(tensors)
    results = (run(tensors | tile) for tile in tiles_of(directions, tensors))
    return _joined(directions, tensors, results)


def _tile_counts(directions: Sequence[PlanDirection], tensors: Mapping[str, Any]) -> list[int]:
    """How many tiles there are in each direction."""
    return [
        max(1, *(-(-int(tensors[join.length]) // join.step) for join in each.outputs.values()))
        for each in directions
    ]


def tiles_of(directions: Sequence[PlanDirection], tensors: Mapping[str, Any]) -> Iterator[Tensors]:
    """Each tile's share of the tensors that are cut."""
    for place in np.ndindex(*_tile_counts(directions, tensors)):
        tile: Tensors = {}
        for index, direction in zip(place, directions):
            for name, cut in direction.inputs.items():
                whole = tile.get(name, tensors[name])
                tile[name] = window(whole, cut.axis, cut.start + index * cut.step, cut.size)
        yield tile


def _joined(
    directions: Sequence[PlanDirection], tensors: Tensors, results: Iterator[Tensors]
) -> Tensors:
    parts: dict[str, list[Array]] = {name: [] for name in directions[0].outputs}
    for result in results:
        for name, found in parts.items():
            found.append(result[name])
    for direction, count in reversed([*zip(directions, _tile_counts(directions, tensors))]):
        for name, join in direction.outputs.items():
            rows = (parts[name][i : i + count] for i in range(0, len(parts[name]), count))
            kept = np.arange(tensors[join.length])
            parts[name] = [np.concatenate(row, join.axis).take(kept, join.axis) for row in rows]
    return {name: whole for name, (whole,) in parts.items()}


def _length(padding: PlanPadding, shapes: Mapping[str, Sequence[Any]]) -> int:
    """Of the axes that are padded. 0 if they differ."""
    lengths = {shapes[name][axis] for name, axes in padding.inputs.items() for axis in axes}
    return int(lengths.pop()) if len(lengths) == 1 else 0


def _takes(variant: PlanVariant, feeds: Mapping[str, Any]) -> bool:
    return all(x.shape is None or np.shape(feeds[x.name]) == x.shape for x in variant.inputs)


def _no_variant(plan: Plan, feeds: Mapping[str, Any], what: str) -> OpfitError:
    by_input = zip(*(variant.inputs for variant in plan.variants))
    varying = {each[0].name: [x.shape or () for x in each] for each in by_input}
    varying = {name: shapes for name, shapes in varying.items() if len(set(shapes)) > 1}
    name = min(varying, key=lambda name: feeds[name].shape in varying[name])
    sizes = " and ".join(str(list(shape)) for shape in dict.fromkeys(varying[name]))
    why = "" if plan.padding else ", and no mask makes padding exact"
    return OpfitError(
        f"No variant holds {what}: input {name!r} is {list(feeds[name].shape)}, while the folder "
        f"has {sizes}{why}.",
        "Give inputs of one of those sizes, or fit again with this size too.",
    )


@contextmanager
def _blaming(what: str, next_step: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise OpfitError(f"{what}: {error}", next_step) from None
