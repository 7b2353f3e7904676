"""One cost model, for the rewrite search, the borders between stages and the precision search."""

from __future__ import annotations

from msgspec import Struct

from opfit.analysis.work import byte_count, elements, macs
from opfit.ir import params
from opfit.ir.graph import Node, Value
from opfit.ir.schemas import RESHAPES


class CostModel(Struct, frozen=True):
    """Time, in units of one 8-bit element read or written by the fastest engine.

    The defaults rank alternatives on a generic accelerator. They predict no chip's milliseconds.
    """

    per_node: float = 2000.0
    per_mac: float = 1 / 16
    per_reshaped: float = 1 / 8
    """Often free, but not on a device that stores channels last."""
    per_transposed: float = 1.5
    """Where the last axis moves, so that whole rows cannot be copied."""
    risk_factor: float = 4.0
    """For a node that the vendor doubts, or a product that misses the engine made for it."""

    def node(self, node: Node, slowdown: float = 1.0, is_risky: bool = False) -> float:
        time = self.per_node + slowdown * (macs(node) * self.per_mac + self._traffic(node))
        return time * self.risk_factor if is_risky else time

    def node_at(self, node: Node, activation_bits: int, factor_bits: int) -> float:
        """A product's time grows with the width of both its factors, and traffic with its own."""
        products = macs(node) * self.per_mac * factor_bits / 8
        return (self.per_node + products + self._traffic(node)) * activation_bits / 8

    def transfer(self, value: Value) -> int:
        """Across a border. A whole number, which keeps the minimum cut exact."""
        return byte_count(value)

    def _traffic(self, node: Node) -> float:
        if node.op in ("Slice", "Gather"):
            return 2 * elements(node.y)
        moved = sum(map(elements, (*node.activations, *node.outputs)))
        if node.op in RESHAPES:
            return moved * self.per_reshaped
        if node.op == "Transpose" and params.permutation(node)[-1:] != (node.x.rank - 1,):
            return moved * self.per_transposed
        return moved


COSTS = CostModel()
