"""The one error that bad input raises."""

from __future__ import annotations

from collections.abc import Iterable


class OpfitError(Exception):
    """Bad input or usage: what is wrong, and what to do next."""

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause} {self.next_step}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """The next step after a misspelling: the nearest choice, or else the first few."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    if close := difflib.get_close_matches(word.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    names = [repr(choice) for choice in by_folded.values()]
    if not names:
        return "Leave it out: there is nothing to choose from."
    return f"Choose from {', '.join(names[:12])}{', ...' * (len(names) > 12)}."
