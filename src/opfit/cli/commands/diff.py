"""`opfit diff`."""

from __future__ import annotations

from argparse import Namespace

from opfit.api.diff import diff
from opfit.cli.console import Console
from opfit.cli.status import Status
from opfit.report.diff_summary import summary


def execute(options: Namespace, console: Console) -> Status:
    found = diff(
        options.old,
        options.new,
        max_new_stages=options.max_new_stages,
        max_share_drop=options.max_share_drop,
        max_sqnr_drop=options.max_sqnr_drop,
        max_slowdown=options.max_slowdown,
    )
    console.show(found, summary(found, options.verbose))
    return Status.NO if found.failed_gates else Status.DONE
