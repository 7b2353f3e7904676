"""The list of what opfit wrote in a folder, which tells its files from the user's."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

NAME = ".opfit.json"
_FOLDER = ""
_BLOCK = 2**20


class _Manifest(msgspec.Struct):
    files: dict[str, str]
    """A fingerprint for each file's path. A folder's is empty."""


def write(folder: Path) -> None:
    paths = sorted(folder.rglob("*"))
    names = (path.relative_to(folder).as_posix() for path in paths)
    files = dict(zip(names, _fingerprints(paths)))
    (folder / NAME).write_bytes(msgspec.json.format(msgspec.json.encode(_Manifest(files))))


def read(folder: Path) -> dict[str, str] | None:
    """None for a folder that opfit did not write."""
    try:
        return msgspec.json.decode((folder / NAME).read_bytes(), type=_Manifest).files
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def strangers(folder: Path) -> Iterator[Path]:
    """What the user has added or changed, relative to the folder. An added folder is one entry."""
    written = read(folder) or {}
    pending, listed = [folder], {}
    for parent in pending:
        for path in sorted(set(parent.iterdir()) - {folder / NAME}):
            expected = written.get(path.relative_to(folder).as_posix())
            if expected == _FOLDER and path.is_dir() and not path.is_symlink():
                pending.append(path)
            elif expected and path.is_file() and not path.is_symlink():
                listed[path] = expected
            else:
                yield path.relative_to(folder)
    for (path, expected), found in zip(listed.items(), _fingerprints(listed)):
        if found != expected:
            yield path.relative_to(folder)


def _fingerprints(paths: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor() as pool:  # Checksums run outside the interpreter's lock.
        return list(pool.map(_fingerprint, paths))


def _fingerprint(path: Path) -> str:
    """The size and a checksum. Times would not survive copying the folder."""
    if path.is_dir():
        return _FOLDER
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
        return f"{file.tell()}:{checksum:08x}"
