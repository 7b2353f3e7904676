"""Time opfit and its peers as whole processes, in turn, on every model of a folder.

    python benchmarks/speed.py FOLDER [-j JOB]... [-t TARGET]... [-m MODEL]... [--runs N]

It needs the `bench` extra. A figure is the least wall time of the runs, with that run's peak
resident memory. A peer that fails on a model is left out for that model.
"""

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cases import MAIN_TARGETS, Case, cases

import opfit

LARGE_BYTES = 80e6
JOBS = ("start", "check", "fit", "verified")
BIN = Path(sys.executable).parent


class Usage(NamedTuple):
    seconds: float
    megabytes: float


def measure(command: list[object], runs: int, statuses: tuple[int, ...] = (0,)) -> Usage | None:
    usages = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as scratch:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
            start = time.perf_counter()
            process = subprocess.Popen(
                list(map(str, command)), cwd=scratch, env=environment, **quiet
            )
            _, status, used = os.wait4(process.pid, 0)
            usages.append(Usage(time.perf_counter() - start, used.ru_maxrss / 1024))
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in statuses:
            return None
    return min(usages)


def pins(case: Case) -> list[str]:
    shapes = [f"--shape={name}={','.join(map(str, shape))}" for name, shape in case.shapes.items()]
    return shapes + [f"--value={name}={value}" for name, value in case.values.items()]


def simplifiers(case: Case, verified: bool) -> dict[str, list[object]]:
    shapes = [f"{name}:{','.join(map(str, shape))}" for name, shape in case.shapes.items()]
    files = [case.model, "out.onnx"]
    return {
        "onnxsim": [BIN / "onnxsim", *files, int(verified), "--overwrite-input-shape", *shapes],
        "onnxslim": [BIN / "onnxslim", *files, "--input-shapes", *shapes]
        + ["--model-check"] * verified,
    }


def contests(job: str, case: Case, targets: list[str]) -> tuple[dict, dict]:
    """Our commands and the peers', each by its label."""
    if job == "check":
        module = "onnxruntime.tools.check_onnx_model_mobile_usability"
        ours = {"all ten": [BIN / "opfit", "check", case.model, *pins(case)]}
        return ours, {"mobile usability": [sys.executable, "-m", module, case.model]}
    flags = [*pins(case), *["--no-verify"] * (job == "fit")]
    ours = {t: [BIN / "opfit", "fit", case.model, "-t", t, "-o", "out", *flags] for t in targets}
    return ours, simplifiers(case, verified=job == "verified")


def is_large(case: Case) -> bool:
    return sum(file.stat().st_size for file in case.model.parent.glob("model.onnx*")) > LARGE_BYTES


def race(job: str, models: list[Case], targets: list[str], runs: int) -> Iterator[str]:
    ratios: dict[str, list[tuple[bool, float, float]]] = {}
    for case in models:
        ours, peers = contests(job, case, targets)
        timed = {
            name: usage for name, command in peers.items() if (usage := measure(command, runs))
        }
        peer = min(timed, key=timed.__getitem__, default=None)
        cells = [f"{peer} {timed[peer][0]:.2f} s, {timed[peer][1]:.0f} MB" if peer else "none ran"]
        for label, command in ours.items():
            usage = measure(command, runs, statuses=(0, 1))
            cells.append(f"{usage[0]:.2f} s, {usage[1]:.0f} MB" if usage else "FAILED")
            if peer and usage:
                gains = (theirs / own for theirs, own in zip(timed[peer], usage))
                ratios.setdefault(label, []).append((is_large(case), *gains))
        if case is models[0]:
            yield f"\n| {job} | fastest peer | {' | '.join(ours)} |"
            yield "| --- " * (len(ours) + 2) + "|"
        yield f"| {case.name} | {' | '.join(cells)} |"
    summaries = {
        "times faster, geometric mean": lambda rows: statistics.geometric_mean(r[1] for r in rows),
        "times faster, at worst": lambda rows: min(r[1] for r in rows),
        "times faster, over 80 MB": lambda rows: mean_of_large(rows, 1),
        "times less memory, over 80 MB": lambda rows: mean_of_large(rows, 2),
    }
    for title, summary in summaries.items():
        figures = " | ".join(f"{summary(rows):.1f}" for rows in ratios.values())
        yield f"| **{title}** | | {figures} |"


def mean_of_large(rows: list[tuple[bool, float, float]], column: int) -> float:
    large = [row[column] for row in rows if row[0]]
    return statistics.geometric_mean(large) if large else float("nan")


def start_up(runs: int) -> Iterator[str]:
    base = measure([sys.executable, "-c", "import onnxruntime"], 5 * runs)
    yield "\n| start | seconds | against importing onnxruntime |\n| --- | --- | --- |"
    for words in (["--help"], ["targets"], ["ops"]):
        usage = measure([BIN / "opfit", *words], 5 * runs)
        yield f"| `opfit {words[0]}` | {usage.seconds:.3f} | {usage.seconds / base.seconds:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-j", "--job", action="append", choices=JOBS)
    parser.add_argument("-t", "--target", action="append")
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()
    if not shutil.which("onnxslim", path=BIN):
        parser.error("the peers are missing: pip install '.[bench]'")
    compileall.compile_dir(Path(opfit.__file__).parent, quiet=1)
    models = cases(arguments.folder.absolute(), arguments.model)
    for job in arguments.job or JOBS:
        targets = arguments.target or list(MAIN_TARGETS)
        lines = (
            start_up(arguments.runs)
            if job == "start"
            else race(job, models, targets, arguments.runs)
        )
        for line in lines:
            print(line, flush=True)


if __name__ == "__main__":
    main()
