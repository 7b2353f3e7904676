"""What a fit leaves on record: how it was made, what was measured, and the report."""

from __future__ import annotations

import hashlib
from pathlib import Path

from msgspec.structs import asdict, replace

from opfit.folder.config import write_config
from opfit.folder.record import RESULT
from opfit.formats.onnx.load import Model
from opfit.report.html import is_report, write_report
from opfit.report.json import FitReport, to_json
from opfit.results.fit import FitResult

_REPORT = "report.html"


def checksums(model: Model) -> dict[str, str]:
    """The SHA-256 of the model's file and of each file of weights, by name."""
    found = {}
    for path in dict.fromkeys(version.path.resolve() for version in model.versions):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def write_record(path: Path, directory: Path, result: FitResult) -> FitResult:
    """`path` is to become `directory`. A failed fit leaves that alone, and may report beside it."""
    place = directory.resolve()
    beside = place.with_name(f"{place.name}-failed.html")
    is_free = not beside.exists() or is_report(beside)
    if result.failure:
        accuracy = result.quantization or result.unquantized
        if accuracy and not accuracy.passed and is_free:
            shown = directory.with_name(beside.name) if directory.name == place.name else beside
            result = replace(result, report=str(shown))
            beside.parent.mkdir(parents=True, exist_ok=True)
            write_report(result, beside)
        return result
    result = replace(result, report=str(directory / _REPORT))
    write_config(path, result.options)
    (path / RESULT).write_text(to_json(FitReport(**asdict(result))), "utf-8", newline="\n")
    write_report(result, path / _REPORT)
    if is_free:
        beside.unlink(missing_ok=True)
    return result
