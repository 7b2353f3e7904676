"""Decomposing a node until its parts are taken, where any chain will do and none is priced."""

from __future__ import annotations

from collections.abc import Sequence

from opfit.ir.constant_folding import fold
from opfit.ir.graph import Node, Value
from opfit.ir.shape_inference import ShapeError
from opfit.rewrites.base import Declined, Phase, Rewrite, Rewriter, by_operator

EXPANDING_PHASES: tuple[Phase, ...] = ("open", "lower", "layout", "fallback")
"""In the order that their rewrites are tried."""
_MAX_DEPTH = 4


class Expander(Rewriter):
    """Only rewrites that are right for every input are used."""

    def __init__(self, rewrites: Sequence[Rewrite], is_finite: bool) -> None:
        super().__init__()
        self._chain: list[Rewrite] = []
        self._rewrites = by_operator(
            rewrite
            for phase in EXPANDING_PHASES
            for rewrite in rewrites
            if rewrite.phase == phase and rewrite.exactness in ("exact", "rounding")
        )
        self.is_finite = is_finite

    def take(self, node: Node) -> Sequence[Value]:
        """What stands for a node that needs no rewrite. Raises `Declined` for any other."""
        raise NotImplementedError

    def place(self, node: Node) -> Sequence[Value]:
        try:
            return fold(node) or self.take(node)
        except Declined:
            if (parts := self._decomposed(node)) is None:
                raise
            return parts

    def _decomposed(self, node: Node) -> Sequence[Value] | None:
        known: tuple[Rewrite, ...] = (
            *self._rewrites.get(node.op, ()),
            *self._rewrites.get("*", ()),
        )
        for rewrite in known if len(self._chain) < _MAX_DEPTH else ():
            is_safe = self.is_finite or not rewrite.finite_only
            if rewrite in self._chain or not is_safe or not rewrite.takes(node):
                continue
            outer, self.origin = self.origin, node.origin.through(rewrite.name)
            self._chain.append(rewrite)
            try:
                for variant in rewrite.variants(node)[:1]:
                    return rewrite.apply(self, node, variant)
            except (Declined, ShapeError):
                pass
            finally:
                self._chain.pop()
                self.origin = outer
        return None
