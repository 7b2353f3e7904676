"""Make ONNX and TFLite models fit edge accelerators, and prove the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opfit.api.check import check
    from opfit.api.diff import diff
    from opfit.api.evaluate import evaluate
    from opfit.api.extract import extract
    from opfit.api.fit import fit
    from opfit.api.generate import generate
    from opfit.api.run import run
    from opfit.errors import OpfitError
    from opfit.report.html import write_report
    from opfit.samples.images import ImageOptions

__all__ = [
    "ImageOptions",
    "OpfitError",
    "check",
    "diff",
    "evaluate",
    "extract",
    "fit",
    "generate",
    "run",
    "write_report",
]
__version__ = "0.1.0"

_HOMES = {
    "ImageOptions": "opfit.samples.images",
    "OpfitError": "opfit.errors",
    "check": "opfit.api.check",
    "diff": "opfit.api.diff",
    "evaluate": "opfit.api.evaluate",
    "extract": "opfit.api.extract",
    "fit": "opfit.api.fit",
    "generate": "opfit.api.generate",
    "run": "opfit.api.run",
    "write_report": "opfit.report.html",
}


def __getattr__(name: str) -> Any:
    """Import each export on first use, so that the quick commands never load numpy or onnx."""
    if name not in _HOMES:
        raise AttributeError(f"module 'opfit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
