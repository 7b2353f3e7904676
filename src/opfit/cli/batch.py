"""Checking many models at once."""

from __future__ import annotations

import gc
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from opfit.cli.failures import in_words
from opfit.progress import Progress
from opfit.report.json import Unreadable
from opfit.results.check import CheckResult

Checker: TypeAlias = Callable[[str], list[CheckResult]]
Outcome: TypeAlias = list[CheckResult] | Unreadable
_MOST_WORKERS = 61  # Windows refuses more.


def check_each(checker: Checker, models: Sequence[str], progress: Progress) -> list[Outcome]:
    """An outcome for each model, in order, from a process for each core."""
    from concurrent.futures import ProcessPoolExecutor  # Late: one model needs no pool.

    outcomes: list[Outcome] = []
    workers = min(len(models), os.cpu_count() or 1, _MOST_WORKERS)
    pool = ProcessPoolExecutor(workers, initializer=_start_worker)
    try:
        for outcome in pool.map(partial(_attempt, checker), models):
            outcomes.append(outcome)
            progress("Checking", len(outcomes), len(models))
    finally:
        pool.shutdown(cancel_futures=True)
    return outcomes


def _start_worker() -> None:
    # Ctrl-C reaches the workers too. They end at once, and the parent does the talking.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.freeze()


def _attempt(checker: Checker, model: str) -> Outcome:
    try:
        return checker(model)
    except Exception as error:
        worded = in_words(error)
        return Unreadable(model, worded.cause, worded.next_step)
    finally:
        gc.collect()  # The last model's graph, since automatic collections are rare.
