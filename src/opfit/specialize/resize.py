"""A compiled graph at a smaller size, with the very same layers and weights.

Most nodes take any size as they are. A Reshape does not, so each size that changes is followed as a
factor of an axis, through every regrouping. The result is a guess until it has been verified.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opfit.analysis.work import macs
from opfit.ir import params
from opfit.ir.builder import Builder
from opfit.ir.graph import Graph, Node, Origin, Value, nodes_between
from opfit.ir.schemas import BROADCASTING, POOLS, RESHAPES
from opfit.ir.shape_inference import ShapeError, infer


class Factor(NamedTuple):
    """A size within an axis. The axis steps by `inner` from one of its positions to the next."""

    axis: int
    inner: int
    old: int
    new: int


class Resizer:
    def __init__(
        self, sizes: Mapping[str, Mapping[int, int]], last_rows: Mapping[str, int]
    ) -> None:
        """Both are by the name of a user's node: what each of its sizes has become, and of how
        many rows a layer is to take only the last."""
        self.values: dict[Value, Value] = {}
        self.nodes: dict[Node, Node] = {}
        self.factors: dict[Value, list[Factor]] = {}
        self.slices: dict[Node, Node] = {}
        """Those that were put in, by the layer that reads each."""
        self._sizes, self._last_rows = sizes, last_rows

    def resized(self, graph: Graph, given: Mapping[Value, Value]) -> Graph:
        """`given` stands for its inputs, and maybe other tensors. Raises `ShapeError`."""
        for old, new in given.items():
            self.give(old, new)
        for node in nodes_between(self.values, graph.outputs.values()):
            if not node.y.constant:
                self._add(node, graph.names)
        inputs = {name: self.values[x] for name, x in graph.inputs.items()}
        outputs = {name: self.values.get(y, y) for name, y in graph.outputs.items()}
        return Graph(inputs, outputs, graph.domains)

    def give(self, old: Value, new: Value, factors: Sequence[Factor] | None = None) -> None:
        self.values[old] = new
        if old.static and new.static and old.rank == new.rank:
            self.factors[old] = list(_carried(old, new, ()) if factors is None else factors)

    def _add(self, node: Node, names: Mapping[Value, str]) -> None:
        inputs = [each and self.values.get(each, each) for each in node.inputs]
        cut = self._last_row(node)
        inputs[:1] = [cut.y] if cut else inputs[:1]
        outputs, attrs, regrouped = list(node.outputs), dict(node.attrs), None
        if any(new and old and new.dims != old.dims for old, new in zip(node.inputs, inputs)):
            if node.op in RESHAPES and node.static:
                regrouped = list(_regrouped(node.x, node.y, self.factors[node.x]))
                outputs = [Value(node.y.dtype, _resized(node.y.shape, regrouped))]
                attrs |= {"shape": outputs[0].shape} if node.op == "Reshape" else {}
            else:
                inputs = self._with_constants_cut(node, inputs)
                attrs |= self._attributes(node, inputs[0] or node.x) if node.static else {}
                outputs = infer(node.op, inputs, attrs, len(outputs))
        outputs = [new.twin(names[old]) for old, new in zip(node.outputs, outputs)]
        if node.static and not all(y.static for y in outputs):
            raise ShapeError(f"the shape of {node.name!r} is not known")
        self.nodes[node] = Node(node.op, inputs, attrs, outputs, node.origin)
        self.slices |= {self.nodes[node]: cut} if cut else {}
        for old, new in zip(node.outputs, outputs):
            self.give(old, new, regrouped or self._factors(node, old, new))

    def _last_row(self, node: Node) -> Node | None:
        rows = self._last_rows.get(node.name, 1)
        if rows == 1 or not macs(node) or node.x.constant:
            return None
        x, b = self.values[node.x], Builder()
        features = 1 if node.op == "Conv" else x.rank - 1
        axes = [axis for axis, size in enumerate(x.shape) if size == rows and axis != features]
        b.origin = Origin((f"{node.name}/last_row",))
        return b.slice(x, axes[0], rows - 1, rows).producer if axes else None

    def _factors(self, node: Node, old: Value, new: Value) -> list[Factor]:
        if not node.static:
            return []
        if node.op == "Transpose":
            order = params.permutation(node)
            return [f._replace(axis=order.index(f.axis)) for f in self.factors.get(node.x, ())]
        given = [(x, self.factors.get(x, [])) for x in node.activations]
        return list(_carried(old, new, given))

    def _with_constants_cut(self, node: Node, inputs: list[Value | None]) -> list[Value | None]:
        """A table with a row for each position, such as a causal mask, keeps its first rows."""
        if node.op not in BROADCASTING or not node.static:
            return inputs
        b, sizes = Builder(), dict[int, int]()
        for x in node.activations:
            sizes |= {f.axis - x.rank: self.values[x].shape[f.axis] for f in self.factors[x]}
        known, result = self._sizes.get(node.name, {}), []
        for x in node.operands:
            cut = self.values.get(x, x)
            for axis, size in enumerate(x.shape if x.constant else ()):
                is_own = all(
                    y.rank < x.rank - axis or y.shape[axis - x.rank] == 1 for y in node.activations
                )
                wanted = known.get(size, size) if is_own else sizes.get(axis - x.rank, size)
                cut = b.slice(cut, axis, 0, min(wanted, size))
            if x.constant and cut is not x:
                self.values[x], cut.name = cut, x.name
            result.append(cut)
        return list(result)

    def _attributes(self, node: Node, x: Value) -> dict[str, Any]:
        """Those that spell out a size of the first input."""
        old, new, factors = node.x.shape, x.shape, self.factors.get(node.x, [])
        if node.op == "Expand":
            known, spare = self._sizes.get(node.name, {}), (1,) * (node.y.rank - len(old))
            sizes = zip(node.y.shape, (*spare, *old), (*spare, *new))
            return {"shape": tuple(b if a == y else known.get(y, y) for y, a, b in sizes)}
        if node.op == "Slice":
            taken = params.slices(node) or {0: range(old[0])}
            bounds = [_bounds(each, old[axis], new[axis]) for axis, each in taken.items()]
            starts, ends, steps = zip(*bounds)
            return {"axes": tuple(taken), "starts": starts, "ends": ends, "steps": steps}
        if node.op == "Split" and any(f.axis == params.axis(node) for f in factors):
            axis = params.axis(node)
            return {"split": tuple(y.shape[axis] * new[axis] // old[axis] for y in node.outputs)}
        if node.op in POOLS:
            kernel = zip(node["kernel_shape"], old[2:], new[2:])
            return {"kernel_shape": tuple(b if size == a else size for size, a, b in kernel)}
        if node.op == "Resize" and node["sizes"] and not node["axes"]:
            return {"sizes": tuple(size * b // a for size, a, b in zip(node["sizes"], old, new))}
        return {}


def changed_sizes(old: Graph, new: Graph) -> dict[str, dict[int, int]]:
    """For one model at two sizes, by node."""
    nodes, found = {node.name: node for node in new.nodes if node.static}, {}
    for node in old.nodes:
        if node.static and (other := nodes.get(node.name)):
            pairs = zip(node.y.shape, other.y.shape)
            found[node.name] = {before: after for before, after in pairs if before != after}
    return found


def _bounds(taken: range, old: int, new: int) -> tuple[int, int, int]:
    """Blocks shrink with their axis. Any other range that reaches the end still does."""
    start, end = taken.start, taken.stop if taken.stop >= 0 else -old - 1
    if old != new and taken.step > 0:
        if not (start * new % old or end * new % old):
            return start * new // old, end * new // old, taken.step
        return start, end + (new - old) * (end > old // 2), taken.step
    return start, end, taken.step


def _resized(shape: Sequence[int], factors: Sequence[Factor]) -> list[int]:
    sizes = list(shape)
    for factor in factors:
        sizes[factor.axis] = sizes[factor.axis] // factor.old * factor.new
    return sizes


def _regrouped(x: Value, y: Value, factors: Sequence[Factor]) -> Iterator[Factor]:
    """Where each factor lies once `x` is read in the shape of `y`."""
    for factor in factors:
        stride = factor.inner * math.prod(x.shape[factor.axis + 1 :])
        for axis, size in enumerate(y.shape):
            below = math.prod(y.shape[axis + 1 :])
            if stride % below == 0 and below * size % (stride * factor.old) == 0:
                yield factor._replace(axis=axis, inner=stride // below)
                break
        else:
            raise ShapeError(f"{y.name!r} cuts a size in parts")


def _carried(
    old: Value, new: Value, operands: Sequence[tuple[Value, Sequence[Factor]]]
) -> Iterator[Factor]:
    """An axis that changed in the same ratio as one of an operand is made up as that one is."""
    groups = [
        ([f for f in factors if f.axis == axis], x.shape[axis])
        for x, factors in operands
        for axis in dict.fromkeys(f.axis for f in factors)
    ]
    for axis, (before, after) in enumerate(zip(old.shape, new.shape)):
        if before != after:
            moved = (([f._replace(axis=0) for f in group], size) for group, size in groups)
            alike = [(g, size) for g, size in moved if _resized([before], g) == [after]]
            best = min(alike, key=lambda each: each[1] != before, default=None)
            found = best[0] if best else [Factor(0, 1, before, after)]
            yield from (factor._replace(axis=axis) for factor in found)
