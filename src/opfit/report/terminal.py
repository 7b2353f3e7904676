"""Blocks as terminal text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple
from unicodedata import combining, east_asian_width

from opfit.report.document import (
    Block,
    Command,
    Facts,
    Heading,
    Items,
    Outline,
    Paragraph,
    Span,
    Stack,
    Table,
    Text,
    Tone,
    printable,
    spans,
)

_SGR: dict[Tone, str] = {
    "strong": "1",
    "dim": "2",
    "name": "36",
    "good": "1;32",
    "caution": "1;33",
    "bad": "1;31",
}
_GAP = "  "
_NARROWEST_COLUMN = 20
_PIECES = re.compile(r" +|--[a-z-]+ [^ ]*[=A-Z][^ ]*|[^ ]+")
"""Spaces and words. An option and its value count as one word."""


class Terminal(NamedTuple):
    width: int = 80
    colour: bool = False

    def render(self, blocks: Iterable[Block], gap: bool = True) -> str:
        texts = ("".join(f"{line}\n" for line in self._lines(block)) for block in blocks)
        return ("\n" if gap else "").join(texts)

    def _lines(self, block: Block) -> Iterator[str]:
        match block:
            case Heading(text):
                bold: Text = [
                    Span(s.text, "strong") if s.tone == "plain" else s for s in spans(text)
                ]
                yield from self._hanging("", bold)
            case Paragraph(text):
                yield from self._hanging("", text)
            case Facts(rows, title):
                if title:
                    yield from self._hanging("", title)
                widths = [max((len(label) for label, _ in rows), default=0), 0]
                for label, text in rows:
                    yield from self._row([Span(label, "dim"), text], widths, "<<")
            case Stack(groups):
                yield from (line for group in groups for line in self._lines(group))
            case Items(items, title):
                yield from self._hanging("", title)
                for text in items:
                    yield from self._hanging(f"{_GAP}- ", text, len(_GAP) + 2)
            case Outline(lines):
                for depth, text in lines:
                    lead = f"{_GAP * (depth + 1)}- "
                    yield from self._hanging(lead, text, len(lead))
            case Table(header, alignment, rows):
                cells = [[Span(title, "dim") for title in header], *rows]
                widths = [max(_width(spans(cell)) for cell in column) for column in zip(*cells)]
                for row in cells:
                    yield from self._row(row, widths, alignment)
            case Command(label, line):
                yield f"{label} {self._paint([Span(printable(line), 'strong')])}"

    def _row(self, cells: Sequence[Text], widths: Sequence[int], alignment: str) -> Iterator[str]:
        fixed = len(cells) - alignment.endswith("<")
        lead = _GAP
        for cell, width, align in zip(cells[:fixed], widths, alignment):
            painted, padding = self._paint(spans(cell)), " " * (width - _width(spans(cell)))
            lead += (painted + padding if align == "<" else padding + painted) + _GAP
        indent = sum(widths[:fixed]) + len(_GAP) * (fixed + 1)
        return self._hanging(lead, cells[-1] if fixed < len(cells) else "", indent)

    def _hanging(self, lead: str, text: Text, indent: int = 0) -> Iterator[str]:
        """Text that is wrapped beside a lead of the width `indent`."""
        for line in _wrap(spans(text), max(self.width - indent, _NARROWEST_COLUMN)):
            yield (lead + self._paint(line)).rstrip()
            lead = " " * indent

    def _paint(self, line: Sequence[Span]) -> str:
        painted = ""
        for tone, run in groupby(line, lambda span: span.tone):
            text = "".join(span.text for span in run)
            painted += f"\x1b[{_SGR[tone]}m{text}\x1b[0m" if self.colour and tone in _SGR else text
        return painted


def _wrap(text: Sequence[Span], width: int) -> Iterator[list[Span]]:
    """Lines that break only at spaces, so that a long name or address can be copied whole."""
    line: list[Span] = []
    for space, word in _words(text):
        if line and _width([*line, *space, *word]) > width:
            yield line
            line, space = [], []
        line += [*space, *word]
    yield line


def _words(text: Sequence[Span]) -> Iterator[tuple[list[Span], list[Span]]]:
    """Each word with the space before it. A word may change tone midway."""
    pieces = (Span(piece, span.tone) for span in text for piece in _PIECES.findall(span.text))
    space: list[Span] = []
    for is_space, run in groupby(pieces, lambda piece: piece.text.startswith(" ")):
        if is_space:
            space = list(run)
        else:
            yield space, list(run)


def _width(line: Sequence[Span]) -> int:
    text = "".join(span.text for span in line)
    if text.isascii():
        return len(text)
    return sum(0 if combining(char) else 1 + (east_asian_width(char) in "WF") for char in text)
