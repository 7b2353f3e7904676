"""The arrays in .npy and .npz files, read a part at a time and never unpickled."""

from __future__ import annotations

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import numpy as np

from opfit.errors import OpfitError
from opfit.ir.graph import Array

SUFFIXES = frozenset({".npy", ".npz"})
UNNAMED = "arr_0"
"""What numpy calls an array that is saved without a name."""
_ZIP_ENTRY = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field.
_DAMAGE = (
    EOFError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class StoredArray:
    """An array in a file. Indexing its first axis reads only that part."""

    def __init__(self, path: Path, file: IO[bytes], size: int, start: int | None) -> None:
        """`start` is where in `path` the `size` bytes of `file` lie, unless they are compressed."""
        header = np.lib.format
        is_first_version = header.read_magic(file) == (1, 0)
        read = header.read_array_header_1_0 if is_first_version else header.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read(file)
        self._path, self._file, self._start, self._header = path, file, start, file.tell()
        needed = math.prod(self.shape) * self.dtype.itemsize
        is_short = self._header + needed > size and not self.dtype.hasobject
        if min(self.shape, default=0) < 0 or is_short:
            raise EOFError

    def require_plain(self) -> None:
        if self.dtype.hasobject:
            raise OpfitError(
                f"{str(self._path)!r} holds pickled Python objects, which opfit never loads.",
                "Save plain arrays of one shape, with numpy.savez(path, NAME=array).",
            )

    def __getitem__(self, index: int | tuple[()]) -> Array:
        """One position on the first axis, or with `()` everything."""
        self.require_plain()
        with _reading(self._path):
            if self._start is not None and 0 not in self.shape:
                offset = self._start + self._header
                mapped = np.memmap(self._path, self.dtype, "r", offset, self.shape, self._order)
                return np.array(mapped[index])
            if isinstance(index, int) and not self._is_fortran:
                return self._inflate(index, self.shape[1:])
            return np.asarray(self._inflate(0, self.shape)[index])

    @property
    def _order(self) -> Literal["C", "F"]:
        return "F" if self._is_fortran else "C"

    def _inflate(self, index: int, shape: tuple[int, ...]) -> Array:
        length = math.prod(shape) * self.dtype.itemsize
        if not length:
            return np.zeros(shape, self.dtype)
        self._file.seek(self._header + index * length)  # Cheap going forward, as readers do.
        return np.frombuffer(self._file.read(length), self.dtype).reshape(shape, order=self._order)


def open_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of a file, by name. Only their headers are read."""
    with _reading(path), path.open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            return {UNNAMED: StoredArray(path, file, path.stat().st_size, 0)}
        arrays = {}
        with zipfile.ZipFile(path) as archive:  # Its members stay open for as long as they live.
            for entry in archive.infolist():
                if not entry.filename.endswith(".npy"):
                    continue
                start = None
                if entry.compress_type == zipfile.ZIP_STORED:
                    file.seek(entry.header_offset)
                    start = sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))) + file.tell()
                name = entry.filename.removesuffix(".npy")
                arrays[name] = StoredArray(path, archive.open(entry), entry.file_size, start)
        return arrays


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OpfitError(
            f"Cannot read {str(path)!r}: {error.strerror or error}.",
            "Give an .npz or .npy file, or a folder of those or of images.",
        ) from None
    except _DAMAGE:
        raise OpfitError(
            f"{str(path)!r} is cut short, or is not an .npz or .npy file.",
            "Save the samples with numpy.savez(path, NAME=array).",
        ) from None
