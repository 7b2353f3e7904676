"""The lines of a script that stops at the first failure, for sh and for Windows' cmd."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from opfit.shell import quote_for_windows


class Variable(NamedTuple):
    name: str


class Sh:
    suffix, newline = "sh", "\n"
    head: Sequence[str] = ("#!/bin/sh", "set -e", 'cd "$(dirname "$0")"')

    def default(self, variable: Variable, value: str) -> str:
        return f': "${{{variable.name}:={value}}}"'

    def make_folder(self, path: str) -> str:
        return self.run("mkdir", "-p", path)

    def run(self, *words: str | Variable) -> str:
        return " ".join(shlex.quote(w) if isinstance(w, str) else f'"${w.name}"' for w in words)

    def run_python(self, script: str, *words: str | Variable) -> list[str]:
        """A Python program on the path, whose name has no suffix."""
        return [self.run(script, *words)]

    def comment(self, text: str) -> str:
        return f"# {text}"


class Cmd(Sh):
    """A batch file runs from PowerShell too, and no execution policy holds it back."""

    suffix, newline = "cmd", "\r\n"
    head = ("@echo off", "setlocal", 'pushd "%~dp0"')

    def default(self, variable: Variable, value: str) -> str:
        return f'if not defined {variable.name} set "{variable.name}={value}"'

    def make_folder(self, path: str) -> str:
        folder = quote_for_windows(str(PureWindowsPath(path)))
        return f"if not exist {folder} mkdir {folder}"

    def run(self, *words: str | Variable) -> str:
        quoted = (quote_for_windows(w) if isinstance(w, str) else f'"%{w.name}%"' for w in words)
        return f"call {' '.join(quoted)}\nif %errorlevel% neq 0 exit /b 1"

    def run_python(self, script: str, *words: str | Variable) -> list[str]:
        return [
            f'for %%T in ({script}) do set "TOOL=%%~$PATH:T"',
            f"if not defined TOOL (echo {script} is not on the path. 1>&2 & exit /b 1)",
            self.run("python", Variable("TOOL"), *words),
        ]

    def comment(self, text: str) -> str:
        return f"rem {text}"


SH, CMD = Sh(), Cmd()
