"""Finding and loading targets, and listing what they take. Built-in ones need no numpy or onnx."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import TypeAlias

import msgspec

from opfit.errors import OpfitError, suggest
from opfit.results.targets import Limit, OperatorInfo, TargetInfo
from opfit.targets.files import DATA, Table, credited, merged, mistake, read_table
from opfit.targets.schema import PAGE, Rule, Target, worst
from opfit.targets.support import support
from opfit.targets.wording import conditions, sentence

TargetLike: TypeAlias = str | os.PathLike[str] | Target

_BUILTIN = tuple(sorted(path.stem for path in DATA.glob("*.toml") if path.stem != "schemes"))


def builtin_names() -> tuple[str, ...]:
    return _BUILTIN


def load_target(given: TargetLike) -> Target:
    """A built-in target by name, in any letter case, or the target in a TOML file."""
    if isinstance(given, Target):
        return given
    name = os.fspath(given)
    if name.casefold() in _BUILTIN:
        return _builtin(name.casefold())
    if not _is_file(name):
        raise OpfitError(f"There is no target {name!r}.", suggest(name, _BUILTIN))
    return _from_file(Path(name), ())[1]


def _is_file(name: str) -> bool:
    return name.casefold().endswith(".toml") or os.path.isfile(name)  # noqa: PTH113 (never raises)


@cache
def _builtin_table(name: str) -> Table:
    path = DATA / f"{name}.toml"
    table = read_table(path)
    base = _builtin_table(table["extends"]) if "extends" in table else {}
    return merged(base, table | {"name": name}, path)


@cache
def _builtin(name: str) -> Target:
    return msgspec.convert(_builtin_table(name), Target)


def _from_file(path: Path, extended_by: tuple[Path, ...]) -> tuple[Table, Target]:
    from opfit.targets import validation  # Late: it imports onnx.

    table = read_table(path)
    parent = validation.parsed(table, path).extends
    base = _base(parent, path, (*extended_by, path.resolve()))
    table["ops"] = {
        key.removeprefix(base.get("prefix", "")): op for key, op in table.get("ops", {}).items()
    }
    own = validation.parsed(table, path)
    defaults: Table = {"name": path.stem, "title": own.name or path.stem}
    if "opset" in table:
        defaults["max_opset"] = own.opset
    if parent is None:
        precisions = table.get("precisions") or {"fp32": {}}
        base = {"precisions": precisions, "default_precision": next(iter(precisions))}
        base["sources"] = {PAGE: {"title": path.name}}
    elif PAGE not in own.sources:
        base = merged(base, {"sources": {path.name: {"title": path.name}}}, path)
        table = credited(table, path.name)
    table = merged(base, defaults | table, path)
    target = validation.parsed(table, path)
    handoffs = set(filter(None, (_builtin(name).handoff for name in _BUILTIN)))
    validation.Validator(target, path, sorted(handoffs)).check(own)
    return table, target


def _base(parent: str | None, path: Path, chain: tuple[Path, ...]) -> Table:
    if parent is None:
        return {}
    if parent.casefold() in _BUILTIN:
        return _builtin_table(parent.casefold())
    if not parent.casefold().endswith(".toml"):
        raise mistake(path, "extends", f"there is no target {parent!r}", suggest(parent, _BUILTIN))
    file = path.parent / parent
    if not os.path.isfile(file):  # noqa: PTH113 (never raises)
        next_step = "Give its path from the folder of this file."
        raise mistake(path, "extends", f"there is no file {parent!r}", next_step)
    if file.resolve() in chain:
        raise mistake(path, "extends", "the files extend each other", "Break the circle.")
    return _from_file(file, chain)[0]


def describe_targets() -> list[TargetInfo]:
    return [describe(_builtin(name)) for name in _BUILTIN]


def describe(target: Target) -> TargetInfo:
    page = target.sources[PAGE]
    return TargetInfo(
        name=target.name,
        title=target.title,
        extends=target.extends,
        opset=target.opset,
        default_precision=target.default_precision,
        precisions=tuple(target.precisions),
        operators=sum(operator.listed for operator in target.ops.values()),
        source=page.title,
        url=page.url,
        revision=page.revision,
    )


def operators(
    target: TargetLike, name: str | None = None, search: str | None = None
) -> list[OperatorInfo]:
    """The operators on the vendor's page, or those with a name or a text.

    `name` is the vendor's or ONNX's. It and `search` also find what the importer only translates.
    """
    target = load_target(target)
    keys = [key for key, operator in target.ops.items() if operator.listed or name or search]
    if name:
        keys = [key for key in keys if name.casefold() in map(str.casefold, names(target, key))]
    found = [operator_info(target, key) for key in keys]
    return [info for info in found if not search or search.casefold() in _text(info).casefold()]


def names(target: Target, key: str) -> list[str]:
    """What one of a target's operators goes by."""
    onnx = [name.rpartition("::")[2] for name in target.onnx_names(key)]
    return [key, target.prefix + key, *onnx, *target.ops[key].idioms]


def _text(info: OperatorInfo) -> str:
    rules = (limit.rule for limit in info.limits)
    return "\n".join([info.name, *info.onnx, *info.idioms, info.when, *rules, *info.notes])


def limit_of(target: Target, rule: Rule) -> Limit:
    return Limit(sentence(rule), rule.verdict, str(target.sources[rule.source]), rule.basis)


def operator_info(target: Target, key: str) -> OperatorInfo:
    operator, onnx = target.ops[key], target.onnx_names(key)
    types = target.types_of(key) or ()
    rows = target.type_rows[operator.rows] if operator.rows else ()
    is_logic = {row.input for row in rows} == {target.bool_row}
    supports = {name: support(target, key, name, is_logic) for name in target.precisions}
    verdicts = {name: worst(x.verdict for x in found.limits) for name, found in supports.items()}
    for name, precision in target.precisions.items():
        if "float" in types and precision.float_type not in types:
            verdicts[name] = "unsupported"
    source = target.sources[operator.source]
    why = [f"{operator.why[0].upper()}{operator.why[1:]}."] if operator.why else []
    measured = [
        f"Measured with {target.sources[case.source]}: it runs on "
        f"{support(target, key, target.default_precision, reassigned=case).engine}"
        f"{f' when {conditions(case.when)}' if case.when else ''}."
        for case in operator.reassigned
    ]
    return OperatorInfo(
        name=target.prefix + key,
        target=target.name,
        onnx=onnx,
        idioms=operator.idioms,
        when=conditions(operator.when),
        listed=operator.listed,
        precisions=verdicts,
        engines={name: found.engine for name, found in supports.items() if found.engine},
        types=() if rows else types,
        rows=rows,
        limits=tuple(limit_of(target, rule) for rule in target.rules_of(key)),
        notes=(*why, *operator.notes, *measured, *(defect.text for defect in operator.defects)),
        tags=operator.tags,
        versions=operator.versions,
        reference_opset=operator.reference_opset,
        category=operator.category,
        code=operator.code,
        source=str(source),
        url=source.url,
        onnx_urls=tuple(
            f"https://onnx.ai/onnx/operators/onnx__{name}.html"
            for name in onnx
            if "::" not in name and "retired" not in operator.tags
        ),
    )
