"""Dividing samples into those that calibrate, steer the search, and certify its result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opfit.ir.graph import Array
from opfit.samples.reader import Samples

LEAST_SAMPLES = 4
MOST_CERTIFYING, _MOST_STEERING = 128, 32
# Runs of samples take these roles in turn, so that a sorted set shows each role all of its kinds,
# while neighbours, such as frames of a video, mostly share one. Each retry takes the next order.
_ROLES = ("C..SC...C.S.C.S.", "..C.S.C.S.C.S.C.", ".CS..CS..CS..C..")
_ROLES_OF_FEW = ("C.C.S..", ".C.C..S")
_SKETCH = 128
_SAME = 0.01


class Split(NamedTuple):
    calibration: Sequence[Mapping[str, Array]]
    steering: Sequence[Mapping[str, Array]]
    certification: Sequence[Mapping[str, Array]]


def fold_count(samples: Samples) -> int:
    return len(_ROLES if len(samples) >= len(_ROLES[0]) else _ROLES_OF_FEW)


def split(samples: Samples, fold: int = 0) -> Split:
    """About a quarter certifies, and a fifth steers. Each fold certifies on other samples."""
    roles, count = _ROLES[fold], len(samples)
    if count < len(roles):
        roles = _ROLES_OF_FEW[fold][:count].ljust(count, ".")
    runs = np.array_split(np.arange(count), len(roles))

    def taking(role: str, most: int) -> list[int]:
        own = [run for run, given in zip(runs, roles) if given == role]
        return [int(index) for run in own for index in run[: most // len(own)]]

    certifying, steering = taking("C", MOST_CERTIFYING), taking("S", _MOST_STEERING)
    rest = sorted(set(range(count)).difference(certifying, steering))
    steering = steering if len(steering) > 1 else sorted([*steering, *rest])
    return Split(*map(samples.picked, (rest, steering, certifying)))


def distinct(samples: Samples) -> Samples:
    """Without any sample that repeats an earlier one, exactly or to within 1%."""
    kept: list[int] = []
    sketches: Array | None = None
    for index, sample in enumerate(samples):
        sketch, tolerance = _sketch(sample)
        sketches = np.empty((len(samples), len(sketch))) if sketches is None else sketches
        # The first few numbers rule out nearly all, which keeps a large set quick.
        near = np.flatnonzero((abs(sketches[: len(kept), :4] - sketch[:4]) <= tolerance[:4]).all(1))
        if not (abs(sketches[near] - sketch) <= tolerance).all(axis=1).any():
            sketches[len(kept)] = sketch
            kept.append(index)
    return samples.picked(kept)


def _sketch(sample: Mapping[str, Array]) -> tuple[Array, Array]:
    """A few sums that cover all of a sample's numbers, and by how much a copy's may differ."""
    sums, tolerances = [np.zeros(0)], [np.zeros(0)]
    for array in sample.values():
        is_float = array.dtype.kind == "f"
        x = (
            array.ravel()
            if array.dtype.kind in "fiub"
            else np.array([*map(hash, array.flat)]) % 997
        )
        x = np.nan_to_num(x.astype(np.float64), posinf=1e30, neginf=-1e30)
        if x.size > _SKETCH:
            signs = np.random.default_rng(0).integers(0, 2, x.size, np.int8) * 2 - 1
            centred = np.pad((x - x.mean()) * signs, (0, -x.size % _SKETCH)).reshape(-1, _SKETCH)
            reach = np.full(_SKETCH + 1, np.sqrt(np.square(centred).sum() / _SKETCH))
            x, reach[-1] = np.append(centred.sum(axis=0), x.mean()), x.std()
        else:  # A feature far from the others, such as a pressure, may vary very little.
            reach = np.minimum(np.abs(x), np.median(np.abs(x - np.median(x))) if x.size > 2 else 0)
            reach = np.maximum(reach, _SAME * np.median(reach)) if x.size else reach
        sums.append(x)
        tolerances.append(_SAME * reach * is_float)
    return np.concatenate(sums), np.concatenate(tolerances)
