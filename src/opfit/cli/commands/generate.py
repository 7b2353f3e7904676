"""`opfit generate`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from opfit.api.generate import generate
from opfit.cli.console import Console
from opfit.cli.status import Status
from opfit.report.document import Block, Paragraph, Span
from opfit.report.units import counted
from opfit.results.generation import Generation

_ENDINGS = {
    "stop token": "The model ended the text.",
    "max tokens": "For more, raise --max-tokens.",
    "context": "The context is full.",
}


def execute(options: Namespace, console: Console) -> Status:
    result = generate(
        options.directory,
        options.prompt,
        max_tokens=options.max_tokens,
        inputs=options.inputs,
        quantized=not options.float,
        progress=console.progress,
    )
    console.show(result, _blocks(result))
    return Status.DONE


def _blocks(result: Generation) -> Iterator[Block]:
    yield from (Paragraph(line.strip()) for line in (result.text or "").split("\n") if line.strip())
    stages = "quantized stages, emulated" if result.quantized else "float stages"
    count = counted(len(result.tokens), "token")
    yield Paragraph(Span(f"{count} from the {stages}. {_ENDINGS[result.ended_by]}", "dim"))
