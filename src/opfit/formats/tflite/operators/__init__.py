"""A converter for each TFLite operator. Importing a module registers its own."""

from collections.abc import Set
from importlib import import_module

from opfit.formats.tflite.importer import CONVERTERS

_COMMONEST_FIRST = (
    *("elementwise", "layers", "shapes", "reductions", "indexing", "dilation", "mediapipe"),
    *("detection", "control_flow", "recurrent", "spectra"),
)


def register(ops: Set[str]) -> None:
    """Import modules until these operators are covered. Most models need only the first few."""
    for module in _COMMONEST_FIRST:
        if ops <= CONVERTERS.keys():
            return
        import_module(f"{__name__}.{module}")
