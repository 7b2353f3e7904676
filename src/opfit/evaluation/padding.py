"""Which positions of an output are padding, found by changing the tokens there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opfit.analysis.input_roles import role_of
from opfit.ir.graph import Array, Graph

Tensors = Mapping[str, Array]
_TOLERANCE = 1e-4


@dataclass(frozen=True, slots=True)
class Padding:
    source: str
    """The input that tells: a flag for each position, or a length for each of the batch."""
    length: int
    axis: int = 1
    is_inverted: bool = False
    """A 1 in the mask is padding, as in PyTorch's `key_padding_mask`."""

    def real(self, feeds: Tensors, rank: int) -> Array:
        """False at the padding, shaped to broadcast against a tensor of this rank."""
        given = feeds[self.source]
        rows = given.reshape(len(given), -1)
        flags = rows != 0 if given.ndim > 1 else np.arange(self.length) < rows
        shape = [len(flags), *(self.length if axis == self.axis else 1 for axis in range(1, rank))]
        return np.asarray(flags != self.is_inverted).reshape(shape)


def find_padding(
    graph: Graph, samples: Sequence[Tensors], run: Callable[[Tensors], Tensors]
) -> dict[str, Padding]:
    """By output. Positions are padding if what is fed there changes the output nowhere else."""
    found: dict[str, Padding] = {}
    for padding, sequences in _candidates(graph):
        mixed = (x for x in samples if np.unique(padding.real(x, 2)).size == 2)
        if (feeds := next(mixed, None)) is None:
            continue
        before = run(feeds)
        readings = (padding, replace(padding, is_inverted=True))[
            : min(feeds[padding.source].ndim, 2)
        ]
        passing = [_isolated(each, sequences, feeds, before, run) for each in readings]
        for name in before:
            agreeing = [each[name] for each in passing if name in each]
            # Where positions never mix, the test cannot tell which side is real. A name may.
            if len(agreeing) == 1 or (agreeing and "attention" in padding.source.lower()):
                found.setdefault(name, agreeing[0])
    return found


def _candidates(graph: Graph) -> Iterator[tuple[Padding, list[str]]]:
    """Each mask or length, with the inputs that run along the same positions."""
    inputs = {name: value for name, value in graph.inputs.items() if value.static}
    for name, value in inputs.items():
        role = role_of(graph, value)
        others = {key: x for key, x in inputs.items() if x.rank > 1 and x is not value}
        if role.is_mask and value.rank > 1 and value.size == value.shape[0] * max(value.shape[1:]):
            positions = value.shape[0], max(value.shape[1:])
        elif role.is_length and role.limit and value.rank == 1:
            positions = value.size, role.limit - 1
        else:
            continue
        if sequences := [key for key, x in others.items() if x.shape[:2] == positions]:
            yield Padding(name, positions[1]), sequences


def _isolated(
    padding: Padding,
    sequences: Sequence[str],
    feeds: Tensors,
    before: Tensors,
    run: Callable[[Tensors], Tensors],
) -> dict[str, Padding]:
    """The outputs that change at the supposed padding, and only there, when the inputs do."""
    changed = {
        name: np.where(
            padding.real(feeds, feeds[name].ndim), feeds[name], np.roll(feeds[name], 1, 1)
        )
        for name in sequences
    }
    found = {}
    for name, after in run({**feeds, **changed}).items():
        with np.errstate(invalid="ignore"):
            moved = np.abs(after - before[name]) > _TOLERANCE * np.abs(before[name]).mean()
        for axis in range(1, after.ndim):
            if (len(after), after.shape[axis]) == padding.real(feeds, 2).shape:
                along = replace(padding, axis=axis)
                if moved.any() and not (moved & along.real(feeds, after.ndim)).any():
                    found[name] = along
    return found
