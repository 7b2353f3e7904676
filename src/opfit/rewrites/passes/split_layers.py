"""Splitting layers at their weights, by head or by the parts that their readers take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from opfit.analysis.work import has_weights
from opfit.ir.builder import rebuild
from opfit.ir.graph import Graph, Node, Origin, Value
from opfit.rewrites.base import Declined, Rewriter
from opfit.rewrites.layout.slice_hoisting import (
    SliceHoister,
    exclusive_region,
    matrix_by_matrix,
    product_for_each_head,
    taken_by,
)

SPLIT_PROJECTIONS = "split-projections"


def split_heads(graph: Graph, needs_split: Callable[[Node], bool], kept: Collection[Node]) -> Graph:
    """Compute attention head by head, from the projections on, where batches cannot be had."""
    regions: dict[Node, set[Node]] = {}
    taken: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "MatMul" and node not in taken and node not in kept and needs_split(node):
            regions[node] = exclusive_region(graph, [node]).difference(kept)
            taken |= regions[node]

    def split(node: Node, hoister: SliceHoister, b: Rewriter) -> Sequence[Value]:
        return [matrix_by_matrix(b, node, hoister)]

    return _narrow(graph, regions, product_for_each_head.name, split)


def split_projections(
    graph: Graph, accepts: Callable[[Node], bool], kept: Collection[Node]
) -> Graph:
    """Where a layer's output is only ever cut up, and that is refused, cut up its weights."""
    regions: dict[Node, set[Node]] = {}
    for readers in graph.consumers.values():
        if not readers or not all(_is_cut(node) and node not in kept for node in readers):
            continue
        if readers[0].x in graph.output_values or all(map(accepts, readers)):
            continue
        region = exclusive_region(graph, readers).difference(kept)
        if any(map(has_weights, region)) and _splits_cleanly(readers, region):
            regions.update(dict.fromkeys(readers, region))

    def split(node: Node, hoister: SliceHoister, _: Rewriter) -> Sequence[Value]:
        return [hoister.part(node.x, taken_by(node, y)) for y in node.outputs]

    return _narrow(graph, regions, SPLIT_PROJECTIONS, split)


def _is_cut(node: Node) -> bool:
    return node.op in ("Slice", "Split") and len(node.inputs) == 1 and node.static


def _splits_cleanly(readers: Sequence[Node], region: set[Node]) -> bool:
    """Whether the parts are no more than the whole, and can be had with no slice left."""
    if sum(y.size for node in readers for y in node.outputs) > readers[0].x.size:
        return False
    b = Rewriter()
    b.origin = Origin(rewrites=(SPLIT_PROJECTIONS,))
    hoister = SliceHoister(b, region)
    try:
        for node in readers:
            for y in node.outputs:
                hoister.part(node.x, taken_by(node, y))
    except Declined:
        return False
    return not hoister.sliced


def _narrow(
    graph: Graph,
    regions: dict[Node, set[Node]],
    name: str,
    split: Callable[[Node, SliceHoister, Rewriter], Sequence[Value]],
) -> Graph:
    if not regions:
        return graph
    members: set[Any] = set().union(*regions.values())
    copies: set[Node] = set()
    b = Rewriter()
    hoister = SliceHoister(b, copies)

    def edit(old: Node, node: Node) -> Sequence[Value] | None:
        if old in members:
            copies.add(node)
        if old not in regions:
            return None
        b.origin = node.origin.through(name)
        try:
            return split(node, hoister, b)
        except Declined:
            return None

    return rebuild(graph, edit)
