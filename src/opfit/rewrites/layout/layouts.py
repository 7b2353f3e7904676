"""Layouts: the shapes on which an operator can run in place of the shapes that it was given.

A tensor that reaches a node through Reshapes and Transposes is stored in some other order than
the node sees. Cutting the node's axes into atoms, wherever the stored order breaks them, lets
us regroup the atoms into any number of new axes. That grouping is a layout. A node that runs in the
layout in which its input is already stored needs no data movement, and passes that layout on, so
one layout spreads over a whole region.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from opfit.ir.builder import Builder
from opfit.ir.graph import Value
from opfit.ir.views import REMEMBERED, Digit, Shape, View, contiguous_digits, trace


class Atom(NamedTuple):
    """A factor of an axis. `inner` is the product of the factors that vary faster.

    A size of 0 stands for the whole axis, however long it is in each tensor.
    """

    axis: int
    size: int = 0
    inner: int = 1


Group: TypeAlias = tuple[Atom, ...]
Layout: TypeAlias = tuple[Group, ...]
"""An empty group is an axis of size 1."""
Role: TypeAlias = Callable[[Atom], Hashable]
"""Atoms may share a group only if the operator treats them alike."""


def stored_layout(x: Value, whole: Iterable[int] = ()) -> Layout:
    """The layout in which `x` is stored. Axes in `whole` stay one atom, where they begin."""
    source, view = trace(x)
    layout = _cut(view, source.shape) or _cut(View.contiguous(x.shape), x.shape)
    assert layout is not None
    for axis in whole:
        layout = _made_whole(layout, axis)
    return layout


def is_interleaved(x: Value) -> bool:
    """Whether the last axis is stored in parts, with others between them, as heads are."""
    return len(runs((atoms_of(stored_layout(x)),), lambda atom: atom.axis == x.rank - 1)) > 3


def is_shuffled(x: Value) -> bool:
    """Whether some axis is stored out of order or in parts, as those of windows are."""
    atoms = atoms_of(stored_layout(x))
    joints = sum(a.axis == b.axis and a.inner > b.inner for a, b in itertools.pairwise(atoms))
    return len(atoms) - joints > len({atom.axis for atom in atoms})


def plain_layout(shape: Sequence[int]) -> Layout:
    return tuple((Atom(axis, size),) if size > 1 else () for axis, size in enumerate(shape))


@lru_cache(REMEMBERED)
def _cut(view: View, source_shape: Shape) -> Layout | None:
    groups = view.grouped(view.shape)
    if groups is None:
        return None
    stored = contiguous_digits(source_shape)
    found: list[list[tuple[int, Atom]]] = [[] for _ in stored]
    for axis, digits in enumerate(groups):
        inner = 1
        for size, stride in reversed(digits):
            while size > 1:
                home = next(i for i, d in enumerate(stored) if d.size > 1 and d.stride <= stride)
                part = min(size, stored[home].size * stored[home].stride // stride)
                if part < 2 or size % part or (stored[home].size * stored[home].stride) % stride:
                    # The source's axes cut across the view's, so only the order can be kept.
                    return _cut(view, (math.prod(source_shape),)) if len(stored) > 1 else None
                found[home].append((stride, Atom(axis, part, inner)))
                size, stride, inner = size // part, stride * part, inner * part
    return tuple(tuple(atom for _, atom in sorted(group, reverse=True)) for group in found)


def _made_whole(layout: Layout, axis: int) -> Layout:
    own = [atom for atom in atoms_of(layout) if atom.axis == axis]
    if own:
        first = max(own, key=lambda atom: atom.inner)
        return tuple(
            tuple(Atom(axis) if a == first else a for a in group if a == first or a.axis != axis)
            for group in layout
        )
    # An axis of size 1 is stored nowhere. It goes before the next axis, in a free place if any.
    later = [atom for atom in atoms_of(layout) if atom.axis > axis]
    following = min(later, key=lambda atom: (atom.axis, -atom.inner), default=None)
    index = next((i for i, group in enumerate(layout) if following in group), len(layout))
    leads = index == len(layout) or layout[index][0] == following
    if leads and index > (len(layout) > 2) and not layout[index - 1]:
        return (*layout[: index - 1], (Atom(axis),), *layout[index:])
    if following is None:
        return (*layout, (Atom(axis),))
    cut = layout[index].index(following)
    group = (*layout[index][:cut], Atom(axis), *layout[index][cut:])
    return (*layout[:index], group, *layout[index + 1 :])


def atoms_of(layout: Layout) -> Group:
    return tuple(atom for group in layout for atom in group)


def runs(layout: Layout, role: Role) -> Layout:
    """The groups, split wherever the role changes, without the empty ones."""
    return tuple(tuple(run) for group in layout for _, run in itertools.groupby(group, role))


def by_role(layout: Layout, role: Role) -> dict[Hashable, Group]:
    """One group for each role, in the stored order."""
    groups: dict[Hashable, Group] = {}
    for atom in atoms_of(layout):
        groups[role(atom)] = (*groups.get(role(atom), ()), atom)
    return groups


def as_image(groups: Layout) -> Iterator[Layout]:
    """Up to three groups as [1, C, H, W], in each way worth trying."""
    match groups:
        case ():
            yield (), (), (), ()
        case (only,):
            yield (), only, (), ()
            yield (), (), (), only
        case (first, second):
            yield (), first, (), second
            yield (), (), first, second
        case (_, _, _):
            yield (), *groups


def candidate_layouts(stored: Layout, role: Role) -> Iterator[Layout]:
    """Layouts for an operator, from those that move no data to those that need a Transpose."""
    if all(len(set(map(role, group))) <= 1 for group in stored):
        yield stored
    gathered = tuple(by_role(stored, role).values())
    for groups in (runs(stored, role), runs((atoms_of(stored),), role), gathered):
        yield from as_image(groups)
        yield groups
    if len(gathered) <= 3:
        for groups in itertools.permutations(gathered):
            yield from as_image(groups)
            yield groups


def _digits(layout: Layout, shape: Sequence[int], axes: Mapping[int, int]) -> list[list[Digit]]:
    strides = contiguous_digits(shape)
    return [
        [
            Digit(atom.size or shape[own], strides[own].stride * atom.inner)
            for atom in group
            if (own := axes.get(atom.axis)) is not None and shape[own] != 1
        ]
        for group in layout
    ]


def _view(layout: Layout, shape: Sequence[int], axes: Mapping[int, int] | None) -> View:
    pairs = enumerate(range(len(shape))) if axes is None else axes.items()
    return _remembered_view(layout, tuple(shape), tuple(pairs))


@lru_cache(REMEMBERED)
def _remembered_view(layout: Layout, shape: Shape, axes: tuple[tuple[int, int], ...]) -> View:
    groups = _digits(layout, shape, dict(axes))
    sizes = [math.prod(digit.size for digit in group) for group in groups]
    return View.of([digit for group in groups for digit in group], sizes)


def enter(b: Builder, x: Value, layout: Layout, axes: Mapping[int, int] | None = None) -> Value:
    """`x` in a layout. `axes` maps the layout's axes to those of `x`, where they differ."""
    return b.view(x, _view(layout, x.shape, axes))


def leave(
    b: Builder,
    y: Value,
    layout: Layout,
    shape: Sequence[int],
    axes: Mapping[int, int] | None = None,
) -> Value:
    """A result computed in a layout, as the tensor of the given shape that it stands for."""
    return b.view(y, _view(layout, shape, axes).inverse(tuple(shape)))


def locate(layout: Layout, axis: int) -> tuple[int, int]:
    """Which of a layout's axes a whole axis leads, and how many cells one of its steps covers."""
    index = next(i for i, group in enumerate(layout) if Atom(axis) in group)
    return index, math.prod(atom.size for atom in layout[index][1:])
