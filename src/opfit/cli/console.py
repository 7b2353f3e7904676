"""Results to standard output; errors and progress to standard error."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from typing import Self, TextIO

from opfit.report.document import Block, printable
from opfit.report.markdown import render_markdown
from opfit.report.terminal import Terminal

_PIPED_WIDTH = 80
_WIDEST = 100
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 5.0
_LEAST_SECONDS_LEFT = 2
_BAR_WIDTH = 24
_ERASE_LINE = "\r\x1b[K"


class Console:
    def __init__(self, output_format: str = "text") -> None:
        self._format = output_format
        self._redraws = _is_terminal(sys.stderr)
        self._progress_shown = False
        self._last_progress = time.monotonic()
        self._task, self._task_done, self._task_start = "", 0, (0.0, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._erase_progress()

    def show(self, data: object, blocks: Iterable[Block]) -> None:
        """Print a result: `data` as JSON, or `blocks`, which are not even built for JSON."""
        if self._format == "json":
            from opfit.report.json import to_json

            self.write(to_json(data))
        elif self._format == "markdown":
            self.write(render_markdown(blocks))
        else:
            self.write(_terminal(sys.stdout).render(blocks))

    def write(self, text: str) -> None:
        self._erase_progress()
        _write(sys.stdout, text)

    def warn(self, blocks: Iterable[Block]) -> None:
        self._erase_progress()
        _write(sys.stderr, _terminal(sys.stderr).render(blocks, gap=False))

    def progress(self, task: str, done: int, total: int) -> None:
        """One line that is redrawn on a terminal. A log gets a line every few seconds."""
        now = time.monotonic()
        if task != self._task or done < self._task_done:
            self._task, self._task_start = task, (now, done)
        self._task_done = done
        waited = now - self._last_progress
        if waited < (_REDRAW_SECONDS * bool(done) if self._redraws else _LOG_SECONDS):
            return
        self._last_progress = now
        task, count = printable(task), f" {done}/{total}" if total else "..."
        count += self._time_left(now, done, total)
        if not self._redraws:
            _write(sys.stderr, f"{task}{count}\n")
            return
        bar = f" [{'=' * (_BAR_WIDTH * done // total):<{_BAR_WIDTH}}]" if total else ""
        _write(sys.stderr, _ERASE_LINE + f"{task}{bar}{count}"[: _terminal(sys.stderr).width - 1])
        self._progress_shown = True

    def _time_left(self, now: float, done: int, total: int) -> str:
        """Of the current task, at the pace that it has had so far."""
        start, first = self._task_start
        if not first < done < total:
            return ""
        seconds = (now - start) / (done - first) * (total - done)
        if seconds < _LEAST_SECONDS_LEFT:
            return ""
        return f", {seconds:.0f} s left" if seconds < 100 else f", {seconds / 60:.0f} min left"

    def _erase_progress(self) -> None:
        if self._progress_shown:
            _write(sys.stderr, _ERASE_LINE)
            self._progress_shown = False


def discard_output() -> None:
    """After the reader has gone: keep the interpreter's last flush from failing aloud."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _is_terminal(stream: TextIO) -> bool:
    # Windows' old console prints escape codes as text. The terminals that do not, set a variable.
    has_escapes = os.name != "nt" or bool({"WT_SESSION", "TERM", "TERM_PROGRAM"} & {*os.environ})
    return stream.isatty() and has_escapes and os.environ.get("TERM") != "dumb"


def _terminal(stream: TextIO) -> Terminal:
    if not _is_terminal(stream):
        return Terminal(_PIPED_WIDTH)
    columns = os.get_terminal_size(stream.fileno()).columns or _PIPED_WIDTH
    return Terminal(min(columns, _WIDEST), colour=not os.environ.get("NO_COLOR"))


def _write(stream: TextIO, text: str) -> None:
    # What is piped is UTF-8 on any system, as JSON and Markdown must be.
    encoding = stream.encoding if stream.isatty() else "utf-8"
    stream.buffer.write(text.encode(encoding, "backslashreplace"))
    stream.flush()
