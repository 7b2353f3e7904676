"""Blocks as HTML. Whatever is not already `Html` is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import TypeAlias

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


class Html(str):
    """Markup that is safe as it is."""


Content: TypeAlias = str | Iterable["Content"]


def tag(name: str, *content: Content, **attributes: object) -> Html:
    """An element. `name` may carry classes, as in "b.good"; `data_view` means data-view."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = (f' {k.replace("_", "-")}="{escape(str(v))}"' for k, v in attributes.items())
    return Html(f"<{name}{''.join(written)}>{''.join(_escaped(content))}</{name}>")


def inline(text: Text) -> list[str]:
    return [_span(span) for span in spans(text)]


def block(given: Block) -> Html:
    match given:
        case Heading(text):
            return tag("h3", inline(text))
        case Paragraph(text):
            return tag("p", inline(text))
        case Facts(rows, title):
            listed = tag("dl", ((tag("dt", label), tag("dd", inline(t))) for label, t in rows))
            return tag("div", tag("h4", inline(title)) if title else "", listed)
        case Stack(groups):
            return tag("div", map(block, groups))
        case Items(items, title):
            listed = tag("ul", (tag("li", inline(text)) for text in items))
            return tag("div", tag("h4", inline(title)), listed)
        case Outline(lines):
            indented = (tag("li", inline(t), style=f"margin-left:{2 * n}em") for n, t in lines)
            return tag("ul", indented)
        case Table(header, alignment, rows):
            return table(header, alignment, (row(map(inline, cells), alignment) for cells in rows))
        case Command(label, line):
            return tag("p.command", label, " ", tag("code", line))


def table(header: Sequence[str], alignment: str, rows: Iterable[Html]) -> Html:
    head = tag("thead", row(header, alignment, cell="th"))
    return tag("div.scroll", tag("table", head, tag("tbody", rows)))


def row(cells: Iterable[Content], alignment: str, cell: str = "td", **attributes: object) -> Html:
    aligned = (tag(cell + ".right" * (to == ">"), each) for each, to in zip(cells, alignment))
    return tag("tr", aligned, **attributes)


def _span(span: Span) -> str:
    if span.tone == "plain":
        return span.text
    return tag({"name": "code", "dim": "span.dim"}.get(span.tone, f"b.{span.tone}"), span.text)


def _escaped(content: Content) -> Iterator[str]:
    if isinstance(content, str):
        yield content if isinstance(content, Html) else escape(printable(content))
    else:
        for part in content:
            yield from _escaped(part)
