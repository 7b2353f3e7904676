"""What `fit` did."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from msgspec import Struct, field

from opfit.results.check import CheckResult
from opfit.results.display import Rendered
from opfit.results.explanation import Explanation
from opfit.results.quantization import Quantization
from opfit.results.verification import Verification

Exactness: TypeAlias = Literal["exact", "rounding", "conditional", "approximate"]
"""Bit for bit; equal over the reals; equal under a stated condition; deliberately different."""


class AppliedRewrite(Struct, frozen=True):
    name: str
    summary: str
    exactness: Exactness
    condition: str | None
    nodes: tuple[str, ...]
    """The user's nodes that it was applied to."""


class HostNodes(Struct, frozen=True):
    """Nodes that stay on the host for one reason."""

    reason: str
    ops: tuple[str, ...]
    nodes: tuple[str, ...]
    """A name for each. The parts of one of the user's nodes share its name."""


class PassRecord(Struct, frozen=True):
    name: str
    changed: bool
    seconds: float
    nodes: int
    """In the graph that it left."""


class Tiling(Struct, frozen=True):
    """A region that runs in tiles."""

    output: str
    size: tuple[int, ...]
    """How much of that tensor one tile gives, in each direction."""
    overlap: float
    """The share of work that is done twice: 0.1 is a tenth more multiply-adds."""
    count: int | None
    """How many tiles the first sample takes. None where that is not known."""


class FitResult(Rendered, frozen=True):
    model: str
    target: str
    precision: str
    """The one that the nodes were checked for."""
    arithmetic: str | None
    """What the device will compute in. None if that is up to the vendor's own quantizer."""
    is_rounded: bool
    """Whether that is known to be narrower than float32."""
    directory: str | None
    """The folder that was written, or None after a failure."""
    failure: str | None
    """Why the answer is no: verification or the accuracy floor failed, or no work was placed."""
    next_step: str
    fits: bool
    """One accelerator stage, at most 1% of the work on the host, at most 25% more work."""
    before: CheckResult
    after: CheckResult
    """The check of the stages as written. `after.placement` has them in the order of the plan."""
    work_growth: float
    """0.1 is a tenth more multiply-adds."""
    rewrites: tuple[AppliedRewrite, ...]
    host_nodes: tuple[HostNodes, ...]
    blamed: tuple[str, ...]
    """Rewrites that changed the outputs, alone or together. The result was made without them."""
    verification: Verification | None
    """Of the exact rewrites. None under `verify=False`."""
    approximation: Verification | None
    """The stages against the original, where approximate rewrites were applied."""
    quantization: Quantization | None
    unquantized: Quantization | None
    """The float stages in `arithmetic`, where the device runs them in a narrower float."""
    warnings: tuple[str, ...]
    passes: tuple[PassRecord, ...]
    explanation: Explanation | None
    """Of the node that `explain` named."""
    kept: tuple[str, ...]
    """The user's own files in the folder that this one replaced, where they now lie."""
    failed_gates: tuple[str, ...] = ()
    options: dict[str, Any] = {}
    """As the folder's config file has them."""
    sha256: dict[str, str] = {}
    """Of the model's file and its files of weights, by name."""
    report: str | None = None
    """The page that was written. A fit that misses the accuracy floor leaves one too."""
    variants: dict[str, FitResult] = field(default_factory=dict)
    """By name, where there are several. The other fields are the main one's, or a failing one's."""
    tiles: tuple[Tiling, ...] = ()
