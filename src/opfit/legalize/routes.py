"""The sequences of Reshapes and Transposes that can realize a view."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache

from opfit.ir.views import Shape, Step, View, steps_through

_Move = tuple[tuple[tuple[int, ...], ...], tuple[int, ...]]
"""Digits cut into consecutive blocks, and the order that the blocks are put in."""
_IMAGE_RANK = 4
_MAX_DIGITS = 12


def routes(source: Shape, view: View) -> Iterator[list[Step]]:
    """Ways from a tensor of shape `source` to a view of it, at several ranks."""
    yield view.plain_steps(source)
    if not view.reorders:
        if sorted(source) == sorted(view.shape) and (order := view.as_permutation(source)):
            yield steps_through(source, [(source, order)], view.shape)  # Only sizes of 1 move.
        return
    if back := view.inverse(source).as_permutation(view.shape):  # End on the Transpose.
        order = tuple(back.index(axis) for axis in range(len(back)))
        yield steps_through(source, [(tuple(view.shape[a] for a in back), order)], view.shape)
    sizes, permutation = view.factored()
    yield steps_through(source, [(sizes, permutation)], view.shape)
    if len(sizes) > _MAX_DIGITS:
        return
    for blocks, padded in ((_IMAGE_RANK - 1, True), (_IMAGE_RANK, False)):
        transposes = [_transpose(sizes, move, padded) for move in _moves(permutation, blocks)]
        yield steps_through(source, transposes, view.shape)


def _transpose(sizes: Shape, move: _Move, padded: bool) -> tuple[Shape, tuple[int, ...]]:
    blocks, order = move
    shape = tuple(math.prod(sizes[digit] for digit in block) for block in blocks)
    ones = _IMAGE_RANK - len(shape) if padded else 0
    return (1,) * ones + shape, (*range(ones), *(ones + index for index in order))


@cache
def _moves(wanted: tuple[int, ...], most_blocks: int) -> list[_Move]:
    """Transposes of a few axes each that add up to one of many. Each joins what it can."""
    place = {digit: index for index, digit in enumerate(wanted)}

    def disorder(digits: Sequence[int]) -> tuple[int, bool]:
        breaks = sum(place[b] != place[a] + 1 for a, b in itertools.pairwise(digits))
        return breaks, tuple(digits) != wanted

    def after(move: _Move) -> tuple[int, ...]:
        return tuple(digit for index in move[1] for digit in move[0][index])

    current, moves = tuple(range(len(wanted))), []
    while current != wanted:
        moves.append(min(_all_moves(current, most_blocks), key=lambda move: disorder(after(move))))
        current = after(moves[-1])
    return moves


def _all_moves(digits: tuple[int, ...], most_blocks: int) -> Iterator[_Move]:
    for count in range(2, min(most_blocks, len(digits)) + 1):
        for cuts in itertools.combinations(range(1, len(digits)), count - 1):
            blocks = tuple(digits[a:b] for a, b in itertools.pairwise((0, *cuts, len(digits))))
            for order in itertools.permutations(range(count)):
                yield blocks, order
