"""Splitting what the search left refused for its size.

That is a Reshape or Transpose, which no rewrite sees, or a node whose tiles need lowering too.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from opfit.ir import params
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOATS, Graph, Node, Value, nodes_between
from opfit.ir.shape_inference import ShapeError
from opfit.rewrites.base import Declined
from opfit.rewrites.decompose.tiling import fewest_tiles, in_tiles

SPLIT_OVERSIZED = "split-oversized"


def split_oversized(
    graph: Graph, refused: Collection[Node], can_place: Callable[[Node], bool]
) -> Graph:
    """A node is split only if its tiles, their Slices and their joins can all be placed."""
    b = Builder()

    def edit(old: Node, node: Node) -> Sequence[Value] | None:
        if old not in refused or not node.static or params.has_runtime_parameters(node):
            return None
        if node.bodies or not any(x.dtype in FLOATS for x in node.activations):
            return None
        b.origin = node.origin.through(SPLIT_OVERSIZED)
        with suppress(Declined, ShapeError):
            outputs = in_tiles(b, node, fewest_tiles(node, can_place))
            made = (each for each in nodes_between(node.operands, outputs) if each.activations)
            return outputs if all(map(can_place, made)) else None
        return None

    return rebuild(graph, edit)
