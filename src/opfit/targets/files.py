"""Reading a target file, and merging it into the one that it extends."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any, TypeAlias

from opfit.errors import OpfitError, suggest

Table: TypeAlias = dict[str, Any]

DATA = Path(__file__).with_name("data")
GUIDE = "See docs/writing-a-target.md."
_MAX_BYTES = 2**22


def read_table(path: Path, guide: str = GUIDE) -> Table:
    """A TOML file, with or without the byte order mark that Windows editors add."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise OpfitError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(raw) > _MAX_BYTES:
        raise OpfitError(f"{path} is too large for a file of settings.", "Check the path.")
    try:
        return tomllib.loads(raw.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise OpfitError(f"{path}: line {line} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OpfitError(f"{path} is not valid TOML: {error}.", guide) from None


def mistake(path: Path, key: str, problem: str, next_step: str) -> OpfitError:
    return OpfitError(f"{path}: {key}: {problem}.", next_step)


def merged(base: Table, changes: Table, path: Path, key: str = "") -> Table:
    """Tables merge, rules and notes add up, and any other value replaces the inherited one.

    `lift` first drops the inherited rules on the properties that it names.
    """
    result, changes = dict(base), dict(changes)
    if (lifted := changes.pop("lift", None)) is not None:
        result["require"] = _lift(base.get("require", []), lifted, path, f"{key}lift")
    if "verdict" in changes and key.startswith("ops."):
        for stale in ("precisions", "why", "source", "basis"):  # They explained the old verdict.
            result.pop(stale, None)
    for name, value in changes.items():
        old = result.get(name)
        if isinstance(value, dict) and name != "when" and key != "sources.":
            value = merged(old if isinstance(old, dict) else {}, value, path, f"{key}{name}.")
        elif name in ("require", "notes", "defects", "reading") and isinstance(value, list):
            value = [*(old or ()), *value]
        result[name] = value
    return result


def _lift(rules: list[Table], lifted: list[str], path: Path, key: str) -> list[Table]:
    inherited = [rule["property"] for rule in rules]
    for name in lifted:
        if name not in inherited:
            problem = f"no inherited rule here is about {name!r}"
            raise mistake(path, key, problem, suggest(name, inherited))
    return [rule for rule in rules if rule["property"] not in lifted]


def credited(table: Table, source: str) -> Table:
    """The table with a source on each rule and verdict that has none, so no vendor is quoted."""
    result = dict(table)
    if "require" in table:
        result["require"] = [{"source": source} | rule for rule in table["require"]]
    if "ops" in table:
        result["ops"] = {key: credited(op, source) for key, op in table["ops"].items()}
    elif table.keys() & {"verdict", "precisions"}:
        result.setdefault("source", source)
    return result
