"""Which rewrites would cure a finding, asked of the same passes that `fit` runs."""

from __future__ import annotations

from collections.abc import Iterable

from opfit.formats.onnx.validity import misstates_its_kernel
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import Graph, Node, Value
from opfit.ir.views import view_of
from opfit.legalize.legalizer import Legalizer
from opfit.legalize.pricing import TAKEN, price
from opfit.rewrites import catalogue
from opfit.rewrites.passes.idioms import LAY_OUT_VIEWS
from opfit.targets.legality import LegalityChecker


def cures(checker: LegalityChecker, nodes: Iterable[Node]) -> dict[Node, tuple[str, ...]]:
    """For each node, the rewrites that get it onto the device. Empty where none do."""
    legalizer = Legalizer(checker, catalogue())
    return {node: _cure(legalizer, checker, node) for node in nodes}


def _cure(legalizer: Legalizer, checker: LegalityChecker, node: Node) -> tuple[str, ...]:
    if not node.static or misstates_its_kernel(node):
        return ()
    if view_of(node):
        image = Value(node.x.dtype, (1, 2, 3, 4))
        moves = Builder().op("Reshape", image, shape=(1, 6, 1, 4)).producer
        return (LAY_OUT_VIEWS.name,) if moves and price(moves, checker) else ()
    inputs = {f"x{index}": x for index, x in enumerate(dict.fromkeys(node.activations))}
    alone = Graph(inputs, {f"y{index}": y for index, y in enumerate(node.outputs)})
    fresh: dict[Value, Value] = {x: x.twin() for x in inputs.values()}
    opened = legalizer.open(rebuild(alone, lambda *_: None, fresh))
    lowered = legalizer.legalize(legalizer.normalize(opened), lavish=True)
    computing = [new for new in lowered.nodes if not view_of(new) and new.op != "Cast"]
    if any(checker.assess(new).verdict not in TAKEN for new in computing):
        return ()
    return tuple(dict.fromkeys(name for new in lowered.nodes for name in new.origin.rewrites))
