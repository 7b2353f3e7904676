"""Finding the convolutional regions that have to be tiled: of open length, or too large."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx

from opfit.ir import params
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT32, Graph, Node, Value
from opfit.ir.schemas import BROADCASTING, UNARY
from opfit.ir.shape_inference import ShapeError
from opfit.specialize.sizes import renewed
from opfit.specialize.slides import CONVOLUTIONS, Axes, Motion, motion, open_axes

Takes: TypeAlias = Callable[[Node], bool]
"""Whether the device takes a node, as it is or rewritten."""

_LEAST_TOO_LARGE = 128
_LEAST_TILE = 16
_TO_THE_END = 2**31 - 1


@dataclass(frozen=True)
class Region:
    motions: Mapping[Node, Motion]
    """Producers first."""
    limits: tuple[int, ...] | None
    """If it is tiled for being too large: a size that the device takes, for each direction."""

    @property
    def axes(self) -> dict[Value, Axes]:
        """Of every tensor that is cut."""
        found: dict[Value, Axes] = {}
        for node, each in self.motions.items():
            found |= each.operands | dict.fromkeys(node.outputs, each.axes)
        return found


def may_need_tiles(node: Node) -> bool:
    if node.op not in CONVOLUTIONS or node.activations != [node.x]:
        return False
    return not node.static or max(*node.x.shape[2:], *node.y.shape[2:]) >= _LEAST_TOO_LARGE


def without_shape_reads(graph: Graph) -> Graph:
    """The graph with scalars for `zeros_like` and its kind, and without slices of everything.

    Either hides the sizes that are known, and would tie a region to the host.
    """
    uniform: dict[Value, tuple[Value, Value]] = {}  # Each with its number, and what it is like.
    b = Builder()

    def simplify(old: Node, node: Node) -> Sequence[Value] | None:
        if old.static or node.bodies or not node.inputs or not node.inputs[0]:
            return None
        inputs, filled = list(node.inputs), [x for x in node.operands if x in uniform]
        if node.op == "Slice" and _takes_everything(node):
            return [node.x]
        if node.op in BROADCASTING and len(filled) == 1:
            number, like = uniform[filled[0]]
            if any(x not in uniform and _is_like(x, like) for x in node.operands):
                inputs = [number if x in uniform else x for x in inputs]
        outputs: Sequence[Value] = node.outputs
        if (
            node.op == "Slice"
            and node["axes"]
            and node.x.dims
            and params.has_runtime_parameters(node)
        ):
            sliced = {axis % node.x.rank for axis in node["axes"]}
            dims = [None if axis in sliced else size for axis, size in enumerate(node.x.dims)]
            return Node(
                node.op, inputs, node.attrs, [Value(node.y.dtype, dims)], node.origin
            ).outputs
        with suppress(ShapeError):
            found = renewed(node, inputs) if inputs != list(old.inputs) else outputs
            outputs = found if _knows_as_much(found[0], old.y) else outputs
        shape = node.x.made_by("Shape") if node.op == "ConstantOfShape" else None
        if shape and not shape.attrs:
            given = node["value"]
            fill = onnx.numpy_helper.to_array(given.t) if given else np.zeros((), FLOAT32)
            uniform[outputs[0]] = Value.of(fill.reshape(())), shape.x
        elif node.op in UNARY and filled == node.operands:
            number, like = uniform[node.x]
            uniform[outputs[0]] = b.like(node, number)[0], like
        return outputs

    return rebuild(graph, simplify)


def _takes_everything(node: Node) -> bool:
    if params.has_runtime_parameters(node):
        return False
    is_dense = set(node["steps"] or (1,)) == {1}
    return is_dense and not any(node["starts"]) and min(node["ends"], default=0) >= _TO_THE_END


def _is_like(x: Value, other: Value) -> bool:
    """Whether the two agree in their known sizes, and in which are open."""
    first, second = ([d if type(d) is int else None for d in v.dims or ()] for v in (x, other))
    return x.dims is not None and other.dims is not None and first == second


def _knows_as_much(new: Value, old: Value) -> bool:
    return old.dims is None or (new.dims is not None and len(open_axes(new)) <= len(open_axes(old)))


def find_regions(graph: Graph, takes: Takes, may_tile: Callable[[Node], bool]) -> list[Region]:
    """Each starts at a convolution, and takes in all that follows as far as tiles can."""
    motions: dict[Node, Motion] = {}
    limits: dict[Node, tuple[int, ...] | None] = {}
    levels: dict[Node, int] = {}
    for node in graph.nodes:
        sources = [x.producer for x in node.activations if x.producer in levels]
        if may_tile(node) and (found := _follow(node, motions, limits) or _seed(node, takes)):
            motions[node], limits[node] = found
        # A region must not feed itself by way of the host, or of tiles that are cut otherwise.
        levels[node] = max(
            (levels[source] + (not _are_joined(source, node, motions)) for source in sources),
            default=0,
        )
    groups = sorted(_connected(motions, levels), key=lambda nodes: levels[nodes[0]])
    return [
        Region({node: motions[node] for node in nodes}, limits[nodes[0]])
        for nodes in groups
        if any(node.op in CONVOLUTIONS for node in nodes)
    ]


def _connected(motions: Mapping[Node, Motion], levels: Mapping[Node, int]) -> list[list[Node]]:
    """The nodes of one level that pass tiles to each other, producers first."""
    leaders: dict[Node, Node] = {}

    def leader(node: Node) -> Node:
        while node in leaders:
            node = leaders[node]
        return node

    for node, each in motions.items():
        for source in (x.producer for x in each.operands if x.producer):
            if source in motions and levels[source] == levels[node]:
                first, second = leader(source), leader(node)
                leaders |= {second: first} if first is not second else {}
    groups: dict[Node, list[Node]] = {}
    for node in motions:
        groups.setdefault(leader(node), []).append(node)
    return list(groups.values())


def _are_joined(source: Node, node: Node, motions: Mapping[Node, Motion]) -> bool:
    if source not in motions or node not in motions:
        return source not in motions and node not in motions
    read = (axes for x, axes in motions[node].operands.items() if x.producer is source)
    return next(read, None) == motions[source].axes


_Found: TypeAlias = tuple[Motion, tuple[int, ...] | None]


def _follow(
    node: Node, motions: Mapping[Node, Motion], limits: Mapping[Node, tuple[int, ...] | None]
) -> _Found | None:
    for x in node.activations:
        source = x.producer
        if source and source in motions and (found := motion(node, x, motions[source].axes)):
            limit = limits[source]
            cut = (*found.operands.items(), (node.y, found.axes))
            if limit is None or any(
                value.shape[axis] > most for value, axes in cut for axis, most in zip(axes, limit)
            ):
                return found, limit
    return None


def _seed(node: Node, takes: Takes) -> _Found | None:
    if not may_need_tiles(node):
        return None
    if not node.static:
        found = motion(node, node.x, open_axes(node.x)) if open_axes(node.x) else None
        return (found, None) if found else None
    if takes(node):
        return None

    def shrunk(shape: Sequence[int]) -> Node | None:
        with suppress(ShapeError):
            (y,) = renewed(node, [Value(node.x.dtype, shape), *node.inputs[1:]])
            return y.producer if y.size else None
        return None

    copies = [(axes, copy) for axes, shape in _smaller(node.x.shape) if (copy := shrunk(shape))]
    if not copies or not takes(min((copy for _, copy in copies), key=lambda copy: copy.x.size)):
        return None  # It is refused for something else than its size.
    for axes, copy in copies:
        if takes(copy) and (found := motion(node, node.x, axes)):
            return found, tuple(max(copy.x.shape[axis], copy.y.shape[axis]) for axis in axes)
    return None


def _smaller(shape: Sequence[int]) -> Iterator[tuple[Axes, list[int]]]:
    """Halves, quarters and so on: along one axis, and only then along two."""
    spatial = sorted(range(2, len(shape)), key=lambda axis: -shape[axis])
    for axes in (*itertools.combinations(spatial, 1), *itertools.combinations(spatial[:2], 2)):
        most = max(shape[axis] for axis in axes)
        while (most := -(-most // 2)) >= _LEAST_TILE:
            sizes = [min(size, most) if axis in axes else size for axis, size in enumerate(shape)]
            yield tuple(sorted(axes)), sizes
