"""`opfit targets`."""

from __future__ import annotations

from argparse import Namespace

from opfit.cli.console import Console
from opfit.cli.status import Status
from opfit.report.tables import target_list
from opfit.targets.catalog import describe_targets


def execute(options: Namespace, console: Console) -> Status:
    targets = describe_targets()
    console.show(targets, target_list(targets, options.verbose))
    return Status.DONE
