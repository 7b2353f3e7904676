"""What `targets` and `ops` say."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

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
from opfit.report.units import counted, some
from opfit.results.targets import OperatorInfo, TargetInfo

ByTarget: TypeAlias = Mapping[str, Sequence[OperatorInfo]]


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
        sources = [(some(users, 1), source) for source, users in sharing.items()]
        yield Facts(sources, "Sources")
    yield Command("Next:", "opfit check model.onnx")


def operator_lists(found: ByTarget, verbose: bool) -> Iterator[Block]:
    if verbose:
        for target, infos in found.items():
            yield from (_detail(info, [target], verbose) for info in infos)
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


def one_operator(found: ByTarget, name: str, verbose: bool) -> Iterator[Block]:
    """The operator on each target. Targets that agree on it share an entry."""
    alike: dict[str, tuple[OperatorInfo, list[str]]] = {}
    for target, infos in found.items():
        for info in infos:
            alike.setdefault(repr(_detail(info, [], verbose)), (info, []))[1].append(target)
    yield from (_detail(info, targets, verbose) for info, targets in alike.values())
    if lacking := [target for target, infos in found.items() if not infos]:
        yield Paragraph([Span("Not in the table", "bad"), f" of {', '.join(lacking)}."])
    urls = {url: None for info, _ in alike.values() for url in info.onnx_urls}
    if urls:
        yield Facts([("ONNX", url) for url in urls])
    yield Command("Next:", f"opfit rewrites {name}")


def search_results(found: ByTarget, search: str, verbose: bool) -> Iterator[Block]:
    """Each sentence that holds the text, with the operators that it is about."""
    if not any(found.values()):
        yield Paragraph(f"No name, limit or note holds {search!r}.")
    for target, infos in found.items():
        about: dict[str, list[str]] = {}
        for info in infos:
            sentences = [*(limit.rule for limit in info.limits), *info.notes]
            hits = [text for text in sentences if search.casefold() in text.casefold()]
            for text in hits or [""]:
                about.setdefault(text, []).append(info.name)
        if about:
            items: list[Text] = [
                [*names(ops, None if verbose else 4), f": {text}" * bool(text)]
                for text, ops in about.items()
            ]
            yield Items(items, Span(target, "strong"))


def _detail(info: OperatorInfo, targets: Sequence[str], verbose: bool) -> Facts:
    rows: list[tuple[str, Text]] = [("precisions", _support(info))]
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
        label = "limit" if limit.verdict == "unsupported" else f"or {limit.verdict}"
        rows.append((label, [limit.rule, source]))
    rows += [("note", note) for note in info.notes]
    rows.append(("source", info.url or info.source))
    return Facts(rows, [Span(info.name, "strong"), f" on {', '.join(targets)}"])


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
