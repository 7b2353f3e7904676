"""`opfit fit`."""

from __future__ import annotations

from argparse import Namespace
from itertools import chain

from msgspec.structs import asdict

from opfit.cli.console import Console
from opfit.cli.gates import failed_gates, gate_blocks
from opfit.cli.inputs import pinning
from opfit.cli.status import Status
from opfit.errors import OpfitError
from opfit.fit import fit
from opfit.report.fit_summary import next_step, summary
from opfit.report.json import FitReport


def execute(options: Namespace, console: Console) -> Status:
    if len(options.target) > 1:
        raise OpfitError("fit writes a folder for one target.", "Run it once for each.")
    result = fit(
        options.model,
        options.target[0],
        options.output,
        precision=options.precision,
        calibration=options.calibration,
        min_sqnr=options.min_sqnr,
        ranges=options.ranges,
        approximate=options.approximate,
        host=options.host,
        deny=options.deny,
        skip=options.skip,
        cut=options.cut,
        verify=not options.no_verify,
        progress=console.progress,
        **pinning(options),
    )
    failures = tuple(failed_gates(result.after, options))
    console.show(
        FitReport(**asdict(result), format=1, failed_gates=failures),
        chain(summary(result, options.verbose), gate_blocks(failures), [next_step(result)]),
    )
    return Status.NO if result.failure or failures else Status.DONE
