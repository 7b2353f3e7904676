"""Telling the user what went wrong, and the command to try next."""

from __future__ import annotations

import re
from collections.abc import Sequence

from opfit import shell
from opfit.cli.parser import COMMANDS
from opfit.errors import OpfitError
from opfit.report.document import Block, Command, Paragraph, Span

_SUGGESTION = re.compile(r"Did you mean '([^']+)'\?")
BAD_INPUT = (OpfitError, OSError, MemoryError)
"""Any other exception is a fault in opfit."""


def explain(error: Exception, argv: Sequence[str]) -> list[Block]:
    worded = in_words(error)
    if isinstance(error, BAD_INPUT):
        retry = _corrected(worded, argv) or [*(w for w in argv[:1] if w in COMMANDS), "--help"]
    else:
        retry = [*argv, "--verbose"]
    return [
        *problem(worded.cause, worded.next_step),
        Command("Try:", shell.join(["opfit", *retry])),
    ]


def in_words(error: Exception) -> OpfitError:
    match error:
        case OpfitError():
            return error
        case OSError():
            place = f": {str(error.filename)!r}" if error.filename else ""
            next_step = "Check the path, its permissions and the free space on its disk."
            return OpfitError(f"{error.strerror or error}{place}.", next_step)
        case MemoryError():
            return OpfitError("Out of memory.", "Pin smaller shapes, or give fewer samples.")
    return OpfitError(
        f"opfit itself failed: {type(error).__name__}: {error}",
        "Please report it, with the traceback that --verbose shows.",
    )


def problem(cause: str, next_step: str) -> list[Block]:
    return [
        Paragraph([Span("error", "bad"), f": {cause}"]),
        *[Paragraph(next_step)] * bool(next_step),
    ]


def _corrected(error: OpfitError, argv: Sequence[str]) -> list[str] | None:
    """The command line with the misspelt word, which the cause quotes, put right."""
    if not (suggestion := _SUGGESTION.search(error.next_step)):
        return None
    for index, word in reversed(list(enumerate(argv))):
        parts = word.split("=")
        for place, part in enumerate(parts):
            if repr(part) in error.cause and part != suggestion[1]:
                parts[place] = suggestion[1]
                return [*argv[:index], "=".join(parts), *argv[index + 1 :]]
    return None
