"""The precisions that a layer can be raised through, and where it is still legal."""

from __future__ import annotations

from dataclasses import dataclass

from opfit.ir.graph import Node
from opfit.quantize.simulate.layers import Layer
from opfit.targets.legality import LegalityChecker
from opfit.targets.schemes import Scheme, resolve_scheme


@dataclass(frozen=True, slots=True)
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

    def factor_bits(self, layer: Layer) -> int:
        """Of a product's weights, or of its second activation."""
        return self.scheme.weights.bits if self.scheme and layer.linear else self.activation_bits

    def takes(self, node: Node) -> bool:
        """A node that is slow, but not for its engine, drops to a lower precision on the device."""
        found = self.checker.assess(node)
        return found.verdict in ("ok", "risky") or (found.verdict == "slow" and found.slowdown > 1)

    def is_risky(self, node: Node) -> bool:
        return self.checker.assess(node).verdict == "risky"


def scheme_of(checker: LegalityChecker) -> Scheme | None:
    scheme = checker.target.precisions[checker.precision].scheme
    return resolve_scheme(scheme) if scheme else None


def precision_levels(checker: LegalityChecker) -> list[PrecisionLevel]:
    """The judge's precision, then each next one."""
    by_name = {checker.precision: PrecisionLevel(checker, scheme_of(checker))}
    while (name := checker.target.precisions[checker.precision].next) and name not in by_name:
        checker = LegalityChecker(checker.target, name)
        by_name[name] = PrecisionLevel(checker, scheme_of(checker))
    return list(by_name.values())
