"""`--config`: options from a TOML file. Each key is a long option, read as that option reads."""

from __future__ import annotations

import json
import os
from argparse import Action, ArgumentTypeError, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opfit.cli import values
from opfit.errors import OpfitError, suggest
from opfit.folder.config import IN_MEMORY, NAME, is_path
from opfit.targets.files import mistake, read_table

if TYPE_CHECKING:
    from opfit.cli.usage import Parser

_SYNTAX = 'Write a line such as target = "sima", with text in quotes and / in paths.'


class Config:
    """What a file sets for one command. It may also hold the options of `others`."""

    def __init__(self, path: Path, command: Parser, others: Sequence[Parser]) -> None:
        self._path = path / NAME if path.is_dir() else path
        self._actions = _by_key(command)
        self._given: dict[str, Any] = {}
        known = {key: action for each in others for key, action in _by_key(each).items()}
        for written, value in read_table(self._path, _SYNTAX).items():
            key = written.strip().lower().replace("_", "-").removeprefix("--")
            if key not in known:
                raise self._mistake(written, "there is no such option", _hint(key, value, known))
            if key in self._given:
                raise self._mistake(written, "it is given twice", "Keep one of them.")
            self._given[key] = value
        self._given = {key: value for key, value in self._given.items() if key in self._actions}

    def parse(self, command: Parser, words: Sequence[str], options: Namespace) -> Namespace:
        """An option on the command line replaces the file's, with all of its values.

        `options.origins` gets the file and key of each word that is taken, for later errors.
        """
        for key in self._given:
            action = self._actions[key]
            setattr(options, action.dest, None)
            action.required = False
            if not action.option_strings:
                action.nargs = "*" if action.nargs else "?"
        try:
            command.parse_intermixed_args(words, options)
        except OpfitError as error:
            if not error.cause.startswith("Missing"):
                raise
            raise OpfitError(error.cause, f"Give it here, or in {self._path}.") from None
        for key, value in self._given.items():
            dest = self._actions[key].dest
            if getattr(options, dest) in (None, []):
                setattr(options, dest, self._read(key, value, dest in command.repeatable))
                for text in self._texts(key, value):
                    parts = filter(None, (self._located(key, text), text.rpartition("=")[0]))
                    options.origins |= dict.fromkeys(parts, f"{self._path}: {key}")
        return options

    def _read(self, key: str, value: Any, is_repeatable: bool) -> Any:
        action = self._actions[key]
        if action.nargs == 0:
            if not isinstance(value, bool):
                raise self._mistake(key, f"{value!r} is not a switch", "Write true or false, bare.")
            return value
        texts = list(self._texts(key, value))
        if IN_MEMORY in texts:
            flag = action.option_strings[-1] if action.option_strings else "the model"
            raise self._mistake(key, "that fit had it from Python", f"Give {flag} as a file.")
        if action.type is values.numbers:
            texts = [",".join(texts)]
        is_lacking = not texts and (key == "target" or not action.option_strings)
        if is_lacking or "" in texts or isinstance(value, bool):
            raise self._mistake(key, "it needs a value", _example(key, action))
        if not is_repeatable and len(texts) != 1:
            raise self._mistake(key, "it takes one value", _example(key, action))
        convert = action.type if callable(action.type) else str
        try:
            read = [convert(self._located(key, text)) for text in texts]
        except ArgumentTypeError as error:
            raise self._mistake(key, str(error), _example(key, action)) from None
        except OpfitError as error:
            raise OpfitError(f"{self._path}: {key}: {error.cause}", error.next_step) from None
        return read if is_repeatable else read[0]

    def _texts(self, key: str, value: Any) -> Iterator[str]:
        """As they would be typed. A table gives NAME=VALUE for each of its entries."""
        if isinstance(value, dict):
            for name, given in value.items():
                is_several = key == "shape" and isinstance(given, list) and given
                for each in given if is_several and isinstance(given[0], list) else [given]:
                    text = each if isinstance(each, str) else json.dumps(each, default=str)
                    yield f"{name}={text}"
        elif isinstance(value, list):
            yield from (text for each in value for text in self._texts(key, each))
        else:
            yield str(value)

    def _located(self, key: str, text: str) -> str:
        """A path is relative to the file, so that the same file works from any folder."""
        is_file = key in ("model", "target") and is_path(key, text)
        if not is_file and self._actions[key].type is not Path:
            return text
        path = Path(os.path.expanduser(text))  # noqa: PTH111 (never raises)
        if path.is_absolute():
            return str(path)
        found = os.path.normpath(self._path.parent.resolve() / path)
        with suppress(ValueError):  # On Windows no relative path leads to another drive.
            found = found if self._path.is_absolute() else os.path.relpath(found)
        return found

    def _mistake(self, key: str, problem: str, next_step: str) -> OpfitError:
        return mistake(self._path, key, problem, next_step)


def _by_key(command: Parser) -> dict[str, Action]:
    flags = {flag[2:]: action for flag, action in command.options.items() if flag[:2] == "--"}
    del flags["help"], flags["config"]
    return {"model": command.positionals[0], **flags}


def _hint(key: str, value: object, known: Mapping[str, Action]) -> str:
    if isinstance(value, dict) and not known.keys().isdisjoint(value):
        return f"Remove the line [{key}]: options stand at the top of the file."
    return suggest(key, known)


def _example(key: str, action: Action) -> str:
    return f'Write it as on the command line: {key} = "{action.metavar}".'
