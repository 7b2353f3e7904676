"""MatMul and two-operand Einsum as one thing: which axes are batch, rows, columns and depth."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec import Struct

from opfit.ir.builder import Builder
from opfit.ir.graph import Node, Value
from opfit.rewrites.base import require
from opfit.rewrites.layout.layouts import (
    Atom,
    Group,
    Layout,
    enter,
    is_interleaved,
    leave,
    stored_layout,
)


class Term(Struct, frozen=True):
    """An operand or the result, with the position of each label on which it is longer than 1."""

    value: Value
    axes: dict[int, int]

    @classmethod
    def of(cls, value: Value, labels: Sequence[int]) -> Term:
        long = [(label, axis) for axis, label in enumerate(labels) if value.shape[axis] != 1]
        require(len(dict(long)) == len(long), "an index repeats within a term")
        return cls(value, dict(long))

    def stored(self, labels: set[int]) -> Layout:
        """The atoms with these labels, grouped and ordered as they are stored."""
        label_of = {axis: label for label, axis in self.axes.items() if label in labels}
        groups = (
            tuple(Atom(label_of[a.axis], a.size, a.inner) for a in group if a.axis in label_of)
            for group in stored_layout(self.value)
        )
        return tuple(filter(None, groups))

    def enter(self, b: Builder, *layout: Group) -> Value:
        return enter(b, self.value, layout, self.axes)

    def leave(self, b: Builder, computed: Value, *layout: Group) -> Value:
        return leave(b, computed, layout, self.value.shape, self.axes)


class Contraction(Struct, frozen=True):
    """result[batch, rows, columns] = sum over depth of left[batch, rows] * right[batch, columns].

    A constant operand is always `right`. Each group keeps the order in which it is stored.
    """

    left: Term
    right: Term
    result: Term
    batch: Group
    row_groups: Layout
    columns: Group
    depth: Group

    @property
    def rows(self) -> Group:
        return sum(self.row_groups, ())


def extent(group: Group) -> int:
    return math.prod(atom.size for atom in group)


def contraction(node: Node) -> Contraction:
    require(len(node.inputs) == 2, "it does not have two inputs")
    labels = einsum_labels(node) if node.op == "Einsum" else _matmul_labels(node)
    left, right, result = map(Term.of, (*node.operands, node.y), labels)
    if left.value.constant:
        left, right = right, left
    a, b, y = set(left.axes), set(right.axes), set(result.axes)
    require(a ^ b <= y, "an index is summed within one operand")
    rows = left.stored(a - b)
    if right.value.constant and is_interleaved(left.value):
        # Any order takes a Transpose, and what follows is likeliest to want the user's.
        rows = tuple((Atom(k, left.value.shape[n]),) for k, n in left.axes.items() if k not in b)
    return Contraction(
        left,
        right,
        result,
        batch=sum(left.stored(a & b & y), ()),
        row_groups=rows,
        columns=sum(right.stored(b - a), ()),
        depth=sum(left.stored(a & b - y), ()),
    )


def _matmul_labels(node: Node) -> list[list[int]]:
    row, column, depth = -1, -2, -3
    a, b = node.operands
    rows, columns = [row][: a.rank - 1], [column][: b.rank - 1]
    batch = list(range(max(a.rank, b.rank) - 2))

    def own(x: Value) -> list[int]:
        return batch[len(batch) - max(x.rank - 2, 0) :]

    return [[*own(a), *rows, depth], [*own(b), depth, *columns], [*batch, *rows, *columns]]


def einsum_labels(node: Node) -> list[list[int]]:
    """A number for each axis of each operand and of the result. The ellipsis counts up to -1."""
    given, arrow, wanted = node["equation"].replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        wanted = "..." + "".join(once)
    labels = []
    for term, value in zip((*given.split(","), wanted), (*node.operands, node.y)):
        before, _, after = term.partition("...")
        hidden = range(len(before) + len(after) - value.rank, 0)
        labels.append([*map(ord, before), *hidden, *map(ord, after)])
    return labels
