"""`opfit extract`."""

from __future__ import annotations

from argparse import Namespace

from opfit.api.extract import extract
from opfit.cli.console import Console
from opfit.cli.inputs import pinning
from opfit.cli.status import Status
from opfit.report.document import Paragraph, Span
from opfit.report.units import byte_size


def execute(options: Namespace, console: Console) -> Status:
    path = extract(options.model, options.node, options.output, **pinning(options))
    size = f" ({byte_size(path.stat().st_size)}). It holds the node's own weights."
    console.show({"file": str(path)}, [Paragraph(["Wrote ", Span(str(path), "name"), size])])
    return Status.DONE
