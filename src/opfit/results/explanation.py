"""What `--explain` tells of one node."""

from __future__ import annotations

from typing import Literal, TypeAlias

from msgspec import Struct

from opfit.results.placement import Device

AttemptOutcome: TypeAlias = Literal["chosen", "beaten", "pruned", "declined", "fault"]
"""Beaten: it works, but another is cheaper. Pruned: it was given up for its cost or its work.
Declined: it does not apply, or leads to a node that cannot be placed. Fault: it has a bug."""


class Attempt(Struct):
    """One rewrite, tried on the node or on one that an earlier rewrite made."""

    rewrite: str
    op: str
    outcome: AttemptOutcome
    detail: str
    """The cost, or the reason."""
    attempts: list[Attempt]
    """Those for the nodes that it made."""


class DeadEnd(Struct, frozen=True):
    """Like nodes that no chain of rewrites gets onto the accelerator."""

    nodes: tuple[str, ...]
    attempts: tuple[Attempt, ...]
    """For the first of them."""


class Explanation(Struct, frozen=True):
    node: str
    op: str
    devices: tuple[Device, ...]
    """Where the nodes that came from it run. Empty if it left none."""
    reasons: tuple[str, ...]
    """Why any of them are on the host."""
    rewrites: tuple[str, ...]
    """Those that were applied to it, whole-graph passes included."""
    attempts: tuple[Attempt, ...]
