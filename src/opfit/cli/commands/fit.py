"""`opfit fit`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from msgspec.structs import asdict

from opfit import shell
from opfit.api.fit import fit
from opfit.cli.console import Console
from opfit.cli.inputs import decoding, pinning, states
from opfit.cli.status import Status
from opfit.errors import OpfitError
from opfit.report.document import Block, Command
from opfit.report.fit_summary import next_step, summary
from opfit.report.gates import gate_blocks
from opfit.report.json import FitReport


def execute(options: Namespace, console: Console) -> Status:
    if len(options.target) > 1:
        raise OpfitError("fit writes a folder for one target.", "Run it once for each.")
    result = fit(
        options.model,
        options.target[0],
        options.output,
        precision=options.precision,
        device=options.device,
        calibration=options.calibration,
        min_sqnr=options.min_sqnr,
        min_agreement=options.min_agreement,
        labels=options.labels,
        ranges=options.ranges,
        state=states(options),
        explain=options.explain,
        dump_passes=options.dump_passes,
        approximate=options.approximate,
        host=options.host,
        deny=options.deny,
        skip=options.skip,
        cut=options.cut,
        verify=not options.no_verify,
        max_stages=options.max_stages,
        min_share=options.min_share,
        progress=console.progress,
        **pinning(options, several=True),
        **decoding(options),
    )
    report = FitReport(**asdict(result))
    console.show(report, _blocks(report, options))
    return Status.NO if result.failure or result.failed_gates else Status.DONE


def _blocks(report: FitReport, options: Namespace) -> Iterator[Block]:
    yield from summary(report, options.verbose)
    yield from gate_blocks(report.failed_gates)
    if not report.failed_gates or report.failure:
        yield next_step(report)
    if (report.failure or report.failed_gates) and not options.verbose:
        yield Command("For the details:", shell.join(["opfit", *options.argv, "--verbose"]))
