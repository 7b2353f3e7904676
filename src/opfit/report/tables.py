"""What `targets` and `ops` say."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

from opfit.report.document import (
    Block,
    Command,
    Facts,
    Heading,
    Items,
    Paragraph,
    Span,
    Table,
    Text,
    joined,
    names,
)
from opfit.report.figures import TONES
from opfit.report.units import counted
from opfit.results.targets import OperatorInfo, TargetInfo

ByTarget: TypeAlias = Mapping[str, Sequence[OperatorInfo]]
Rows: TypeAlias = list[tuple[str, Text]]
_Content = TypeVar("_Content")


def target_list(targets: Sequence[TargetInfo], verbose: bool) -> Iterator[Block]:
    rows = [(Span(t.name, "name"), f"{t.operators}", f"{t.opset}", _precisions(t)) for t in targets]
    yield Table(("target", "operators", "opset", "precisions, the default first"), "<>><", rows)
    if verbose:
        for t in targets:
            about = [("source", t.source), ("revision", t.revision), ("address", t.url)]
            yield Facts(about, [Span(t.name, "name"), f": {t.title}"])
    else:
        sharing: dict[str, list[str]] = {}
        for t in targets:
            sharing.setdefault(f"{t.source} ({t.revision})", []).append(t.name)
        yield Items(
            [[*names(users), f": {source}"] for source, users in sharing.items()], "Sources"
        )
    yield Command("Next:", "opfit check model.onnx")


def operator_lists(found: ByTarget, verbose: bool) -> Iterator[Block]:
    if verbose:
        for target, infos in found.items():
            yield from (Facts(_about(info, verbose), _title(info.name, [target])) for info in infos)
    elif len(found) > 1:
        for target, infos in found.items():
            yield Heading(f"{target}: {counted(len(infos), 'operator')}")
            yield Paragraph(", ".join(info.name for info in infos))
    else:
        for target, infos in found.items():
            yield Heading(f"{target}: {counted(len(infos), 'operator')}")
            rows = [(info.name, f"{len(info.limits) or ''}", _support(info)) for info in infos]
            yield Table(("operator", "limits", "precisions"), "<><", rows)
    yield Command("Next:", "opfit ops Conv")


def one_operator(found: ByTarget, verbose: bool) -> Iterator[Block]:
    """The operator on each target. Where a vendor's targets differ, only the difference."""
    infos = [info for infos in found.values() for info in infos]
    variants: dict[tuple[str, str], list[tuple[Rows, list[str]]]] = {}
    for info in infos:
        _share(variants.setdefault((info.name, info.url), []), _about(info, verbose), info.target)
    for (name, _), ((base, first), *others) in variants.items():
        yield Facts(base, _title(name, first))
        for rows, targets in others:
            changes = [row for row in rows if row not in base]
            changes += [("lifted", text) for label, text in base if _is_lifted(label, text, rows)]
            yield Facts(changes, [*_title(name, targets), f": as on {first[0]}, but"])
    if lacking := [target for target, infos in found.items() if not infos]:
        yield Paragraph([Span("Not in the table", "bad"), f" of {', '.join(lacking)}."])
    if urls := {url: None for info in infos for url in info.onnx_urls}:
        yield Items(list(urls), "In ONNX")
    if ops := [op for info in infos for op in info.onnx if op.isidentifier()]:
        yield Command("Next:", f"opfit rewrites {ops[0]}")


def search_results(found: ByTarget, search: str, verbose: bool) -> Iterator[Block]:
    """Each sentence that holds the text, with the operators that it is about."""
    shared: list[tuple[list[Text], list[str]]] = []
    for target, infos in found.items():
        about: dict[str, list[str]] = {}
        for info in infos:
            sentences = [*(limit.rule for limit in info.limits), *info.notes]
            hits = [text for text in sentences if search.casefold() in text.casefold()]
            for text in hits or [""]:
                about.setdefault(text, []).append(info.name)
        items: list[Text] = [
            [*names(ops, None if verbose else 6), f": {text}" * bool(text)]
            for text, ops in about.items()
        ]
        if items:
            _share(shared, items, target)
    yield from (Items(items, Span(", ".join(targets), "strong")) for items, targets in shared)
    if not shared:
        yield Paragraph(f"No name, limit or note holds {search!r}.")


def _share(entries: list[tuple[_Content, list[str]]], content: _Content, target: str) -> None:
    """Add an entry for a target, or add the target to an entry that says the same."""
    for known, targets in entries:
        if known == content:
            targets.append(target)
            return
    entries.append((content, [target]))


def _is_lifted(label: str, text: Text, rows: Rows) -> bool:
    return label.startswith(("limit", "else")) and (label, text) not in rows


def _title(name: str, targets: Sequence[str]) -> list[str | Span]:
    return [Span(name, "strong"), f" on {', '.join(targets)}"]


def _about(info: OperatorInfo, verbose: bool) -> Rows:
    rows: Rows = [("precisions", _support(info))]
    taken_from = ", ".join([*info.onnx, *(f"the idiom {name}" for name in info.idioms)])
    if taken_from != info.name or info.when:
        rows.append(
            ("from", (taken_from or "no ONNX graph") + f" when {info.when}" * bool(info.when))
        )
    if not info.listed:
        rows.append(("note", "Not on the vendor's page, but the importer translates it."))
    if info.types:
        rows.append(("types", ", ".join(info.types)))
    for row in info.rows:
        kernel = f" with {row.kernel}" if row.kernel else ""
        rows.append(("types", f"{row.input}{kernel} to {row.output} on {', '.join(row.engines)}"))
    if info.versions:
        rows.append(("versions", ", ".join(map(str, info.versions))))
    for limit in info.limits:
        source = Span(f" {limit.source}, {limit.basis}." * verbose, "dim")
        label = "limit" if limit.verdict == "unsupported" else f"else {limit.verdict}"
        rows.append((label, [limit.rule, source]))
    rows += [("note", note) for note in info.notes]
    rows.append(("source", info.url or info.source))
    return rows


def _support(info: OperatorInfo) -> Text:
    """The precisions, grouped by verdict and engine."""
    groups: dict[tuple[Span, str | None], list[str]] = {}
    for precision, verdict in info.precisions.items():
        key = Span(verdict, TONES[verdict]), info.engines.get(precision)
        groups.setdefault(key, []).append(precision)
    return joined(
        (
            [f"{', '.join(precisions)} ", verdict, f" on {engine}" if engine else ""]
            for (verdict, engine), precisions in groups.items()
        ),
        "; ",
    )


def _precisions(target: TargetInfo) -> str:
    return ", ".join(dict.fromkeys([target.default_precision, *target.precisions]))
