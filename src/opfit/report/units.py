"""Numbers as people read them."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Only all is 100% and only none is 0%, however close the share comes."""
    if share <= 0 or share >= 1:
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def byte_size(count: int | None) -> str:
    return "?" if count is None else _scaled(count, (" B", " kB", " MB", " GB", " TB"))


def duration(milliseconds: float) -> str:
    """Two digits, which is all that an estimate is good for."""
    rounded = float(f"{milliseconds:.2g}")
    if rounded < 0.1:
        return f"{rounded * 1000:g} µs"
    return f"{rounded:g} ms" if rounded < 1000 else f"{rounded / 1000:,g} s"


def work(macs: int) -> str:
    return _scaled(macs, ("", " k", " M", " G", " T"))


def some(
    items: Collection[str], limit: int | None, width: int | None = None, separator: str = ", "
) -> str:
    """The first few, and how many more there are."""
    shown, rest = first_few(items, limit, width)
    return separator.join(shown) + rest


def first_few(
    items: Collection[str], limit: int | None, width: int | None
) -> tuple[list[str], str]:
    """As many items as fit in `width` (but at least one), and words for the others."""
    shown = list(islice(items, limit))
    while True:
        rest = f" +{len(items) - len(shown):,} more" * (len(shown) < len(items))
        if width is None or len(shown) <= 1 or len(", ".join(shown) + rest) <= width:
            return shown, rest
        shown.pop()


def _scaled(amount: float, units: tuple[str, ...]) -> str:
    for unit in units:
        if amount < 999.5 or unit == units[-1]:
            break
        amount /= 1000
    return f"{amount:.3g}{unit}"
