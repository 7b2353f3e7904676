"""Reshapes and Transposes as one algebra, in which any run of them composes and cancels.

A view reads a contiguous tensor in another order, as a strided numpy array does. Its digits are
the loops of that reading, outermost first, each with a count and a stride.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from opfit.ir import params
from opfit.ir.graph import Node, Value
from opfit.ir.schemas import RESHAPES

Shape: TypeAlias = tuple[int, ...]
REMEMBERED = 4096
"""Models repeat their layers, so the same few views and layouts come up again and again."""
VIEW = "opfit::View"
"""A whole view as one node. It lives only while the legalizer has yet to choose its steps."""
BORDER = "opfit::Border"
"""An identity that no view is traced through. It too lives only within the legalizer."""


class Digit(NamedTuple):
    size: int
    stride: int


class Step(NamedTuple):
    """One Reshape, to the shape `argument`, or one Transpose, by the permutation `argument`."""

    op: str
    argument: tuple[int, ...]

    @property
    def attrs(self) -> dict[str, Any]:
        return {"shape" if self.op == "Reshape" else "perm": self.argument}


class View(NamedTuple):
    """A reading order, in as few digits as it allows, and the shape that it fills."""

    digits: tuple[Digit, ...]
    shape: Shape

    @classmethod
    def of(cls, digits: Iterable[Digit], shape: Iterable[int]) -> View:
        merged: list[Digit] = []
        for digit in digits:
            if merged and merged[-1].stride == digit.size * digit.stride:
                merged[-1] = Digit(merged[-1].size * digit.size, digit.stride)
            elif digit.size != 1:
                merged.append(digit)
        return cls(tuple(merged), tuple(shape))

    @classmethod
    @lru_cache(REMEMBERED)
    def contiguous(cls, shape: Shape) -> View:
        return cls.of([Digit(math.prod(shape), 1)], shape)

    @classmethod
    def transposing(cls, shape: Sequence[int], permutation: Sequence[int]) -> View:
        digits = contiguous_digits(shape)
        return cls.of([digits[axis] for axis in permutation], [shape[a] for a in permutation])

    @property
    def reorders(self) -> bool:
        return len(self.digits) > 1

    def grouped(self, shape: Sequence[int]) -> list[list[Digit]] | None:
        """The digits of each axis of a shape, or None if an axis ends in mid-digit."""
        remaining, groups = list(reversed(self.digits)), []
        for size in shape:
            group = []
            while size > 1:
                digit = remaining.pop()
                if digit.size % size == 0 and digit.size > size:
                    remaining.append(Digit(digit.size // size, digit.stride))
                    digit = Digit(size, digit.stride * digit.size // size)
                elif size % digit.size:
                    return None
                group.append(digit)
                size //= digit.size
            groups.append(group)
        return groups

    @lru_cache(REMEMBERED)  # noqa: B019 (a view is a small immutable value)
    def then(self, outer: View) -> View | None:
        """This view followed by another, or None if no single view does both."""
        if not outer.reorders:
            return View(self.digits, outer.shape)
        stored = sorted(outer.digits, key=lambda digit: -digit.stride)
        groups = self.grouped([digit.size for digit in stored])
        if groups is None:
            return None
        group_of = dict(zip(stored, groups))
        return View.of([inner for digit in outer.digits for inner in group_of[digit]], outer.shape)

    @lru_cache(REMEMBERED)  # noqa: B019
    def inverse(self, source_shape: Shape) -> View:
        """The view that leads back to the source."""
        read = contiguous_digits([digit.size for digit in self.digits])
        order = sorted(range(len(read)), key=lambda index: -self.digits[index].stride)
        return View.of([read[index] for index in order], source_shape)

    def axis_from(self, source_shape: Shape, axis: int) -> int | None:
        """The axis that one of the source's becomes, unless it is cut up or merged with another."""
        own, groups = [contiguous_digits(source_shape)[axis]], self.grouped(self.shape) or []
        return groups.index(own) if own in groups else None

    def factored(self) -> tuple[Shape, tuple[int, ...]]:
        """The shortest shape, and its permutation, that give this order."""
        stored = sorted(self.digits, key=lambda digit: -digit.stride)
        return tuple(d.size for d in stored), tuple(stored.index(d) for d in self.digits)

    def as_permutation(self, source_shape: Shape) -> tuple[int, ...] | None:
        """A permutation of the source's own axes that gives this order, if there is one."""
        axes = {d: axis for axis, d in enumerate(contiguous_digits(source_shape)) if d.size > 1}
        order: list[int] = []
        for size, stride in self.digits:
            inside = [d for d in axes if stride <= d.stride < stride * size]
            if math.prod(d.size for d in inside) != size or inside[-1].stride != stride:
                return None
            order += [axes[digit] for digit in inside]
        # Axes of size 1 may go anywhere: where the wanted shape has them, or else where they are.
        ones = [axis for axis, size in enumerate(source_shape) if size == 1]
        fits = [source_shape[axis] for axis in order] == [s for s in self.shape if s != 1]
        pattern = self.shape if fits and len(self.shape) == len(source_shape) else source_shape
        return tuple((ones if size == 1 else order).pop(0) for size in pattern)

    def plain_steps(self, source_shape: Shape) -> list[Step]:
        """The steps for a consumer that takes any rank."""
        if not self.reorders:
            return steps_through(source_shape, [], self.shape)
        if permutation := self.as_permutation(source_shape):
            return steps_through(source_shape, [(source_shape, permutation)], self.shape)
        return steps_through(source_shape, [self.factored()], self.shape)


def steps_through(
    shape: Shape, transposes: Iterable[tuple[Shape, tuple[int, ...]]], final: Shape
) -> list[Step]:
    """Some Transposes, each with the shape that it starts from, and the Reshapes between them."""
    steps = []
    for start, permutation in transposes:
        if start != shape:
            steps.append(Step("Reshape", start))
        steps.append(Step("Transpose", permutation))
        shape = tuple(start[axis] for axis in permutation)
    return steps if shape == final else [*steps, Step("Reshape", final)]


def contiguous_digits(shape: Sequence[int]) -> list[Digit]:
    digits, stride = [], 1
    for size in reversed(shape):
        digits.append(Digit(size, stride))
        stride *= size
    return digits[::-1]


def view_of(node: Node) -> View | None:
    """What a node does, if all that it does is to reorder or reshape a tensor of known shape."""
    if node.op == VIEW:
        view: View = node.attrs["view"]
        return view
    if node.op != "Transpose" and node.op not in RESHAPES:
        return None
    if len(node.inputs) > 1 or not node.static or node.x.size == 0:
        return None
    if node.op == "Transpose":
        return View.transposing(node.x.shape, params.permutation(node))
    return View.contiguous(node.y.shape)


def trace(value: Value) -> tuple[Value, View]:
    """The earliest tensor that a static value is a view of, and that view."""
    chain = []
    while value.cached_view is None:
        step = view_of(value.producer) if value.producer else None
        if step is None:
            value.cached_view = value, View.contiguous(value.shape)
            break
        assert value.producer
        chain.append((value, step))
        value = value.producer.x
    traced: tuple[Value, View] = value.cached_view
    for later, step in reversed(chain):
        composed = traced[1].then(step)
        traced = later.cached_view = (traced[0], composed) if composed else (value, step)
        value = later
    return traced
