"""`opfit completion`. Each shell's script only asks opfit, so the options are listed once."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable

from opfit.cli.console import Console
from opfit.cli.parser import build_parser
from opfit.cli.status import Status
from opfit.targets.catalog import builtin_names, load_target

_SCRIPTS = {
    "bash": """\
_opfit() { COMPREPLY=($(opfit completion bash --line="${COMP_LINE:0:COMP_POINT}")); }
complete -o default -F _opfit opfit
""",
    "fish": """\
complete -c opfit -a '(opfit completion fish --line=(commandline -cp))'
""",
    "zsh": """\
_opfit() { compadd -- $(opfit completion zsh --line="${words[1,CURRENT]}") || _files }
compdef _opfit opfit
""",
}


def execute(options: Namespace, console: Console) -> Status:
    if options.line is None:
        console.write(_SCRIPTS[options.shell])
    else:
        before, _, typed = options.line.rpartition(" ")
        found = (word for word in _candidates(before.split()[1:], typed) if word.startswith(typed))
        console.write("".join(f"{word}\n" for word in dict.fromkeys(found)))
    return Status.DONE


def _candidates(words: list[str], typed: str) -> Iterable[str]:
    """What may follow the words. Where there is nothing, the shell offers files."""
    commands = build_parser().commands
    if not words:
        return [*commands, "--help", "--version"]
    if words[0] not in commands:
        return ()
    command = commands[words[0]]
    flags = command.options
    if typed.startswith("-"):
        return flags
    action = flags.get(words[-1])
    match action.dest if action and action.nargs != 0 else words[0]:
        case "target":
            return builtin_names()
        case "precision":
            return [each for name in builtin_names() for each in load_target(name).precisions]
        case "device":
            return [each for name in builtin_names() for each in load_target(name).devices]
        case "deny" | "ops":
            targets = map(load_target, builtin_names())
            return sorted(op for t in targets for key in t.ops for op in t.onnx_names(key))
        case "skip" | "rewrites":
            from opfit.pipeline.passes import PASSES  # Late: it imports onnx.
            from opfit.rewrites import catalogue

            return [*(each.name for each in catalogue()), *(each.name for each in PASSES)]
    takers = [action] if action and action.nargs != 0 else command.positionals
    return [choice for taker in takers for choice in taker.choices or ()]
