"""Write the operator reference from the target data: python docs/operators/generate.py"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from opfit.results.targets import Limit, OperatorInfo
from opfit.targets.catalog import builtin_names, limit_of, load_target, operator_info
from opfit.targets.schema import Rule, Target
from opfit.targets.vocabulary import ATTRIBUTES, TERMS
from opfit.targets.wording import either

FOLDER = Path(__file__).parent
_NOTICE = "<!-- Written by generate.py from the target data. Do not edit. -->"
_KINDS = {bool: "true or false", int: "whole number", float: "number", str: "text"}


def pages() -> dict[str, str]:
    targets = [load_target(name) for name in builtin_names()]
    blocks = {f"{target.name}.md": _target_page(target) for target in targets}
    blocks |= {"README.md": _index(targets), "properties.md": _properties()}
    return {name: "\n\n".join([_NOTICE, *page]) + "\n" for name, page in blocks.items()}


def _table(columns: list[str], rows: Iterable[list[str]]) -> str:
    """Columns that are empty throughout are left out."""
    body = list(rows)
    used = [any(row[index] for row in body) for index in range(len(columns))]
    lines = [columns, ["---"] * len(columns), *body]
    return "\n".join(f"| {' | '.join(itertools.compress(line, used))} |" for line in lines)


def _index(targets: list[Target]) -> Iterator[str]:
    yield "# Operator reference"
    yield (
        "What each built-in target takes. `opfit ops` shows and searches the same data, and "
        "`opfit ops -t TARGET --examples DIR` writes a small model for each operator, which you "
        "can put through the vendor's compiler to confirm a row."
    )
    yield _table(
        ["target", "what it is", "precisions, the default first"],
        ([f"[{t.name}]({t.name}.md)", t.title, ", ".join(t.precisions)] for t in targets),
    )
    yield (
        "A node that breaks a limit is `unsupported`, unless the limit names another verdict. "
        "A limit is documented by the vendor, unless it is marked as measured or inferred. "
        "[Properties](properties.md) lists what a limit can be about."
    )


def _target_page(target: Target) -> Iterator[str]:
    parent = load_target(target.extends) if target.extends else Target()
    yield f"# {target.name}"
    yield f"{target.title}."
    if target.extends:
        yield f"It extends [{parent.name}]({parent.name}.md). This page has what differs."
    yield "## How opfit reads the vendor's page"
    yield "\n".join(f"- {text}" for text in target.reading if text not in parent.reading)
    sources = [
        source for source in target.sources.values() if source not in parent.sources.values()
    ]
    if sources:
        yield "Sources: " + "; ".join(f"[{source}]({source.url})" for source in sources) + "."
    shared = [_shared(target, rule) for rule in target.require if rule not in parent.require]
    shared += [f"Lifted: {_shared(parent, r)}" for r in parent.require if r not in target.require]
    if target.types != parent.types and not target.type_rows:
        shared.append(f"Data is {either(target.types or ())}, unless an operator has other types.")
    if shared:
        yield "## Limits on many operators"
        yield "\n".join(f"- {text}" for text in shared)
    changed = [key for key, operator in target.ops.items() if operator != parent.ops.get(key)]
    for listed, heading in ((True, "Operators"), (False, "Translated by the importer")):
        if keys := [key for key in changed if target.ops[key].listed == listed]:
            yield f"## {heading}"
            columns = ["operator", "code", "from ONNX", *target.precisions, "limits and notes"]
            yield _table(columns, (_row(target, key) for key in keys))
    if target.type_rows != parent.type_rows:
        yield "## Type rows"
        yield _table(["operators", "input", "kernel", "output", "engines"], _type_rows(target))


def _limit(limit: Limit) -> str:
    marks = [limit.verdict] * (limit.verdict != "unsupported")
    marks += [limit.basis] * (limit.basis != "documented")
    return f"{limit.rule} *({', '.join(marks)})*" if marks else limit.rule


def _shared(target: Target, rule: Rule) -> str:
    text = _limit(limit_of(target, rule))
    for words, labels in (("Only for", rule.only), ("Not for", rule.exempt)):
        if labels:
            text += f" {words} {', '.join(f'`{label}`' for label in labels)}."
    return text


def _row(target: Target, key: str) -> list[str]:
    operator, info = target.ops[key], operator_info(target, key)
    name = info.name + "".join(f" `{tag}`" for tag in info.tags)
    verdicts = [
        f"{verdict} ({info.engines[precision]})" if precision in info.engines else verdict
        for precision, verdict in info.precisions.items()
    ]
    remarks = [_limit(limit_of(target, rule)) for rule in operator.require]
    remarks += [f"Types: {', '.join(operator.types)}."] if operator.types else []
    remarks += [f"Versions {', '.join(map(str, info.versions))}."] if info.versions else []
    remarks += info.notes
    return [name, str(info.code or ""), _origins(info), *verdicts, "<br>".join(remarks)]


def _origins(info: OperatorInfo) -> str:
    links = [f"[{op}]({url})" for op, url in zip(info.onnx, info.onnx_urls)] or list(info.onnx)
    text = ", ".join([*links, *(f"the {idiom} idiom" for idiom in info.idioms)])
    return f"{text}, when {info.when}" if info.when else text


def _type_rows(target: Target) -> Iterator[list[str]]:
    for name, rows in target.type_rows.items():
        keys = ", ".join(key for key, operator in target.ops.items() if operator.rows == name)
        for index, row in enumerate(rows):
            engines = ", ".join(row.engines) or "none"
            yield ["" if index else keys, row.input, row.kernel or "", row.output, engines]


def _properties() -> Iterator[str]:
    yield "# Properties"
    yield "What a rule in [a target file](../writing-a-target.md) can be about."
    yield "## Attributes"
    yield "ONNX's attributes and constant parameters, as the node gives them or else by default."
    yield _table(
        ["value", "properties"],
        (
            [_KINDS[kind], ", ".join(f"`{n}`" for n in sorted(ATTRIBUTES) if ATTRIBUTES[n] is kind)]
            for kind in (int, float, str)
        ),
    )
    yield "## Derived properties"
    yield "One that is true or false is worded here as `equals = true` reads."
    yield _table(
        ["property", "meaning", "value"],
        (
            [f"`{name}`", phrase, ", ".join(kind) if isinstance(kind, tuple) else _KINDS[kind]]
            for name, (phrase, kind) in TERMS.items()
            if name not in ATTRIBUTES
        ),
    )


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8", newline="\n")
