"""The sample files in a folder."""

from __future__ import annotations

from pathlib import Path

from opfit.errors import OpfitError
from opfit.samples import arrays
from opfit.samples.images import is_image


def list_samples(folder: Path) -> list[Path]:
    """With those of subfolders, linked ones too, in the order of their names."""
    folders, visited, found = [folder], {folder.resolve()}, []
    for parent in folders:
        try:
            entries = sorted(path for path in parent.iterdir() if not path.name.startswith("."))
        except OSError as error:
            cause = f"Cannot list {str(parent)!r}: {error.strerror}."
            raise OpfitError(cause, "Check its permissions.") from None
        for path in entries:
            if not path.is_dir():
                found += [path] * (path.suffix.lower() in arrays.SUFFIXES or is_image(path))
            elif (real := path.resolve()) not in visited and not folder.resolve().is_relative_to(
                real
            ):
                visited.add(real)
                folders.append(path)
    if not found:
        raise OpfitError(
            f"The folder {str(folder)!r} holds no samples.",
            "Put .npz, .npy or image files into it.",
        )
    return sorted(found)
