"""Computing only part of a tensor, by moving the slice back through the nodes that make it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from typing import TypeAlias

from opfit.analysis.work import has_weights
from opfit.ir import params
from opfit.ir.graph import Graph, Node, Value
from opfit.ir.schemas import ELEMENTWISE, RESHAPES
from opfit.ir.views import View, trace, view_of
from opfit.rewrites.base import Declined, Rewriter, require, require_copies, rewrite
from opfit.rewrites.layout.layouts import Atom, atoms_of, leave, stored_layout

Box: TypeAlias = tuple[range, ...]
"""The indices to keep on each axis, all with a step of 1."""

_TRANSPARENT = (
    ELEMENTWISE | RESHAPES | {"Concat", "Expand", "Slice", "Softmax", "Split", "Transpose"}
)
_WEIGHTED = ("Conv", "Gemm", "MatMul")
_MAX_DEPTH = 64


def whole(shape: Sequence[int]) -> Box:
    return tuple(range(size) for size in shape)


def exclusive_region(graph: Graph, roots: Sequence[Node]) -> set[Node]:
    """The nodes that serve only `roots`, back to the first weights, which can be split freely."""
    region, frontier = set(roots), list(roots)
    for _ in range(_MAX_DEPTH):
        producers = dict.fromkeys(x.producer for node in frontier for x in node.activations)
        frontier = []
        for node in producers:
            if node is None or node in region or not node.static:
                continue
            readers = (reader for y in node.outputs for reader in graph.consumers[y])
            is_private = graph.output_values.isdisjoint(node.outputs) and region.issuperset(readers)
            if is_private and (node.op in _TRANSPARENT or node.op in _WEIGHTED):
                region.add(node)
                if not has_weights(node):
                    frontier.append(node)
    return region.difference(roots)


class SliceHoister:
    """Makes parts of tensors, each once. It splits the nodes in `region`, and slices the rest."""

    def __init__(self, b: Rewriter, region: Container[Node] = ()) -> None:
        self.sliced: set[Value] = set()
        """The computed tensors that had to be sliced after all."""
        self._b = b
        self._region = region
        self._parts: dict[tuple[Value, Box], Value] = {}

    def part(self, x: Value, box: Box) -> Value:
        if box == whole(x.shape):
            return x
        if (x, box) not in self._parts:
            self._parts[x, box] = self._make(x, box)
        return self._parts[x, box]

    def product(self, node: Node, box: Box) -> Value:
        """Part of a MatMul's result."""
        a, w = node.operands
        require(min(a.rank, w.rank) > 1, "an operand is a vector")
        depth = range(a.shape[-1])
        left = self.part(a, (*_broadcast(box[:-1], a.shape[:-1]), depth))
        return self._b.op(
            "MatMul", left, self.part(w, (*_broadcast(box[:-2], w.shape[:-2]), depth, box[-1]))
        )

    def _make(self, x: Value, box: Box) -> Value:
        b, node = self._b, x.producer
        if node and node in self._region and not params.has_runtime_parameters(node):
            outer, b.origin = b.origin, node.origin.through(b.origin.rewrites[-1])
            try:
                return self._split(node, x, box)
            except Declined:
                pass
            finally:
                b.origin = outer
        if not x.constant:
            self.sliced.add(x)
        for axis, part in enumerate(box):
            x = b.slice(x, axis, part.start, part.stop)
        return x

    def _split(self, node: Node, y: Value, box: Box) -> Value:
        b = self._b
        if view_of(node):
            return self._through_view(y, box)
        if node.op == "MatMul":
            return self.product(node, box)
        if node.op in ("Conv", "Gemm"):
            return self._outputs_of_layer(node, box)
        if node.op in ("Concat", "Slice", "Split"):
            return self._through_offsets(node, y, box)
        if node.op == "Softmax":
            require(len(box[node["axis"]]) == y.shape[node["axis"]], "it cuts the softmax")
        operands = [self.part(x, _broadcast(box, x.shape)) for x in node.operands]
        shape = tuple(map(len, box))
        if node.op != "Expand":
            return b.like(node, *operands)[0]
        same = operands[0].size == math.prod(shape)
        return b.reshape(operands[0], shape) if same else b.op("Expand", operands[0], shape=shape)

    def _outputs_of_layer(self, node: Node, box: Box) -> Value:
        only_outputs = (*box[:1], *box[2:]) == whole((*node.y.shape[:1], *node.y.shape[2:]))
        require(only_outputs and has_weights(node), "it cuts more than the outputs")
        require(node.op == "Gemm" or node["group"] == 1, "it is grouped")
        weights, *bias = node.operands[1:]
        kept = list(whole(weights.shape))
        kept[int(node.op == "Gemm" and not node["transB"])] = box[1]
        biases = [self.part(x, _broadcast(box[:2], x.shape)) for x in bias]
        return self._b.like(node, node.x, self.part(weights, tuple(kept)), *biases)[0]

    def _through_offsets(self, node: Node, y: Value, box: Box) -> Value:
        if node.op != "Concat":
            taken = taken_by(node, y)
            if len(box[-1]) == len(taken[-1]) < node.x.shape[-1] and node.op == "Slice":
                # Part of each head, as in a rotary embedding, whose other readers want all of it.
                rows = (t[part.start : part.stop] for t, part in zip(taken[:-1], box))
                head = self.part(node.x, (*rows, range(node.x.shape[-1])))
                return self._b.slice(head, head.rank - 1, taken[-1].start, taken[-1].stop)
            return self.part(
                node.x, tuple(t[part.start : part.stop] for t, part in zip(taken, box))
            )
        axis, start, pieces = params.axis(node), 0, []
        for x in node.operands:
            part = range(
                max(box[axis].start - start, 0), min(box[axis].stop - start, x.shape[axis])
            )
            if part:
                pieces.append(self.part(x, (*box[:axis], part, *box[axis + 1 :])))
            start += x.shape[axis]
        return self._b.concat(pieces, axis)

    def _through_view(self, y: Value, box: Box) -> Value:
        source, view = trace(y)
        layout = stored_layout(y)
        sizes = tuple(math.prod(atom.size for atom in group) for group in layout)
        require(view.grouped(y.shape) and sizes == source.shape, "the view cuts across axes")
        ranges: dict[Atom, range] = {}
        for axis, part in enumerate(box):
            own = sorted((a for a in atoms_of(layout) if a.axis == axis), key=lambda a: -a.inner)
            ranges.update(zip(own, _by_digit(part, [atom.size for atom in own])))
        stored = tuple(_joined([(ranges[a], a.size) for a in group]) for group in layout)
        shrunk = {}
        for atom, part in ranges.items():
            faster = (r for a, r in ranges.items() if a.axis == atom.axis and a.inner < atom.inner)
            shrunk[atom] = Atom(atom.axis, len(part), math.prod(map(len, faster)))
        narrow = tuple(tuple(shrunk[atom] for atom in group) for group in layout)
        return leave(self._b, self.part(source, stored), narrow, tuple(map(len, box)))


def taken_by(node: Node, y: Value) -> Box:
    """The part of its input that an output of a Slice or a Split is."""
    box = params.parts(node)[node.outputs.index(y)]
    require(all(part.step == 1 and part for part in box), "the slice skips cells")
    return tuple(box)


def _broadcast(box: Box, shape: Sequence[int]) -> Box:
    own = box[len(box) - len(shape) :]
    return tuple(range(1) if size == 1 else part for part, size in zip(own, shape))


def _by_digit(part: range, sizes: Sequence[int]) -> list[range]:
    """A run of indices as one range for each digit of the index."""
    ranges = []
    for index, size in enumerate(sizes):
        inner = math.prod(sizes[index + 1 :])
        first, last = (end // inner % size for end in (part.start, part.stop - 1))
        ranges.append(range(first, last + 1))
    require(math.prod(map(len, ranges)) == len(part), "the part is not a box where it is stored")
    return ranges


def _joined(digits: Sequence[tuple[range, int]]) -> range:
    """The inverse of `_by_digit`."""
    first = last = 0
    for part, size in digits:
        first, last = first * size + part[0], last * size + part[-1]
    count = math.prod(len(part) for part, _ in digits)
    require(last + 1 - first == count, "the part is not one run where it is stored")
    return range(first, last + 1)


def matrix_by_matrix(b: Rewriter, node: Node, hoister: SliceHoister) -> Value:
    """A batched MatMul, as its matrices side by side: the last batch axis across, the rest down."""
    *batch, rows, columns = node.y.shape
    require(math.prod(batch) > 1 and node.operands[1].size > columns * node.x.shape[-1], "no batch")
    require_copies(math.prod(batch))
    across = next(size for size in reversed(batch) if size > 1)
    matrices = []
    for index in itertools.product(*whole(batch)):
        box = (*(range(i, i + 1) for i in index), range(rows), range(columns))
        matrices.append(b.reshape(hoister.product(node, box), (rows, columns)))
    lines = [b.concat(matrices[i : i + across], 1) for i in range(0, len(matrices), across)]
    order = View.transposing((len(lines), rows, across, columns), (0, 2, 1, 3))
    return b.view(b.concat(lines, 0), View(order.digits, node.y.shape))


@rewrite("MatMul", phase="fallback", examples=["a[2,3,4,5] c[3,5,6] | y = MatMul(a, c)"])
def product_for_each_head(b: Rewriter, node: Node) -> Value:
    """A batched MatMul is one for each matrix; attention is split from its projections on."""
    require(node.y.rank > 2 and min(x.rank for x in node.operands) > 1, "there is no batch")
    return matrix_by_matrix(b, node, SliceHoister(b))
