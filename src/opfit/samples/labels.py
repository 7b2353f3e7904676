"""The class of each sample, from an array, a text or CSV file, or the names of folders."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

import numpy as np

from opfit.errors import OpfitError, suggest
from opfit.ir.graph import Array
from opfit.samples import arrays
from opfit.samples.reader import Samples
from opfit.samples.text import read_text

LabelsLike: TypeAlias = str | os.PathLike[str] | Sequence[int] | Array
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?", re.IGNORECASE)
_CLASS_HEADING = re.compile(
    r"(label|class|target|category)(e?s|[ _]?(id|index|name))?", re.IGNORECASE
)
_FORMS = "Give one class number a line, or a file name and its class number on each."


@dataclass(frozen=True)
class Labels:
    source: str
    """How a message names them."""
    classes: Array
    names: Sequence[str] = ()
    """If classes were given by name: all the names, sorted, which is how they are numbered."""

    def require_within(self, count: int) -> None:
        """For a model that tells `count` classes apart."""
        if self.names and len(self.names) != count:
            raise OpfitError(
                f"{self.source} names {len(self.names)} classes, but the model has {count}.",
                "Names are numbered in sorted order, so it takes them all. Give class numbers.",
            )
        if (outside := np.flatnonzero((self.classes < 0) | (self.classes >= count))).size:
            raise OpfitError(
                f"{self.source} gives sample {outside[0]} the class {self.classes[outside[0]]}, "
                f"but the model has the classes 0 to {count - 1}.",
                "Number the classes from 0.",
            )


def read_labels(given: LabelsLike | None, samples: Samples | None) -> Labels | None:
    if given is None:
        return None
    if not samples:
        raise OpfitError("--labels are those of the samples.", "Add --calibration.")
    if not isinstance(given, str | os.PathLike):
        labels = _from_array("The labels array", np.asarray(given))
    elif (path := Path(given)).is_dir():
        labels = _from_folders(path, samples)
    elif path.suffix.lower() in arrays.SUFFIXES:
        labels = _from_array(repr(str(path)), _stored_array(path))
    else:
        labels = _from_table(path, samples)
    if len(labels.classes) != len(samples):
        raise OpfitError(
            f"{labels.source} has {len(labels.classes)} labels, for {len(samples)} samples.",
            "Give one label for each sample, in their order.",
        )
    return labels


def _stored_array(path: Path) -> Array:
    stored = arrays.open_arrays(path)
    names = (
        list(stored)
        if len(stored) == 1
        else [x for x in stored if x == "y" or _is_class_heading(x)]
    )
    if len(names) != 1:
        raise OpfitError(
            f"{str(path)!r} has no array named 'labels'.", "Save them as an .npy file."
        )
    return stored[names[0]][()]


def _from_array(source: str, array: Array) -> Labels:
    if array.size != len(array := np.atleast_1d(array)):
        raise OpfitError(
            f"{source} has the shape {list(array.shape)}.", "Give one class number for each sample."
        )
    return _from_words(
        source, [str(int(x) if type(x) is bool else x) for x in array.ravel().tolist()]
    )


def _from_words(source: str, words: Sequence[str]) -> Labels:
    are_numbers = [bool(_NUMBER.fullmatch(word)) and float(word).is_integer() for word in words]
    if all(are_numbers):
        return Labels(source, np.array([float(word) for word in words]).clip(-1, 2**31).astype(int))
    if any(are_numbers) or any(_NUMBER.fullmatch(x) or x.lower() in ("", "nan") for x in words):
        odd = words[are_numbers.index(False)]
        raise OpfitError(f"{source} has the label {odd!r}, which is no class number.", _FORMS)
    names, classes = np.unique(words, return_inverse=True)
    return Labels(source, classes, names.tolist())


def _from_folders(root: Path, samples: Samples) -> Labels:
    """Each sample lies in a folder that is named after its class."""
    words = []
    for file in _sample_files(repr(str(root)), samples):
        parts = Path(os.path.relpath(file, root)).parts
        if len(parts) < 2 or os.pardir in parts:
            raise OpfitError(
                f"The sample {str(file)!r} lies in no subfolder of {str(root)!r}.",
                "Give --labels the samples' own folder, with a subfolder for each class.",
            )
        words.append(parts[0])
    return _from_words(f"The folder {str(root)!r}", words)


def _from_table(path: Path, samples: Samples) -> Labels:
    source, rows = repr(str(path)), _rows(path)
    if len(rows) == 1 and len(rows[0]) == len(samples):  # All on one line.
        return _from_words(source, rows[0])
    # What comes before the headings is a title.
    rows = rows[next((n for n, row in enumerate(rows) if any(map(_is_class_heading, row))), 0) :]
    filled = {column for row in rows for column, cell in enumerate(row) if cell}
    rows = [[cell for column, cell in enumerate(row) if column in filled] for row in rows]
    headings = [*map(_is_class_heading, rows[0])] if rows else []
    column = headings.index(True) if any(headings) else -1
    rows = rows[1:] if any(headings) else rows
    if uneven := [row for row in rows if len(row) != len(headings)]:
        raise OpfitError(f"{source} has a line unlike its first: {' '.join(uneven[0])!r}.", _FORMS)
    words = [row[column] for row in rows]
    keys = [row[1 if column == 0 and len(row) > 1 else 0] for row in rows]
    if len(headings) < 2 or keys in ([*map(str, range(n, n + len(keys)))] for n in (0, 1)):
        return _from_words(source, words)
    return _from_words(source, [words[row] for row in _rows_of_samples(source, keys, samples)])


def _rows(path: Path) -> list[list[str]]:
    text = read_text(path, _FORMS)
    lines = [line for line in text.splitlines() if line.strip(" \t,;\xa0") and line[0] != "#"]
    if delimiter := next((mark for mark in "\t;," if lines and mark in lines[-1].strip()), None):
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return [[cell.strip() for cell in row] for row in rows]
    pairs = [line.strip().rsplit(maxsplit=1) for line in lines]
    is_paired = any(len(pair) == 2 and _NUMBER.fullmatch(pair[1]) for pair in pairs)
    return pairs if is_paired else [[line.strip().strip('"')] for line in lines]


def _is_class_heading(word: str) -> bool:
    return _CLASS_HEADING.fullmatch(word) is not None


def _rows_of_samples(source: str, keys: Sequence[str], samples: Samples) -> list[int]:
    """A row names its sample by the end of the file's path, with or without the extension."""
    rows: dict[tuple[str, ...], int] = {}
    for row, key in enumerate(keys):
        if rows.setdefault(PureWindowsPath(key).parts, row) != row:
            raise OpfitError(f"{source} names {key!r} twice.", "Give each sample one line.")
    found = []
    for file in _sample_files(source, samples):
        paths = file.absolute().parts, file.absolute().with_suffix("").parts
        ends = (parts[start:] for start in range(len(paths[0])) for parts in paths)
        if (end := next((end for end in ends if end in rows), None)) is None:
            cause = f"{source} has no line for the sample {file.name!r}."
            raise OpfitError(cause, suggest(file.name, keys))
        found.append(rows[end])
    if spare := sorted(set(range(len(keys))).difference(found)):
        raise OpfitError(
            f"{source} names {keys[spare[0]]!r}, which is not among the samples.",
            "Take that line out, or add the sample.",
        )
    return found


def _sample_files(source: str, samples: Samples) -> Sequence[Path]:
    if len(samples.files) != len(samples):
        raise OpfitError(
            f"{source} labels files by name, but the samples are not one to a file.",
            "Give one class number a line, in the samples' order.",
        )
    return samples.files
