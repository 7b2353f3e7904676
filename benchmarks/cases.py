"""A folder of models to measure: one subfolder each, with model.onnx and inputs.npz."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

MAIN_TARGETS = ("sima", "spacemit", "synap", "snpe-htp", "rml-directml")


@dataclass(frozen=True)
class Case:
    name: str
    model: Path
    inputs: Path
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, int]
    """Integer scalars, such as a sample rate, are settings: they are pinned, not fed."""


def cases(folder: Path, names: list[str] | None = None) -> list[Case]:
    found = []
    for inputs in sorted(folder.glob("*/inputs.npz")):
        if not names or inputs.parent.name in names:
            arrays = dict(np.load(inputs))
            values = {k: a.item() for k, a in arrays.items() if not a.ndim and a.dtype.kind == "i"}
            shapes = {k: a.shape for k, a in arrays.items() if k not in values}
            model = inputs.with_name("model.onnx")
            found.append(Case(inputs.parent.name, model, inputs, shapes, values))
    return found
