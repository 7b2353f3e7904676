"""Make ONNX models fit edge accelerators, and prove the result."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opfit.check import check
    from opfit.errors import OpfitError
    from opfit.extract import extract
    from opfit.fit import fit
    from opfit.report.html import write_report
    from opfit.run import run
    from opfit.samples.images import ImageOptions

__all__ = ["ImageOptions", "OpfitError", "check", "extract", "fit", "run", "write_report"]
__version__ = "0.1.0"

_HOMES = {
    "ImageOptions": "opfit.samples.images",
    "OpfitError": "opfit.errors",
    "check": "opfit.check",
    "extract": "opfit.extract",
    "fit": "opfit.fit",
    "run": "opfit.run",
    "write_report": "opfit.report.html",
}


class _Package(ModuleType):
    """Imports each export on first use, so that the quick commands never load numpy or onnx."""

    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'opfit' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module opfit.check would otherwise hide the function of that name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


sys.modules[__name__].__class__ = _Package
