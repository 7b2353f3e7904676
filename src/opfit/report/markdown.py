"""Blocks as GitHub-flavoured Markdown, for a pull request comment."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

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
    printable,
    spans,
)

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_MENTION = re.compile(r"@(?=\w)")


def render_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join("\n".join(_lines(block)) for block in blocks) + "\n"


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Heading(text):
            yield f"### {_inline(text)}"
        case Paragraph(text):
            yield _inline(text)
        case Facts(rows, title):
            if title:
                yield _inline(title)
            yield from (f"- {_inline(f'{label}: ' * bool(label))}{_inline(t)}" for label, t in rows)
        case Stack(groups):
            yield render_markdown(groups).rstrip()
        case Items(items, title):
            yield _inline(title)
            yield from (f"- {_inline(text)}" for text in items)
        case Outline(lines):
            yield from (f"{'  ' * depth}- {_inline(text)}" for depth, text in lines)
        case Table(header, alignment, rows):
            yield _row(header)
            yield f"|{'|'.join(':--' if align == '<' else '--:' for align in alignment)}|"
            yield from map(_row, rows)
        case Command(label, line):
            yield f"{label} {_code(printable(line))}"


def _row(cells: Iterable[Text]) -> str:
    return f"| {' | '.join(_inline(cell, in_table=True) for cell in cells)} |"


def _inline(text: Text, in_table: bool = False) -> str:
    return "".join(_span(span, in_table) for span in spans(text))


def _span(span: Span, in_table: bool) -> str:
    if span.tone == "name":
        # A table is split at its bars before code is recognized.
        return _code(span.text.replace("|", r"\|") if in_table else span.text)
    # A backslash does not stop a mention from notifying somebody; a word joiner does.
    text = _MENTION.sub("@&#8288;", _MARKUP.sub(r"\\\g<0>", span.text))
    return text if span.tone in ("plain", "dim") else f"**{text}**"


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}"
