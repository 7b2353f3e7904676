"""Writing tensors to an .npz file under any names."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from opfit.ir.graph import Array


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Not `numpy.savez`, which takes the names as keywords, beside keywords of its own."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype.hasobject else array)
