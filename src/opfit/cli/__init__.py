"""The command line: arguments, exit status and progress. No other code prints."""

from __future__ import annotations

import gc
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from opfit.cli.console import Console, discard_output
from opfit.cli.failures import BAD_INPUT, explain
from opfit.cli.parser import build_parser
from opfit.cli.status import Status
from opfit.errors import OpfitError

_OBJECTS_PER_COLLECTION = 500_000


def main() -> int:
    """The process: `execute`, with the settings that suit a program that is about to exit."""
    # A graph is a great many objects that mostly live to the end. Rare collections still free the
    # attempts that were dropped, whose nodes and values refer to each other.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # Unwinding as on Ctrl-C removes a half-written folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    status = execute(sys.argv[1:])
    gc.freeze()  # The interpreter's last collection would otherwise visit them all.
    return status


def execute(argv: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    try:
        return _dispatch(build_parser().parse(argv))
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except BrokenPipeError:
        discard_output()
        return Status.PIPE_CLOSED
    except BAD_INPUT as error:
        Console().warn(explain(error, argv))
        return Status.BAD_INPUT
    except Exception as error:
        if {"-v", "--verbose"} & set(argv):
            sys.excepthook(type(error), error, error.__traceback__)
        Console().warn(explain(error, argv))
        return Status.BUG


def _dispatch(options: Namespace) -> int:
    command = import_module(f"opfit.cli.commands.{options.command}")
    try:
        with Console(options.format) as console:
            return int(command.execute(options, console))
    except OpfitError as error:
        for word, origin in options.origins.items():
            if repr(word) in error.cause:  # It came from a config file, where it can be mended.
                raise OpfitError(f"{origin}: {error.cause}", error.next_step) from None
        raise
