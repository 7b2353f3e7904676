"""argparse, with errors that suggest a spelling and never exit the process."""

from __future__ import annotations

import re
from argparse import Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from opfit.errors import OpfitError, suggest

_REQUIRED = "the following arguments are required:"


class Parser(ArgumentParser):
    """Keeps its own list of arguments, for suggestions and for completion."""

    def __init__(self, prog: str, **settings: Any) -> None:
        formatter = partial(RawDescriptionHelpFormatter, max_help_position=28, width=80)
        # An abbreviation that works today would break when an option is added.
        super().__init__(
            prog, allow_abbrev=False, formatter_class=formatter, add_help=False, **settings
        )
        self.commands: Mapping[str, Parser] = {}
        self.options: dict[str, Action] = {}
        self.positionals: list[Action] = []
        self.repeatable: set[str] = set()
        """The arguments whose values are collected in a list."""
        self._add: Callable[..., Action] = self.add_argument
        self.add("-h", "--help", action="help", help="show this help and exit")

    def section(self, title: str) -> None:
        """The arguments that are added from now on are listed under this title."""
        self._add = self.add_argument_group(title).add_argument

    def add(self, *names: str, **settings: Any) -> None:
        if choices := settings.get("choices"):
            settings["type"] = partial(_choose, names[-1], choices)
        action = self._add(*names, **settings)
        self.options |= dict.fromkeys(action.option_strings, action)
        self.positionals += [action] * (not action.option_strings)
        if settings.get("action") == "append" or action.nargs == "+":
            self.repeatable.add(action.dest)

    def parse(self, argv: Sequence[str]) -> Namespace:
        """Options and positional arguments may come in any order after the command."""
        name, *words = argv or ["--help"]
        if name.startswith("-"):
            self.parse_args(self._checked([name]))  # Exits, for --help and --version.
        if name not in self.commands:
            raise OpfitError(f"There is no command {name!r}.", suggest(name, self.commands))
        command = self.commands[name]
        words, options = command._checked(words), Namespace(command=name, argv=argv, origins={})
        if "--config" not in command.options or (path := _config_file(words)) is None:
            return command.parse_intermixed_args(words, options)
        from opfit.cli.config import Config  # Late: few runs need it.

        takers = [each for each in self.commands.values() if "--config" in each.options]
        return Config(path, command, takers).parse(command, words, options)

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ").replace(_REQUIRED, "missing")
        raise OpfitError(f"{message[0].upper()}{message[1:]}.", "")

    def _checked(self, words: Sequence[str]) -> list[str]:
        """Ahead of argparse, which would first complain of what a misspelling left missing."""
        checked: list[str] = []
        for index, word in enumerate(words):
            if word == "--":
                return [*checked, *words[index:]]
            flag = word.partition("=")[0] if word.startswith("--") else word[:2]
            if re.match("--?[a-zA-Z]", flag) and flag not in self.options:
                long_flags = [known for known in self.options if known.startswith("--")]
                raise OpfitError(f"{self.prog} has no option {flag!r}.", suggest(flag, long_flags))
            earlier = self.options.get(checked[-1]) if checked else None
            if earlier and earlier.nargs != 0 and re.match(r"-[\d.]", word):
                checked[-1] += f"={word}"  # argparse would take -1,0,1 for an option.
            else:
                checked.append(word)
        return checked


def _config_file(words: Sequence[str]) -> Path | None:
    """Found first, since the file may give what the command requires."""
    finder = Parser("opfit")
    finder.add("--config", type=Path, action="append", default=[])
    paths = finder.parse_known_args([w for w in words if w not in ("-h", "--help")])[0].config
    if len(paths) > 1:
        raise OpfitError("--config is given twice.", "Put the options in one file.")
    return paths[0] if paths else None


def _choose(what: str, choices: Sequence[str], given: str) -> str:
    if given.lower() not in choices:
        raise OpfitError(f"There is no {what} {given!r}.", suggest(given, choices))
    return given.lower()
