"""A model that came quantized runs on its own scales, where the hand-off passes those on."""

from __future__ import annotations

from opfit.analysis.own_scales import own_code_type
from opfit.ir.graph import Graph
from opfit.targets.legality import LegalityChecker


def at_own_precision(checker: LegalityChecker, graph: Graph) -> LegalityChecker | None:
    """The target in the precision of the model's codes. None if it will not run on those."""
    target = checker.target
    if "own-scales" not in target.handoff_features or (dtype := own_code_type(graph)) is None:
        return None
    reading = (name for name, each in target.precisions.items() if dtype.name in each.reads)
    return next(map(checker.at, reading), None)
