"""Command lines that can be pasted into the user's shell."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable

_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")
_LIVE_IN_POWERSHELL = re.compile("[`\u201c-\u201e]|\\$(?=[\\w({$?^:])")


def quote(word: str) -> str:
    # Git Bash and its like set SHELL, which cmd and PowerShell do not.
    is_posix = os.name != "nt" or "SHELL" in os.environ
    return shlex.quote(word) if is_posix else quote_for_windows(word)


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def quote_for_windows(word: str) -> str:
    """For both cmd and PowerShell, since a program cannot tell which of them started it.

    A word with a `$name`, a backtick or a `%name%` has no spelling that both read alike. It comes
    out right in the shell that would have expanded it, and as harmless text in the other.
    """
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    inner = _LIVE_IN_POWERSHELL.sub(r"`\g<0>", word).replace('"', '""')
    if inner.count("%") > 1:
        inner = inner.replace("%", '"^%"')
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", inner) + '"'
