"""A summary as blocks of text, so that the terminal and Markdown say the same thing.

Every string here is literal. Only a renderer adds markup, so a name from a model stays text.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from opfit.report.units import first_few

Tone: TypeAlias = Literal["plain", "strong", "dim", "name", "good", "caution", "bad"]


class Span(NamedTuple):
    text: str
    tone: Tone = "plain"


Text: TypeAlias = str | Span | list[str | Span]


class Heading(NamedTuple):
    text: Text


class Paragraph(NamedTuple):
    text: Text


class Facts(NamedTuple):
    """Labelled lines, under a title if there is one."""

    rows: Sequence[tuple[str, Text]]
    title: Text = ""


class Items(NamedTuple):
    items: Sequence[Text]
    title: Text


class Outline(NamedTuple):
    """The lines of a tree, each with its depth."""

    lines: Sequence[tuple[int, Text]]


class Table(NamedTuple):
    """`alignment` has < or > for each column. The last column wraps if it is aligned left."""

    header: Sequence[str]
    alignment: str
    rows: Sequence[Sequence[Text]]


class Command(NamedTuple):
    """Something to paste into a shell, and so never wrapped."""

    label: str
    line: str


class Stack(NamedTuple):
    """Groups that a terminal prints with no blank line between them."""

    groups: Sequence[Facts]


Block: TypeAlias = Heading | Paragraph | Facts | Stack | Items | Outline | Table | Command


def names(
    items: Collection[str], limit: int | None = None, width: int | None = None
) -> list[str | Span]:
    """The first few names, and how many more there are."""
    shown, rest = first_few(items, limit, width)
    return [*joined([Span(name, "name")] for name in shown), rest] if shown else []


def joined(texts: Iterable[Sequence[str | Span]], separator: str = ", ") -> list[str | Span]:
    return [piece for text in texts for piece in (separator, *text)][1:]


def spans(text: Text) -> list[Span]:
    """The pieces of a text, with whatever does not print spelled as an escape."""
    pieces = text if isinstance(text, list) else [text]
    toned = (Span(piece) if isinstance(piece, str) else piece for piece in pieces)
    return [Span(printable(span.text), span.tone) for span in toned if span.text]


def plain(text: Text) -> str:
    return "".join(span.text for span in spans(text))


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
