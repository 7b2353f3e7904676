"""Reading option values the way that people write them."""

from __future__ import annotations

import json
import math
import re
from argparse import ArgumentTypeError
from typing import Any

_SEPARATORS = re.compile(r"\s*[,xX\u00d7]\s*|\s+")


def sizes(text: str) -> tuple[int, ...]:
    """1,3,224,224 or 1x3x224x224 or [1, 3, 224, 224]. A scalar has no sizes: []."""
    inner = text.strip().strip("[]()").strip().removesuffix(",")
    parts = _SEPARATORS.split(inner) if inner else []
    if not all(part.isdecimal() for part in parts):
        raise ArgumentTypeError(f"{text!r} is not a list of sizes, such as 1,3,224,224")
    return tuple(map(int, parts))


def shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, given = _named(text, "input=1,3,224,224")
    return name, sizes(given)


def dim(text: str) -> tuple[str, int | tuple[int, ...]]:
    """One size, or several with commas between them."""
    name, given = _named(text, "batch=1")
    several = tuple(map(count, given.strip().strip("[]()").split(",")))
    return name, several if len(several) > 1 else several[0]


def value(text: str) -> tuple[str, Any]:
    """A number, true or false, or a list of them, which may be nested."""
    name, given = _named(text, "sample_rate=16000")
    listed = f"[{given}]" if "," in given and not given.lstrip().startswith("[") else given
    try:
        return name, json.loads(listed.lower())
    except json.JSONDecodeError:
        return name, number(given)


def state(text: str) -> tuple[str, str] | None:
    """None stands for `none`."""
    return None if text.lower() == "none" else _named(text, "next_state=state")


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def number(text: str) -> float:
    """1.5, or a fraction such as 1/255."""
    above, slash, below = text.partition("/")
    try:
        result = float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        result = math.nan
    if math.isnan(result):
        raise ArgumentTypeError(f"{text!r} is not a number")
    return result


def numbers(text: str) -> tuple[float, ...]:
    return tuple(map(number, re.split(r"\s*,\s*|\s+", text.strip().strip("[]()").strip())))


def share(text: str) -> float:
    """0.95 or 95%. A bare number over 1 can only be a percentage."""
    given = number(text.removesuffix("%"))
    fraction = given / 100 if text.endswith("%") or given > 1 else given
    if not 0 <= fraction <= 1:
        raise ArgumentTypeError(f"{text!r} is not a share, such as 0.95 or 95%")
    return fraction


def _named(text: str, example: str) -> tuple[str, str]:
    # From the right: a name may hold any character, and a value holds no equals sign.
    name, _, given = text.rpartition("=")
    if not name:
        raise ArgumentTypeError(f"{text!r} lacks a name; write it as {example}")
    return name, given
