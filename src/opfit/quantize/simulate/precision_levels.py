"""The precisions that a layer can be promoted through, and where it is still legal."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from opfit.analysis.idioms import NO_ROLE, idiom_roles
from opfit.cost.model import CostModel
from opfit.ir.graph import Graph, Node
from opfit.quantize.simulate.layers import Layer
from opfit.targets.legality import Assessment, LegalityChecker
from opfit.targets.schemes import Scheme


@dataclass(frozen=True)
class PrecisionLevel:
    checker: LegalityChecker
    scheme: Scheme | None
    """None for float32."""

    @property
    def name(self) -> str:
        return self.checker.precision

    @property
    def activation_bits(self) -> int:
        return self.scheme.activations.bits if self.scheme else 32

    @property
    def is_integer(self) -> bool:
        return self.scheme is not None and self.scheme.needs_calibration

    @cached_property
    def costs(self) -> CostModel:
        return CostModel.for_search(self.checker)

    def time(self, node: Node, graph: Graph) -> float:
        return self.costs.time(node, self._assess(node, graph).engine)

    def factor_bits(self, layer: Layer) -> int:
        """Of a product's weights, or of its second activation."""
        return self.scheme.weights.bits if self.scheme and layer.linear else self.activation_bits

    def takes(self, node: Node, graph: Graph | None = None) -> bool:
        """A node that is slow, but not for its engine, drops to a lower precision on the device."""
        found = self._assess(node, graph)
        return found.is_legal and (found.verdict != "slow" or found.slowdown > 1)

    def takes_well(self, node: Node) -> bool:
        """On one of the device's fast engines."""
        return self.takes(node) and self._assess(node, None).verdict != "slow"

    def is_risky(self, node: Node, graph: Graph) -> bool:
        return self._assess(node, graph).verdict == "risky"

    def _assess(self, node: Node, graph: Graph | None) -> Assessment:
        return self.checker.assess(
            node, idiom_roles(graph).get(node, NO_ROLE) if graph else NO_ROLE
        )


def precision_levels(checker: LegalityChecker) -> list[PrecisionLevel]:
    """The checker's precision, then each next one."""
    levels = {checker.precision: PrecisionLevel(checker, checker.scheme)}
    while (name := checker.target.precisions[checker.precision].next) and name not in levels:
        checker = checker.at(name)
        levels[name] = PrecisionLevel(checker, checker.scheme)
    return list(levels.values())
