"""LiteRT in a process of its own, since a bad file can crash it and no loop can be stopped."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from opfit.runtime.litert import LiteRtSession
from opfit.runtime.litert_edits import Edits, edited
from opfit.session import RunError

if TYPE_CHECKING:
    from opfit.ir.graph import Array


class LiteRtProcess:
    """As `LiteRtSession`. The process starts with the first run, and again after a failed one."""

    def __init__(self, path: Path, edits: Edits | None, xnnpack: bool) -> None:
        self._model = path, edits, xnnpack
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, inputs: Sequence[Array], seconds: float | None = None) -> list[Array]:
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )
        assert child.stdin and child.stdout
        timer = threading.Timer(seconds or threading.TIMEOUT_MAX, child.kill)
        timer.start()
        try:
            pickle.dump((self._model, inputs), child.stdin)
            child.stdin.flush()
            answer: list[Array] | str = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            answer = "it crashed" if not timer.finished.wait(0.1) else "it did not end"
        finally:
            timer.cancel()
        if isinstance(answer, str):
            self.close()
            raise RunError(RuntimeError(answer))
        return answer

    def close(self) -> None:
        if self._child:
            with suppress(BrokenPipeError), self._child:
                self._child.kill()
        self._child = None


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A kernel may print.
    session = None
    while True:
        (path, edits, xnnpack), inputs = pickle.load(sys.stdin.buffer)
        try:
            if session is None:
                model = edited(path.read_bytes(), edits) if edits else path
                session = LiteRtSession(model, [x.shape for x in inputs], xnnpack)
            answer: list[Array] | str = session.run(inputs)
        except Exception as error:  # Whatever a damaged file leads to is the parent's to report.
            answer = str(error) or type(error).__name__
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
