"""argparse, with errors that suggest a spelling and never exit the process."""

from __future__ import annotations

import re
from argparse import Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from opfit.errors import OpfitError, suggest

_REQUIRED = "the following arguments are required:"


class Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        super().__init__(allow_abbrev=False, formatter_class=_Formatter, **settings)
        self.commands: Mapping[str, Parser] = {}
        self._negative_number_matcher = re.compile(r"-[\d.]")  # So that -1,0,1 is a value too.

    @property
    def options(self) -> dict[str, Action]:
        return {flag: action for action in self._actions for flag in action.option_strings}

    @property
    def positionals(self) -> list[Action]:
        return self._get_positional_actions()

    def parse(self, argv: Sequence[str]) -> Namespace:
        """Options and positional arguments may come in any order after the command."""
        name, *words = argv or ["--help"]
        if name not in self.commands:
            self.parse_args([name])  # Exits: for --help and --version, or with an error.
        command = self.commands[name]
        command._refuse_unknown_options(words)
        return command.parse_intermixed_args(words, Namespace(command=name, argv=argv))

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.commands:
            self._refuse_unknown_options(args)
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ").replace(_REQUIRED, "missing")
        raise OpfitError(f"{message[0].upper()}{message[1:]}.", "")

    def _check_value(self, action: Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            what = action.option_strings[-1] if action.option_strings else action.dest
            raise OpfitError(f"There is no {what} {value!r}.", suggest(value, action.choices))

    def _refuse_unknown_options(self, words: Sequence[str]) -> None:
        """Ahead of argparse, which would first complain of what the misspelling left missing."""
        for word in words:
            if word == "--":
                break
            flag = word.partition("=")[0] if word.startswith("--") else word[:2]
            if re.match("--?[a-zA-Z]", flag) and flag not in self.options:
                long_flags = [known for known in self.options if known.startswith("--")]
                raise OpfitError(f"{self.prog} has no option {flag!r}.", suggest(flag, long_flags))


class _Formatter(RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=28, width=80)

    def _format_action_invocation(self, action: Action) -> str:
        """`-t, --target NAME`, with the placeholder once."""
        if not action.option_strings or action.nargs == 0:
            return super()._format_action_invocation(action)
        return f"{', '.join(action.option_strings)} {self._format_args(action, action.dest)}"
