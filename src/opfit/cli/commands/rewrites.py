"""`opfit rewrites`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence

from msgspec import Struct

from opfit.cli.console import Console
from opfit.cli.status import Status
from opfit.errors import OpfitError, suggest
from opfit.ir.schemas import schema
from opfit.pipeline.passes import PASSES
from opfit.quantize.config import ROUNDING_STEPS
from opfit.report.document import Block, Command, Facts, Items, Paragraph, Span, Text, names
from opfit.report.units import some
from opfit.rewrites import catalogue

_EXACTNESS = {
    "exact": "bit for bit",
    "rounding": "equal but for rounding",
    "conditional": "equal under a condition",
    "approximate": "changes values; only with --approximate",
    "quantizing": "chooses how the quantized stage is rounded",
}


class _Entry(Struct, frozen=True):
    name: str
    summary: str
    exactness: str
    condition: str | None
    ops: tuple[str, ...] = ()
    examples: tuple[str, ...] = ()


def execute(options: Namespace, console: Console) -> Status:
    entries = [
        _Entry(r.name, r.summary, r.exactness, r.condition, tuple(sorted(r.ops)), r.examples)
        for r in catalogue()
    ]
    entries += [_Entry(each.name, each.summary, each.exactness, each.condition) for each in PASSES]
    entries += [
        _Entry(name, summary, "quantizing", None) for name, summary in ROUNDING_STEPS.items()
    ]
    if options.name:
        entries = _matching(entries, options.name)
    in_full = options.verbose or len(entries) == 1
    console.show(entries, map(_detail, entries) if in_full else _listing(entries))
    return Status.DONE


def _matching(entries: Sequence[_Entry], given: str) -> list[_Entry]:
    """The rewrite of that name, or else the rewrites of that operator."""
    wanted = given.casefold().replace("_", "-")
    found = [entry for entry in entries if entry.name == wanted]
    found = found or [entry for entry in entries if wanted in map(str.casefold, entry.ops)]
    if not found and not schema(given):
        known = [name for entry in entries for name in (entry.name, *entry.ops)]
        raise OpfitError(f"There is no rewrite or operator {given!r}.", suggest(given, known))
    return found


def _listing(entries: Sequence[_Entry]) -> Iterator[Block]:
    for exactness, meaning in _EXACTNESS.items():
        alike = (entry for entry in entries if entry.exactness == exactness)
        items: list[Text] = [[Span(entry.name, "name"), f": {entry.summary}"] for entry in alike]
        if items:
            yield Items(items, [Span(exactness, "strong"), f": {meaning}"])
    if entries:
        yield Command("Next:", f"opfit rewrites {entries[0].name}")
    else:
        yield Paragraph("No rewrite starts from that operator.")


def _detail(entry: _Entry) -> Block:
    rows: list[tuple[str, Text]] = [
        ("operators", some(entry.ops, 12)),
        ("exactness", _EXACTNESS[entry.exactness]),
        ("condition", entry.condition or ""),
        *(("example", names([" ".join(example.split())])) for example in entry.examples),
        ("turn off", names([f"--skip {entry.name}"])),
    ]
    title: Text = [Span(entry.name, "strong"), f": {entry.summary}"]
    return Facts([(label, text) for label, text in rows if text], title)
