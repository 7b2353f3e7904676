"""What `check` found."""

from __future__ import annotations

from msgspec import Struct

from opfit.results.display import Rendered, Summarized
from opfit.results.estimate import Estimate
from opfit.results.explanation import DeadEnd, Explanation
from opfit.results.placement import Placement, Verdict

WORST_FIRST: tuple[Verdict, ...] = ("unsupported", "wrong", "unknown", "risky", "slow", "ok")
OBSTACLES: frozenset[Verdict] = frozenset({"unsupported", "wrong"})
"""The verdicts that keep a node off the accelerator."""


class BrokenRule(Struct, frozen=True):
    """One rule that one node breaks."""

    code: str
    """Stays the same from release to release, where the sentence may not."""
    rule: str
    seen: str
    verdict: Verdict
    source: str
    basis: str
    """Whether the rule is documented, measured or inferred."""


class Finding(Struct, frozen=True):
    """A node whose verdict is not `ok`."""

    node: str
    op: str
    verdict: Verdict
    reason: str
    rules: tuple[BrokenRule, ...]
    vendor_op: str | None
    engine: str | None
    inside: str | None
    """The top-level node whose subgraph holds this one."""


class Cause(Summarized, frozen=True):
    """One rule, with every node that breaks it."""

    code: str
    rule: str
    verdict: Verdict
    source: str
    url: str | None
    basis: str
    ops: tuple[str, ...]
    seen: tuple[str, ...]
    """The distinct values seen."""
    findings: tuple[int, ...]
    """Positions in `CheckResult.findings`."""
    cures: tuple[str, ...] | None
    """The rewrites by which `fit` cures its nodes. None where no cure was looked for."""
    cured_ops: tuple[str, ...]
    """The operators of the nodes that are cured."""


class CheckResult(Rendered, frozen=True):
    """One model on one target."""

    model: str
    target: str
    precision: str
    node_count: int
    """The nodes in the file, before constants are folded."""
    open_inputs: dict[str, tuple[int | str | None, ...] | None]
    """The inputs that are not pinned, with what is known of their shapes."""
    placement: Placement
    verdicts: dict[Verdict, int]
    """How many nodes have each verdict, worst first."""
    causes: tuple[Cause, ...]
    """Worst first, then most nodes first."""
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    """Remarks that change no verdict."""
    estimate: Estimate | None = None
    """None for a target with no device, and where some work has open sizes."""
    states: dict[str, str] = {}
    """The outputs that feed an input on the next step, each with that input."""
    explanation: Explanation | None = None
    """Of the node that `explain` named."""
    cures: dict[str, tuple[str, ...]] = {}
    """For each finding whose cure was looked for, by its node: the rewrites that `fit` applies."""
    dead_ends: tuple[DeadEnd, ...] = ()
    """What `fit` tries in vain, where cures were looked for."""

    @property
    def obstacles(self) -> int:
        """How many nodes are unsupported or wrong."""
        return sum(self.verdicts.get(verdict, 0) for verdict in OBSTACLES)
