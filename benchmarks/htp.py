"""Holding opfit against Qualcomm's HTP back end, which onnxruntime-qnn runs on a PC.

python benchmarks/htp.py operators      check's verdicts against its placement of ONNX's tests
python benchmarks/htp.py stages DIR...  whether it takes each accelerator stage of a fit whole
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
import onnxruntime_qnn

import opfit
from opfit.errors import OpfitError
from opfit.graph.ir import Array
from opfit.graph.runtime import RunError, Session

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


class Case(NamedTuple):
    name: str
    op: str
    model: bytes
    feeds: dict[str, Array]
    expected: list[Array]


def operator_cases() -> Iterator[Case]:
    """ONNX's one-node tests on plain tensors: as they are, and with later inputs made constant."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        graph, (inputs, expected) = test.model.graph, test.data_sets[0]
        tensors = all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *expected))
        if "_expanded" in test.name or len(graph.node) != 1 or not inputs or not tensors:
            continue
        op = graph.node[0].op_type
        feeds = {entry.name: np.asarray(x) for entry, x in zip(graph.input, inputs)}
        yield Case(test.name, op, test.model.SerializeToString(), feeds, expected)
        if len(feeds) > 1:
            first, *others = feeds
            model = onnx.ModelProto.FromString(test.model.SerializeToString())
            del model.graph.input[1:]
            model.graph.initializer.extend(
                onnx.numpy_helper.from_array(feeds[n], n) for n in others
            )
            name = f"{test.name}, constant"
            yield Case(name, op, model.SerializeToString(), {first: feeds[first]}, expected)


def _matches(results: Mapping[str, Array], expected: list[Array]) -> bool:
    for got, wanted in zip(results.values(), map(np.asarray, expected)):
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


def placement(case: Case) -> str:
    """One of taken, refused and wrong; or skipped, if onnxruntime's CPU provider fails too."""
    try:
        if not _matches(Session(case.model).run(case.feeds), case.expected):
            return "skipped"
    except RunError:
        return "skipped"
    try:
        session = HtpSession(case.model)
        if not session.whole:
            return "refused"
        return "taken" if _matches(session.run(case.feeds), case.expected) else "wrong"
    except RunError:
        return "refused"


def verdict(case: Case, target: str) -> str:
    """ "passes" or "fails"; "folds" if `check` finds no node to judge."""
    try:
        result = opfit.check(onnx.ModelProto.FromString(case.model), target, detailed=False)
    except OpfitError:
        return "fails"
    if any(finding.verdict in ("wrong", "unsupported") for finding in result.findings):
        return "fails"
    return "passes" if any(stage.nodes for stage in result.placement.stages) else "folds"


def compare_operators(cases: Mapping[str, Case], placements: Mapping[str, str]) -> None:
    """Print the agreement, and the tests that `check` passes though the back end does not."""
    counts: Counter[tuple[str, bool]] = Counter()
    too_lax, ours = [], 0
    for name, case in cases.items():
        if placements[name] == "skipped" or (said := verdict(case, "snpe-htp")) == "folds":
            continue
        runs = placements[name] == "taken"
        counts[said, runs] += 1
        if said == "passes" and not runs:
            too_lax.append(f"  {name}: {placements[name]}")
        ours += said == "fails" and runs and verdict(case, "snpe") == "passes"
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


def compare_stages(folders: list[Path]) -> bool:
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


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("operators").add_argument("ops", nargs="*", help="only these operators")
    commands.add_parser("stages").add_argument("folders", nargs="+", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "stages":
        return 0 if compare_stages(arguments.folders) else 1
    cases = {c.name: c for c in operator_cases() if c.op in (arguments.ops or [c.op])}
    if not cases:
        parser.error("ONNX has no tests for those operators")
    compare_operators(cases, {name: isolated(placement, case) for name, case in cases.items()})
    return 0


if __name__ == "__main__":
    sys.exit(main())
