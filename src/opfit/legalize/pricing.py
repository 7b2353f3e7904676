"""Whether a target takes a node, and what the node costs there."""

from __future__ import annotations

from typing import NamedTuple

from opfit.analysis.work import elements, macs
from opfit.ir import params
from opfit.ir.graph import Node
from opfit.ir.opsets import NotInOpset, export_node
from opfit.ir.schemas import RESHAPES
from opfit.targets.legality import LegalityChecker

# The unit is one element read or written by the fastest engine.
_PER_NODE = 2000.0
_PER_MAC = 1 / 16
_RESHAPE_SHARE = 1 / 8  # Often free, but not on a device that stores channels last.
_DOUBT_FACTOR = 4
TAKEN = ("ok", "slow", "risky")


class Price(NamedTuple):
    cost: float
    macs: int
    settled: bool
    """Nothing is to be gained by rewriting the node."""


def obstacle(node: Node, checker: LegalityChecker) -> str | None:
    """Why no accelerator stage can hold a node, whatever the target's table says."""
    if not node.static:
        return "a shape depends on the data"
    try:
        export_node(
            node.op, node.explicit_inputs, node.attrs, len(node.outputs), checker.target.max_opset
        )
    except NotInOpset as error:
        return str(error)
    for body in node.bodies:
        for inner in body.graph.nodes:
            if found := obstacle(inner, checker):
                return found
    return None


def own_op(node: Node) -> str | None:
    """The operator, if it is the user's own choice. Quantizers always carry the user's scales."""
    is_own = not node.origin.rewrites or node.op in ("QuantizeLinear", "DequantizeLinear")
    return node.op if is_own else None


def price(node: Node, checker: LegalityChecker, users_op: str | None = None) -> Price | None:
    """None if the target refuses the node.

    An operator that only the vendor's importer knows is taken where the user wrote it (`users_op`),
    and never brought in.
    """
    if not node.static:
        return None
    assessment = checker.assess(node)
    if assessment.verdict not in TAKEN or (assessment.translated and node.op != users_op):
        return None
    if obstacle(node, checker):
        return None
    work = macs(node)
    cost = _PER_NODE + assessment.slowdown * (work * _PER_MAC + _traffic(node))
    is_doubtful = assessment.verdict != "ok" and not assessment.leave
    on_slow_engine = work > 0 and assessment.slowdown > 1 and not assessment.leave
    if (
        assessment.verdict == "risky"
        or on_slow_engine
        or (is_doubtful and assessment.slowdown == 1)
    ):
        cost *= _DOUBT_FACTOR
    return Price(cost, work, not (is_doubtful or on_slow_engine))


def is_settled(node: Node, checker: LegalityChecker) -> bool:
    """Whether the target takes a node with no reservation."""
    found = price(node, checker, own_op(node))
    return found is not None and found.settled


def least_cost(node: Node) -> float:
    """What the node would cost on a target that took it perfectly."""
    return _PER_NODE + macs(node) * _PER_MAC + _traffic(node)


def _traffic(node: Node) -> float:
    if node.op in ("Slice", "Gather"):
        return 2 * elements(node.y)
    moved = sum(map(elements, (*node.activations, *node.outputs)))
    if node.op in RESHAPES:
        return moved * _RESHAPE_SHARE
    if node.op == "Transpose" and params.permutation(node)[-1:] != (node.x.rank - 1,):
        return moved * 1.5  # It cannot copy whole rows.
    return moved
