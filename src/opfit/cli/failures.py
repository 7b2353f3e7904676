"""Telling the user what went wrong, and the command to try next."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from opfit.cli.parser import COMMANDS
from opfit.errors import OpfitError
from opfit.report.document import Block, Command, Paragraph, Span

_SUGGESTION = re.compile(r"Did you mean '([^']+)'\?")


def explain(error: Exception, argv: Sequence[str]) -> list[Block]:
    retry = [*(word for word in argv[:1] if word in COMMANDS), "--help"]
    match error:
        case OpfitError(cause=cause, next_step=next_step):
            retry = _corrected(error, argv) or retry
        case OSError():
            place = f": {str(error.filename)!r}" if error.filename else ""
            cause = f"{error.strerror or error}{place}."
            next_step = "Check the path, its permissions and the free space on its disk."
        case MemoryError():
            cause, next_step = "Out of memory.", "Pin smaller shapes, or give fewer samples."
        case _:
            cause = f"opfit itself failed: {type(error).__name__}: {error}"
            next_step = "Please report it, with the traceback that --verbose shows."
            retry = [*argv, "--verbose"]
    return [problem(cause, next_step), Command("Try:", shlex.join(["opfit", *retry]))]


def problem(cause: str, next_step: str) -> Block:
    return Paragraph([Span("error", "bad"), f": {cause} {next_step}"])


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
