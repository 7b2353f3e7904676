"""How long work says where it is. Only the command line shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is being done, the steps done, and the steps in all (0 if not known)."""


def silent(task: str, done: int, total: int) -> None:
    """Show nothing."""
