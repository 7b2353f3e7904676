"""Where a model's nodes run."""

from __future__ import annotations

from typing import Literal, TypeAlias

from msgspec import Struct

from opfit.results.display import Summarized

Device: TypeAlias = Literal["host", "accelerator"]
Verdict: TypeAlias = Literal["ok", "slow", "risky", "unknown", "wrong", "unsupported"]
FOR_WEIGHTS = "It dequantizes weights for another node on the host."
"""The reason for a host node that has none of its own."""


class StageSummary(Struct, frozen=True):
    """One stage. Bytes are None where a shape is open."""

    device: Device
    nodes: int
    macs: int
    input_bytes: int | None
    output_bytes: int | None


class NodeRecord(Struct, frozen=True):
    """One node, for pictures and look-ups."""

    name: str
    op: str
    stage: int
    verdict: Verdict
    engine: str | None
    macs: int
    producers: tuple[int, ...]
    """Positions in `Placement.nodes`."""
    signature: str
    """Input and output types and shapes, for display."""
    origins: tuple[str, ...] = ()
    rewrites: tuple[str, ...] = ()
    tensor: str = ""
    """Its first output. No other node has that, while the parts of one node share its name."""
    host_reason: str | None = None
    """Why it is in a host stage, if it is."""


class Placement(Summarized, frozen=True):
    """How a model breaks into stages on a target. `macs` counts multiply-adds."""

    stages: tuple[StageSummary, ...]
    accelerator_stages: int
    macs: int
    share: float | None
    """The accelerator's share of the multiply-adds, or of the nodes in a model that has none.

    None where that hangs on sizes that are open, and that no sample has shown.
    """
    share_by_engine: dict[str, float]
    border_bytes: int | None
    """What goes into and out of the accelerator stages."""
    estimated: bool
    """Some work has open sizes, which count as 1, so each `macs` is only a lower bound."""
    nodes: tuple[NodeRecord, ...]
