"""The commands and their options."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import opfit
from opfit.cli import values
from opfit.cli.usage import Parser

_MODEL_HELP = "an .onnx or .tflite file, or hf://OWNER/NAME/FILE"
_EPILOG = """\
start with:
  opfit check model.onnx          compare all targets
  opfit check model.onnx -t NAME  see what is in the way on one
  opfit fit model.onnx -t NAME    write a verified folder for it

exit status: 0 done, 1 the answer is no, 2 bad input or usage"""


def _check(parser: Parser) -> None:
    parser.add("models", nargs="+", metavar="MODEL", help=_MODEL_HELP)
    _targets(parser, "with none, all side by side")
    _config(parser)
    _judging(parser)
    parser.add("--html", type=Path, metavar="FILE", help="also write a report to browse")
    _explain(parser)
    _decoders(parser)
    _gates(parser)
    _pins(parser)


def _fit(parser: Parser) -> None:
    parser.add("model", metavar="MODEL", help=_MODEL_HELP)
    _targets(parser, "required", required=True)
    _config(parser)
    _output(parser, "DIR", "the folder to write; default: MODEL-TARGET")
    _judging(parser)
    parser.section("rewriting and placement")
    _flag(parser, "--approximate", "allow rewrites that change values beyond rounding")
    _many(parser, "--skip", "REWRITE", "turn a rewrite off; see opfit rewrites")
    _many(parser, "--host", "PATTERN", "keep the nodes that match on the host")
    _many(parser, "--cut", "TENSOR", "put a border here; the lighter side goes to the host")
    _flag(parser, "--no-verify", "do not compare the result with the original")
    _explain(parser)
    parser.add("--dump-passes", type=Path, metavar="DIR", help="save the graph after each pass")
    parser.section("quantization")
    parser.add("--calibration", type=Path, metavar="X", help="quantize, on these samples")
    parser.add(
        "--min-sqnr",
        type=values.number,
        metavar="DB",
        help="the accuracy floor for each output; default: 20",
    )
    parser.add(
        "--min-agreement",
        type=values.share,
        metavar="P",
        help="a floor on the task's own measure, in place of that default: 95%%",
    )
    _labels(parser)
    _choice(parser, "--ranges", ("mse", "minmax", "percentile"), "how to choose ranges", "mse")
    _decoders(parser)
    parser.add(
        "--tokenizer", type=Path, metavar="FILE", help="a tokenizer.json, for samples in a .txt"
    )
    _gates(parser)
    _pins(parser)


def _generate(parser: Parser) -> None:
    parser.add("directory", type=Path, metavar="DIR", help="a folder that fit --context wrote")
    parser.add("--prompt", required=True, metavar="TEXT", help="the text to continue")
    parser.add("--max-tokens", type=values.count, default=32, metavar="N", help="default: 32")
    parser.add("--inputs", type=Path, metavar="X", help="other inputs, such as an encoder's output")
    _flag(parser, "--float", "run the float stages, not their quantized twins")


def _run(parser: Parser) -> None:
    parser.add("directory", type=Path, metavar="DIR", help="a folder that fit wrote")
    parser.add("--inputs", type=Path, required=True, metavar="X", help="what to run on")
    _output(parser, "Y.npz", "save the outputs")
    _flag(parser, "--float", "run the float stages, not their quantized twins")
    parser.add(
        "--compare",
        type=Path,
        metavar="DUMP",
        help="find where a board's dumped tensors first depart",
    )
    _images(parser)


def _evaluate(parser: Parser) -> None:
    parser.add("directory", type=Path, metavar="DIR", help="a folder that fit wrote")
    parser.add("--inputs", type=Path, required=True, metavar="X", help="what to measure on")
    _labels(parser)
    _images(parser)


def _diff(parser: Parser) -> None:
    parser.add("old", type=Path, metavar="OLD", help="a folder that fit wrote, or its result.json")
    parser.add("new", type=Path, metavar="NEW", help="another, to compare with it")
    parser.section("gates, which exit with 1")
    parser.add("--max-new-stages", type=values.count, metavar="N", help="at most N more stages")
    parser.add("--max-share-drop", type=values.share, metavar="SHARE", help="of the work: 1%%")
    parser.add("--max-sqnr-drop", type=values.number, metavar="DB", help="of any output")
    parser.add("--max-slowdown", type=values.share, metavar="SHARE", help="of the estimate: 10%%")


def _ops(parser: Parser) -> None:
    parser.add("operator", nargs="?", metavar="OPERATOR", help="ONNX's or a vendor's name")
    _targets(parser, "with none, all")
    parser.add("--search", metavar="TEXT", help="search names, limits and notes")
    parser.add("--examples", type=Path, metavar="DIR", help="write a small model for each operator")


def _rewrites(parser: Parser) -> None:
    parser.add("name", nargs="?", metavar="NAME", help="a rewrite, or an operator")


def _extract(parser: Parser) -> None:
    parser.add("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add("node", metavar="NODE", help="a node's name, as check shows it")
    _output(parser, "FILE", "the model to write; default: MODEL-OPERATOR.onnx")
    _pins(parser)


def _schema(parser: Parser) -> None:
    parser.add("schema", choices=("check", "diff", "evaluate", "fit", "ops", "plan", "target"))


def _completion(parser: Parser) -> None:
    parser.add("shell", choices=("bash", "fish", "zsh"))
    parser.add("--line", help="print what may end this command line, not the script")


COMMANDS: dict[str, tuple[str, str, Callable[[Parser], None]]] = {
    "check": ("MODEL... [-t TARGET]...", "list every obstacle, or compare targets", _check),
    "fit": ("MODEL -t TARGET [-o DIR]", "rewrite, split, verify and quantize a model", _fit),
    "run": ("DIR --inputs X [-o Y.npz]", "run the stages that fit wrote", _run),
    "evaluate": ("DIR --inputs X [--labels Y]", "measure a fit on any data", _evaluate),
    "generate": ("DIR --prompt TEXT", "decode greedily with a fitted language model", _generate),
    "diff": ("OLD NEW", "say what changed between two fits", _diff),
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
    parser.add("--version", action="version", version=f"opfit {opfit.__version__}")
    parser.commands = {name: _command(name) for name in COMMANDS}
    return parser


def _command(name: str) -> Parser:
    arguments, summary, add_options = COMMANDS[name]
    usage = " ".join(filter(None, ("opfit", name, arguments, "[options]")))
    command = Parser(f"opfit {name}", usage=usage, description=f"{summary.capitalize()}.")
    _choice(command, "--format", ("text", "json", "markdown"), "what to print", "text")
    command.add("-v", "--verbose", action="store_true", help="leave nothing out")
    add_options(command)
    return command


def _config(parser: Parser) -> None:
    parser.add("--config", type=Path, metavar="FILE", help="read options from a TOML file")


def _labels(parser: Parser) -> None:
    parser.add(
        "--labels",
        type=Path,
        metavar="Y",
        help="each sample's class: .npy, .txt or .csv, or the samples' own folder",
    )


def _explain(parser: Parser) -> None:
    parser.add("--explain", metavar="NODE", help="show the rewrites tried for a node, and why")


def _targets(parser: Parser, without: str, required: bool = False) -> None:
    parser.add(
        "-t",
        "--target",
        action="append",
        required=required,
        metavar="TARGET",
        help=f"a name or a .toml file; {without}",
    )


def _judging(parser: Parser) -> None:
    parser.add(
        "--precision", type=str.lower, metavar="P", help="one of the target's; see opfit targets"
    )
    parser.add("--device", metavar="NAME", help="the chip, for the estimate and the next command")
    _many(parser, "--deny", "OP", "treat an operator as unsupported")


def _decoders(parser: Parser) -> None:
    parser.section("decoders with a cache")
    parser.add("--context", type=values.count, metavar="N", help="the cache's length in tokens")
    parser.add("--prefill", type=values.count, metavar="N", help="tokens a step; default: 32")


def _gates(parser: Parser) -> None:
    parser.section("gates, which exit with 1")
    parser.add("--max-stages", type=values.count, metavar="N", help="at most N stages")
    parser.add(
        "--min-share",
        type=values.share,
        metavar="SHARE",
        help="at least this much work on the accelerator: 95%%",
    )


def _pins(parser: Parser) -> None:
    parser.section("inputs")
    _many(
        parser,
        "--shape",
        "NAME=1,3,224,224",
        "pin an input's shape; again for a variant",
        values.shape,
    )
    _many(
        parser, "--dim", "NAME=32[,128]", "pin a named dimension; several for variants", values.dim
    )
    _many(parser, "--value", "NAME=16000", "turn an input into a constant", values.value)
    _many(parser, "--state", "OUT=IN", "this output feeds that input; or none", values.state)
    parser.add("--signature", metavar="NAME", help="of a TFLite file that has several")
    parser.add(
        "--inputs", type=Path, metavar="X", help="real inputs: .npz, .npy, or a folder of those"
    )
    _images(parser)
    _choice(parser, "--input-format", ("uint8-nhwc",), "take raw frames, and do all that inside")


def _images(parser: Parser) -> None:
    parser.section("images as samples, (pixel - mean) * scale")
    _choice(parser, "--resize", ("stretch", "crop", "letterbox"), "to the input's size")
    parser.add("--mean", type=values.numbers, metavar="R,G,B", help="default: 0")
    parser.add("--scale", type=values.numbers, metavar="R,G,B", help="default: 1/255")
    _choice(parser, "--channels", ("rgb", "bgr"), "the model's channel order")
    _choice(parser, "--layout", ("nchw", "nhwc"), "where the shape leaves it open")


def _output(parser: Parser, metavar: str, text: str) -> None:
    parser.add("-o", "--output", type=Path, metavar=metavar, help=text)


def _flag(parser: Parser, flag: str, text: str) -> None:
    parser.add(flag, action="store_true", help=text)


def _many(
    parser: Parser, flag: str, metavar: str, text: str, read: Callable[[str], Any] = str
) -> None:
    parser.add(flag, action="append", default=[], type=read, metavar=metavar, help=text)


def _choice(
    parser: Parser,
    flag: str,
    choices: tuple[str, ...],
    text: str,
    default: str | None = None,
) -> None:
    metavar = "|".join(choices)
    parser.add(flag, choices=choices, default=default, metavar=metavar, help=text)
