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


def shuffled_samples(case: Case, count: int = 8) -> dict[str, np.ndarray]:
    """Calibration samples for a model that has none. Masks and positions stay as they are."""
    random = np.random.default_rng(0)

    def drawn(name: str, x: np.ndarray) -> np.ndarray:
        is_kept = "mask" in name or "position" in name
        return x if is_kept else random.permutation(x.ravel()).reshape(x.shape)

    given = ((name, x) for name, x in np.load(case.inputs).items() if name not in case.values)
    return {name: np.stack([drawn(name, x) for _ in range(count)]) for name, x in given}
