"""Making a folder appear whole or not at all, without losing anything that was there.

The result is written in a hidden workspace beside its place, and moved there by renaming.
"""

from __future__ import annotations

import glob
import itertools
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opfit.errors import OpfitError
from opfit.folder import manifest

_ANOTHER = "Name another folder with -o."
_MAX_NAME_SHOWN = 48
_SHELF = "kept"


class Staging:
    """A folder under construction."""

    def __init__(self, directory: Path, workspace: Path) -> None:
        self.path = workspace / "next"
        """Where to write."""
        self._directory = directory
        self._workspace = workspace
        self.path.mkdir()
        (workspace / "owned").touch()

    def require_owned(self) -> None:
        """A run that finishes first takes away the workspaces of the others."""
        if not (self._workspace / "owned").exists():
            cause = f"Another run has written {str(self._directory)!r} meanwhile."
            raise OpfitError(cause, _ANOTHER) from None

    def commit(self) -> tuple[str, ...]:
        """Put what was written in the place of the previous result.

        Gives the user's own files from that one, where they now lie within the folder.
        """
        directory, previous = self._directory, self._workspace / "previous"
        kept: list[Path] = []
        self.require_owned()
        _require_replaceable(directory)
        manifest.write(self.path)
        directory.parent.mkdir(parents=True, exist_ok=True)
        try:
            if directory.exists():
                kept = self._carry_over(list(manifest.strangers(directory)))
                shutil.copymode(directory, self.path)
                directory.rename(previous)
            self.path.rename(directory)
        finally:
            _restore(self._workspace, directory)
        for abandoned in _workspaces(self._workspace.parent, directory):
            if abandoned != self._workspace:  # Moved first: a live run then fails as a whole.
                with suppress(OSError):
                    abandoned.rename(self._workspace / abandoned.name)

        return tuple(path.as_posix() for path in kept)

    def _carry_over(self, names: list[Path]) -> list[Path]:
        """What lay among opfit's files belongs to the old model, and goes where no tool looks."""
        is_in_the_way = {n: len(n.parts) > 1 or os.path.lexists(self.path / n) for n in names}
        shelves = (Path(f"{_SHELF}-{number}") for number in itertools.count(1))
        shelf = next(path for path in shelves if not os.path.lexists(self._directory / path))
        places = [shelf / name if is_in_the_way[name] else name for name in names]
        for name, place in zip(names, places):
            source = self._directory / name
            (self.path / place).parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir() and not source.is_symlink():
                shutil.copytree(source, self.path / place, symlinks=True)
            else:
                shutil.copy2(source, self.path / place, follow_symlinks=False)
        return places


@contextmanager
def staged(directory: str | os.PathLike[str], inputs: Iterable[Path] = ()) -> Iterator[Staging]:
    """Unless `commit` is called, nothing changes. `inputs` are files that must not lie inside."""
    shown = repr(os.fspath(directory))
    try:
        place = Path(os.path.realpath(directory))
        for path in inputs:
            if any(p.is_relative_to(place) for p in (path.resolve(), path.parent.resolve())):
                raise OpfitError(f"The output folder {shown} holds {str(path)!r}.", _ANOTHER)
        if Path.cwd().is_relative_to(place):
            raise OpfitError(f"The output folder {shown} holds the working directory.", _ANOTHER)
        home = next(parent for parent in place.parents if parent.exists())
        for abandoned in _workspaces(home, place):
            _restore(abandoned, place)
        _require_replaceable(place)
        workspace = Path(tempfile.mkdtemp(prefix=_prefix(place), dir=home))
        try:
            staging = Staging(place, workspace)
            try:
                yield staging
            except Exception:
                staging.require_owned()
                raise
            staging.require_owned()
        finally:
            if place.exists() or not (workspace / "previous").exists():
                shutil.rmtree(workspace, ignore_errors=True)
    except OSError as error:
        raise OpfitError(
            f"Cannot write {shown}: {error.strerror or error}.",
            "Close any program that is using it, free some space or mend the permissions, or "
            "name another folder with -o.",
        ) from None


def _prefix(directory: Path) -> str:
    """Tells this folder's workspaces from those of any other."""
    digest = zlib.crc32(os.fsencode(directory))
    return f".{directory.name[:_MAX_NAME_SHOWN]}.opfit-{digest:08x}-"


def _workspaces(home: Path, directory: Path) -> list[Path]:
    return list(home.glob(f"{glob.escape(_prefix(directory))}*"))


def _restore(workspace: Path, directory: Path) -> None:
    """Undo the first of the two renames, if the second did not follow."""
    if (workspace / "previous").exists() and not directory.exists():
        (workspace / "previous").rename(directory)


def _require_replaceable(directory: Path) -> None:
    if not directory.exists():
        return
    if not directory.is_dir():
        raise OpfitError(f"{str(directory)!r} is a file, not a folder.", _ANOTHER)
    if manifest.read(directory) is None and any(directory.iterdir()):
        raise OpfitError(
            f"The folder {str(directory)!r} is not empty, and opfit did not write it.",
            "Name another folder with -o, or move this one away.",
        )
