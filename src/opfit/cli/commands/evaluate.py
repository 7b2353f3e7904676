"""`opfit evaluate`."""

from __future__ import annotations

from argparse import Namespace

from opfit.api.evaluate import evaluate
from opfit.cli.console import Console
from opfit.cli.inputs import images
from opfit.cli.status import Status
from opfit.folder.plan import images_of, read_plan
from opfit.report.accuracy import evaluation


def execute(options: Namespace, console: Console) -> Status:
    result = evaluate(
        options.directory,
        options.inputs,
        options.labels,
        images=images(options, images_of(read_plan(options.directory))),
        progress=console.progress,
    )
    console.show(result, evaluation(result, options.verbose))
    return Status.DONE
