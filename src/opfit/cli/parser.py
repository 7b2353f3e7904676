"""The commands and their options."""

from __future__ import annotations

from argparse import SUPPRESS, _ActionsContainer
from collections.abc import Callable
from pathlib import Path
from typing import Any

import opfit
from opfit.cli import values
from opfit.cli.usage import Parser

_MODEL_HELP = "an .onnx file, or hf://OWNER/NAME/FILE"
_EPILOG = """\
start with:
  opfit check model.onnx          compare all targets
  opfit check model.onnx -t NAME  see what is in the way on one
  opfit fit model.onnx -t NAME    write a verified folder for it

exit status: 0 done, 1 the answer is no, 2 bad input or usage"""


def _check(parser: Parser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=_MODEL_HELP)
    _targets(parser, "with none, all side by side")
    _judging(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report to browse")
    _gates(parser)
    _pins(parser)


def _fit(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _targets(parser, "required", required=True)
    _output(parser, "DIR", "the folder to write; default: MODEL-TARGET")
    _judging(parser)
    group = parser.add_argument_group("rewriting and placement")
    _flag(group, "--approximate", "allow rewrites that change values beyond rounding")
    _many(group, "--skip", "REWRITE", "turn a rewrite off; see opfit rewrites")
    _many(group, "--host", "PATTERN", "keep the nodes that match on the host")
    _many(group, "--cut", "TENSOR", "put a border here; the lighter side goes to the host")
    _flag(group, "--no-verify", "do not compare the result with the original")
    group = parser.add_argument_group("quantization")
    group.add_argument("--calibration", type=Path, metavar="X", help="quantize, on these samples")
    group.add_argument(
        "--min-sqnr",
        type=values.number,
        default=20.0,
        metavar="DB",
        help="the accuracy floor for each output; default: 20",
    )
    _choice(group, "--ranges", ("mse", "minmax", "percentile"), "how to choose ranges", "mse")
    _gates(parser)
    _pins(parser)


def _run(parser: Parser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a folder that fit wrote")
    parser.add_argument("--inputs", type=Path, required=True, metavar="X", help="what to run on")
    _output(parser, "Y.npz", "save the outputs")
    _flag(parser, "--float", "run the float stages, not their quantized twins")
    parser.add_argument(
        "--compare",
        type=Path,
        metavar="DUMP",
        help="find where a board's dumped tensors first depart",
    )
    _images(parser)


def _ops(parser: Parser) -> None:
    parser.add_argument("operator", nargs="?", metavar="OPERATOR", help="ONNX's or a vendor's name")
    _targets(parser, "with none, all")
    parser.add_argument("--search", metavar="TEXT", help="search names, limits and notes")
    parser.add_argument(
        "--examples", type=Path, metavar="DIR", help="write a small model for each operator"
    )


def _rewrites(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a rewrite, or an operator")


def _extract(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("node", metavar="NODE", help="a node's name, as check shows it")
    _output(parser, "FILE", "the model to write; default: MODEL-OPERATOR.onnx")
    _pins(parser)


def _schema(parser: Parser) -> None:
    parser.add_argument("schema", type=str.lower, choices=("check", "fit", "ops", "plan", "target"))


def _completion(parser: Parser) -> None:
    parser.add_argument("shell", type=str.lower, choices=("bash", "fish", "zsh"))
    parser.add_argument("--line", help="print what may end this command line, not the script")


COMMANDS: dict[str, tuple[str, str, Callable[[Parser], None]]] = {
    "check": ("MODEL... [-t TARGET]...", "list every obstacle, or compare targets", _check),
    "fit": ("MODEL -t TARGET [-o DIR]", "rewrite, split, verify and quantize a model", _fit),
    "run": ("DIR --inputs X [-o Y.npz]", "run the stages that fit wrote", _run),
    "ops": ("[OPERATOR] [-t TARGET]...", "browse and search the operator tables", _ops),
    "targets": ("", "list the targets, with source and revision", lambda _: None),
    "rewrites": ("[NAME]", "list and explain the rewrites", _rewrites),
    "extract": ("MODEL NODE [-o FILE]", "save one node as a tiny model for the vendor", _extract),
    "schema": ("NAME", "print the JSON schema of a result, plan or target", _schema),
    "completion": ("SHELL", "print a completion script for bash, fish or zsh", _completion),
}
"""Each command's arguments, its summary, and the function that adds its options."""


def build_parser() -> Parser:
    parser = Parser(prog="opfit", usage="opfit COMMAND [options]", epilog=_EPILOG)
    listed = "".join(f"\n  {name:12}{summary}" for name, (_, summary, _) in COMMANDS.items())
    parser.description = f"{opfit.__doc__}\n\ncommands:{listed}"
    parser.add_argument("--version", action="version", version=f"opfit {opfit.__version__}")
    commands = parser.add_subparsers(dest="command", help=SUPPRESS, prog="opfit")
    for name, (arguments, summary, add_options) in COMMANDS.items():
        command = commands.add_parser(name, description=f"{summary.capitalize()}.")
        command.usage = " ".join(filter(None, ("opfit", name, arguments, "[options]")))
        add_options(command)
        _choice(command, "--format", ("text", "json", "markdown"), "what to print", "text")
        command.add_argument("-v", "--verbose", action="store_true", help="leave nothing out")
    parser.commands = commands.choices
    return parser


def _targets(parser: Parser, without: str, required: bool = False) -> None:
    parser.add_argument(
        "-t",
        "--target",
        action="append",
        required=required,
        metavar="TARGET",
        help=f"a name or a .toml file; {without}",
    )


def _judging(parser: Parser) -> None:
    parser.add_argument(
        "--precision", type=str.lower, metavar="P", help="one of the target's; see opfit targets"
    )
    _many(parser, "--deny", "OP", "treat an operator as unsupported")


def _gates(parser: Parser) -> None:
    group = parser.add_argument_group("gates, which exit with 1")
    group.add_argument("--max-stages", type=values.count, metavar="N", help="at most N stages")
    group.add_argument(
        "--min-share",
        type=values.share,
        metavar="SHARE",
        help="at least this much work on the accelerator: 95%%",
    )


def _pins(parser: Parser) -> None:
    group = parser.add_argument_group("inputs")
    _many(group, "--shape", "NAME=1,3,224,224", "pin an input's shape", values.shape)
    _many(group, "--dim", "NAME=1", "pin a named dimension", values.dim)
    _many(group, "--value", "NAME=16000", "turn an input into a constant", values.value)
    group.add_argument(
        "--inputs", type=Path, metavar="X", help="real inputs: .npz, .npy, or a folder of those"
    )
    _images(parser)


def _images(parser: Parser) -> None:
    group = parser.add_argument_group("images as samples, (pixel - mean) * scale")
    _choice(group, "--resize", ("stretch", "crop", "letterbox"), "to the input's size")
    group.add_argument("--mean", type=values.numbers, metavar="R,G,B", help="default: 0")
    group.add_argument("--scale", type=values.numbers, metavar="R,G,B", help="default: 1/255")
    _choice(group, "--channels", ("rgb", "bgr"), "the model's channel order")
    _choice(group, "--layout", ("nchw", "nhwc"), "where the shape leaves it open")


def _output(parser: Parser, metavar: str, text: str) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar=metavar, help=text)


def _flag(group: _ActionsContainer, flag: str, text: str) -> None:
    group.add_argument(flag, action="store_true", help=text)


def _many(
    group: _ActionsContainer, flag: str, metavar: str, text: str, read: Callable[[str], Any] = str
) -> None:
    group.add_argument(flag, action="append", default=[], type=read, metavar=metavar, help=text)


def _choice(
    group: _ActionsContainer,
    flag: str,
    choices: tuple[str, ...],
    text: str,
    default: str | None = None,
) -> None:
    metavar = "|".join(choices)
    group.add_argument(
        flag, type=str.lower, choices=choices, default=default, metavar=metavar, help=text
    )
