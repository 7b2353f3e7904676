"""The options of a fit, as the file that `--config` reads."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

NAME = "opfit.toml"
IN_MEMORY = "<given in Python>"
"""Stands for what no file holds. A refit then asks for it, and never goes on without it."""

FILES = ("model", "target", "inputs", "calibration", "labels", "tokenizer")
_BY_NAME = {"shapes": "shape", "dims": "dim", "values": "value", "state": "state"}
_NOT_RECORDED = ("output", "explain", "dump_passes", "progress")
_ONLY_IN_PYTHON = ("metric", "rewrites")


def as_options(keywords: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """The keywords of `fit` under the names of its options, with paths relative to `directory`."""
    given = {**keywords, **keywords.get("pinning", {}), "no_verify": not keywords["verify"]}
    if images := given.get("images"):
        given |= dataclasses.asdict(images)
    options: dict[str, Any] = {}
    for name, value in given.items():
        if value is None or name in (*_NOT_RECORDED, "pinning", "images", "verify"):
            continue
        if name in FILES:
            value = _file(name, value, directory)
        elif name in _BY_NAME:
            value = list(_pairs(name, value)) or ["none"] * (name == "state")
        elif name in _ONLY_IN_PYTHON:
            value = IN_MEMORY if value else []
        elif isinstance(value, set | frozenset):
            value = sorted(value)
        else:
            value = _plain(value)
        if value is not False and value != []:
            options[_BY_NAME.get(name, name).replace("_", "-")] = value
    return options


def write_config(path: Path, options: Mapping[str, Any]) -> None:
    lines = [
        "# How this folder was made. Paths are relative to this file. To make it again:",
        f"#   opfit fit --config FOLDER/{NAME}",
        *(
            f"{'# ' * (name in _ONLY_IN_PYTHON)}{name} = {_toml(value)}"
            for name, value in {**options, "output": "."}.items()
        ),
    ]
    (path / NAME).write_text("\n".join([*lines, ""]), "utf-8", "replace", newline="\n")


def _file(name: str, given: object, directory: Path) -> str:
    if not isinstance(given, str | os.PathLike):
        return IN_MEMORY
    if isinstance(given, str) and not is_path(name, given):
        return given
    path = Path(given).parent.resolve() / Path(given).name
    with suppress(ValueError):  # On Windows no relative path leads to another drive.
        path = Path(os.path.relpath(path, directory.resolve()))
    return path.as_posix()


def is_path(option: str, text: str) -> bool:
    """A target may be a name, and a model an address."""
    return text.lower().endswith(".toml") if option == "target" else "://" not in text


def _pairs(name: str, given: Mapping[str, Any]) -> Iterator[str]:
    for key, value in given.items():
        if name == "state":
            yield f"{key}={value}"
        elif name == "values":
            yield f"{key}={json.dumps(_plain(value))}"
        else:
            sizes = _plain(value) if isinstance(_plain(value), list) else [value]
            for each in sizes if any(isinstance(size, list) for size in sizes) else [sizes]:
                yield f"{key}={','.join(map(str, each))}"


def _plain(value: Any) -> Any:
    """Arrays and tuples as lists."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _toml(value: object) -> str:
    if isinstance(value, str):  # JSON's escapes are TOML's, which also forbids DEL.
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    if isinstance(value, Sequence):
        return f"[{', '.join(map(_toml, value))}]"
    return str(value).lower()
