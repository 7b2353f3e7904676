"""Holding opfit against Qualcomm's HTP back end, which onnxruntime-qnn runs on a PC.

python benchmarks/htp.py operators      check's verdicts against its placement of ONNX's tests
python benchmarks/htp.py stages DIR...  whether it takes each accelerator stage of a fit whole
python benchmarks/htp.py models FOLDER  the same, after calibrating each model on shuffled inputs
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import onnxruntime_qnn
from cases import Case, cases, shuffled_samples
from operator_tests import Trial, trials

import opfit
from opfit.errors import OpfitError
from opfit.ir.graph import Array
from opfit.session import RunError

SM8650 = 57
_FATAL_ONLY = 4
_FP16_TOLERANCE = 0.03
"""Of the largest expected value. Rounding to fp16 stays far below it."""


@cache
def _devices() -> list[Any]:
    name = onnxruntime_qnn.get_ep_name()
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    onnxruntime.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]


class HtpSession:
    """A model compiled for the HTP. What it refuses runs on the CPU, so look at `whole` first."""

    def __init__(self, model: Path | bytes, soc_model: int = SM8650) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # With optimizations on, onnxruntime would rewrite the nodes that are under test.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings = {
            "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
            "soc_model": str(soc_model),
            "offload_graph_io_quantization": "0",
        }
        options.add_provider_for_devices(_devices(), settings)
        try:
            self._session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise RunError(error) from None
        parts = self._session.get_provider_graph_assignment_info()
        on_cpu = [part for part in parts if part.ep_name != onnxruntime_qnn.get_ep_name()]
        self.partitions = len(parts) - len(on_cpu)
        self.refused = [(node.op_type, node.name) for part in on_cpu for node in part.get_nodes()]

    @property
    def whole(self) -> bool:
        return self.partitions == 1 and not self.refused

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """All outputs, by name. Tensors that the model does not take are ignored."""
        inputs = {entry.name: feeds[entry.name] for entry in self._session.get_inputs()}
        try:
            results = self._session.run(None, inputs)
        except Exception as error:
            raise RunError(error) from None
        return {entry.name: y for entry, y in zip(self._session.get_outputs(), results)}


def isolated(function: Callable[..., str], *arguments: Any) -> str:
    """The result of a call in a process of its own, since the back end can abort."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _mute) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            return "crashed"


def _mute() -> None:
    """The compiler prints its progress, whatever the log level."""
    null = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(null, descriptor)


def _matches(results: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
    for name, wanted in expected.items():
        got = results[name]
        if np.shape(got) != wanted.shape:
            return False
        if wanted.dtype.kind != "f":
            if not np.array_equal(got, wanted):
                return False
            continue
        finite = np.isfinite(wanted)
        scale = np.abs(wanted[finite]).max(initial=1e-3)
        if not np.all(np.abs(got[finite] - wanted[finite]) <= _FP16_TOLERANCE * scale):
            return False
    return True


def placement(trial: Trial) -> str:
    """One of taken, refused and wrong."""
    try:
        session = HtpSession(trial.model.SerializeToString())
        if not session.whole:
            return "refused"
        return "taken" if _matches(session.run(trial.inputs), trial.expected) else "wrong"
    except RunError:
        return "refused"


def verdict(trial: Trial, target: str) -> str:
    """Either passes or fails; or folds, if `check` finds no node to judge."""
    try:
        result = opfit.check(trial.model, target, detailed=False)
    except OpfitError:
        return "fails"
    if result.obstacles:
        return "fails"
    return "passes" if any(stage.nodes for stage in result.placement.stages) else "folds"


def compare_operators(text: str) -> None:
    """Print the agreement, and the tests that `check` passes though the back end does not."""
    counts: Counter[tuple[str, bool]] = Counter()
    too_lax, ours, seen = [], 0, set()
    for trial in trials(text):
        model = trial.model.SerializeToString()
        # A test with one input is the same with its others made constant.
        if model in seen or (said := verdict(trial, "snpe-htp")) == "folds":
            continue
        seen.add(model)
        outcome = isolated(placement, trial)
        runs = outcome == "taken"
        counts[said, runs] += 1
        if said == "passes" and not runs:
            too_lax.append(f"  {trial.name}: {outcome}")
        ours += said == "fails" and runs and verdict(trial, "snpe") == "passes"
    if not counts:
        sys.exit(f"No test has {text!r} in its name.")
    print("| | HTP runs it | HTP refuses it, or is wrong |\n|---|---|---|")
    for said in ("passes", "fails"):
        print(f"| `check` {said} it | {counts[said, True]} | {counts[said, False]} |")
    agreed = counts["passes", True] + counts["fails", False]
    print(f"\nAgreement: {agreed} of {counts.total()}, {agreed / counts.total():.1%}.")
    print(f"Of those that check fails and HTP runs, {ours} pass the converter's table.")
    print("Passed by check, but not by HTP:", *too_lax, sep="\n")


def stage_report(path: Path) -> str:
    try:
        session = HtpSession(path)
    except RunError as error:
        return f"not compiled: {error}"
    if session.whole:
        return "whole"
    refused = Counter(op for op, _ in session.refused)
    names = ", ".join(name for _, name in session.refused[:3])
    return f"{session.partitions} partitions; refused {dict(refused)}, such as {names}"


def compare_stages(folders: Iterable[Path]) -> bool:
    """Print a line for each accelerator stage, float and quantized. True if all are whole."""
    reports = []
    for folder in folders:
        for stage in json.loads((folder / "plan.json").read_text(encoding="utf-8"))["stages"]:
            if stage["device"] == "accelerator":
                for file in filter(None, (stage["file"], stage.get("quantized"))):
                    reports.append(isolated(stage_report, folder / file))
                    print(f"{folder / file}: {reports[-1]}", flush=True)
    print(f"{reports.count('whole')} of {len(reports)} stages are taken whole.")
    return set(reports) == {"whole"}


def compare_models(chosen: list[Case], precision: str | None) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return compare_stages(calibrated(case, precision, Path(scratch)) for case in chosen)


def calibrated(case: Case, precision: str | None, parent: Path) -> Path:
    pins = {"shapes": case.shapes, "values": case.values}
    options = {"calibration": shuffled_samples(case), "min_sqnr": -300, "precision": precision}
    opfit.fit(case.model, "snpe-htp", parent / case.name, verify=False, **pins, **options)
    return parent / case.name


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("operators").add_argument("-k", default="", help="part of a name")
    commands.add_parser("stages").add_argument("folders", nargs="+", type=Path)
    models = commands.add_parser("models")
    models.add_argument("folder", type=Path)
    models.add_argument("-m", "--model", action="append")
    models.add_argument("--precision")
    arguments = parser.parse_args()
    if arguments.command == "models":
        chosen = cases(arguments.folder, arguments.model)
        return 0 if compare_models(chosen, arguments.precision) else 1
    if arguments.command == "stages":
        return 0 if compare_stages(arguments.folders) else 1
    compare_operators(arguments.k)
    return 0


if __name__ == "__main__":
    sys.exit(main())
