"""A converter for each TFLite operator. Importing a module registers its own."""

from opfit.formats.tflite.operators import (
    control_flow,
    detection,
    dilation,
    elementwise,
    indexing,
    layers,
    mediapipe,
    recurrent,
    reductions,
    shapes,
    spectra,
)

__all__ = [
    "control_flow",
    "detection",
    "dilation",
    "elementwise",
    "indexing",
    "layers",
    "mediapipe",
    "recurrent",
    "reductions",
    "shapes",
    "spectra",
]
