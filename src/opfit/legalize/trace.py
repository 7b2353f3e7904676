"""The record of what the drivers tried: in full for one node on request, and every fault."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from opfit.ir.graph import Node
from opfit.ir.opsets import NotInOpset
from opfit.ir.shape_inference import ShapeError
from opfit.legalize.transaction import Pruned
from opfit.results.explanation import Attempt, AttemptOutcome
from opfit.rewrites.base import Declined

DEAD_ENDS = (Declined, NotInOpset, Pruned, ShapeError)
"""What ends one attempt and not the run. A `ShapeError` is a fault in the rewrite."""
KEEP = "keep as it is"


@dataclass(slots=True)
class Trace:
    explained: str | None = None
    """The name of the user's node whose attempts to record."""
    attempts: list[Attempt] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    """The rewrites that built a meaningless node, each with the error."""
    refusals: dict[str, list[Attempt]] = field(default_factory=dict)
    """What was tried for each node that no chain places, by name. Like nodes share one list."""
    _open: list[Attempt] | None = None

    @property
    def is_recording(self) -> bool:
        return self._open is not None

    def follows(self, node: Node) -> bool:
        return self.explained is not None and self.explained in node.origin.nodes

    @contextmanager
    def recording(self, into: list[Attempt] | None) -> Iterator[None]:
        outer, self._open = self._open, into
        try:
            yield
        finally:
            self._open = outer

    def add(
        self,
        name: str,
        node: Node,
        outcome: AttemptOutcome,
        detail: str = "",
        steps: list[Attempt] | None = None,
    ) -> Attempt:
        attempt = Attempt(name, node.op, outcome, detail, steps or [])
        if self._open is not None:
            self._open.append(attempt)
        return attempt

    def dead_end(
        self, name: str, node: Node, error: Exception, steps: list[Attempt] | None = None
    ) -> None:
        outcome: AttemptOutcome = "pruned" if isinstance(error, Pruned) else "declined"
        if isinstance(error, ShapeError):
            outcome, self.faults[name] = "fault", f"on {node.op}, {error}"
        if self._open is not None:
            self.add(name, node, outcome, str(error), steps)
