"""What `generate` made."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct


class Generation(Struct, frozen=True):
    tokens: tuple[int, ...]
    """The new ones, with the stop token if one came."""
    text: str | None
    """None if the folder has no tokenizer."""
    prompt_tokens: int
    ended_by: Literal["stop token", "max tokens", "context"]
    quantized: bool
    format: int = 1
