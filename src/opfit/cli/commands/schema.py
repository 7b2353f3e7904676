"""`opfit schema`. docs/schemas/ holds a copy of each."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import msgspec

from opfit.cli.console import Console
from opfit.cli.status import Status
from opfit.report.json import CheckReport, FitReport, to_json
from opfit.results.diff import FitDiff
from opfit.results.evaluation import Evaluation
from opfit.results.plan import Plan
from opfit.results.targets import OperatorInfo
from opfit.targets.schema import Target

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_TYPES: dict[str, Any] = {
    "check": CheckReport,
    "diff": FitDiff,
    "evaluate": Evaluation,
    "fit": FitReport,
    "ops": list[OperatorInfo],
    "plan": Plan,
}


def execute(options: Namespace, console: Console) -> Status:
    name = options.schema
    schema = _target_file() if name == "target" else msgspec.json.schema(_TYPES[name])
    console.write(to_json({"$schema": _DIALECT, **schema}))
    return Status.DONE


def _target_file() -> dict[str, Any]:
    """A file says only what it changes, so it may leave out whatever a whole target must have."""
    schema = msgspec.json.schema(Target)
    definitions = schema["$defs"]
    for name in ("Target", "Operator", "Precision", "Engine"):
        del definitions[name]["required"]
    for name in ("Target", "Operator"):
        definitions[name]["properties"]["lift"] = {"type": "array", "items": {"type": "string"}}
    return schema
