"""The list of what opfit wrote in a folder, which tells its files from the user's."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

NAME = ".opfit.json"
_BLOCK = 2**20


class _Manifest(msgspec.Struct):
    files: dict[str, str]
    """A fingerprint for each file's path. A folder's is empty."""


def write(folder: Path) -> None:
    paths = sorted(folder.rglob("*"))
    files = {path.relative_to(folder).as_posix(): _fingerprint(path) for path in paths}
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
    pending = [folder]
    for parent in pending:
        for path in sorted(parent.iterdir()):
            name = path.relative_to(folder)
            if name == Path(NAME):
                continue
            expected = written.get(name.as_posix())
            if expected is None or path.is_symlink() or expected != _fingerprint(path):
                yield name
            elif path.is_dir():
                pending.append(path)


def _fingerprint(path: Path) -> str:
    """The size and a checksum. Times would not survive copying the folder."""
    if path.is_dir():
        return ""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
        return f"{file.tell()}:{checksum:08x}"
