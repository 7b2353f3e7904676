"""The precisions that a layer can be raised through, and where it is still legal."""

from __future__ import annotations

from dataclasses import dataclass

from opfit.graph.ir import Node
from opfit.quantize.layers import Layer
from opfit.targets.judge import Judge
from opfit.targets.schemes import Scheme, resolve_scheme


@dataclass(frozen=True, slots=True)
class Rung:
    judge: Judge
    scheme: Scheme | None
    """None for float32."""

    @property
    def precision(self) -> str:
        return self.judge.precision

    @property
    def activation_bits(self) -> int:
        return self.scheme.activations.bits if self.scheme else 32

    def factor_bits(self, layer: Layer) -> int:
        """Of a product's weights, or of its second activation."""
        return self.scheme.weights.bits if self.scheme and layer.weighted else self.activation_bits

    def takes(self, node: Node) -> bool:
        """A node that is slow, but not for its engine, drops to a lower precision on the device."""
        found = self.judge.assess(node)
        return found.verdict in ("ok", "risky") or (found.verdict == "slow" and found.slowdown > 1)

    def is_risky(self, node: Node) -> bool:
        return self.judge.assess(node).verdict == "risky"


def scheme_of(judge: Judge) -> Scheme | None:
    scheme = judge.target.precisions[judge.precision].scheme
    return resolve_scheme(scheme) if scheme else None


def ladder_from(judge: Judge) -> list[Rung]:
    """The judge's precision, then each next one."""
    rungs = {judge.precision: Rung(judge, scheme_of(judge))}
    while (name := judge.target.precisions[judge.precision].next) and name not in rungs:
        judge = Judge(judge.target, name)
        rungs[name] = Rung(judge, scheme_of(judge))
    return list(rungs.values())
