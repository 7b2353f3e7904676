"""Put ONNX's own operator tests through `fit`, and hold the stages to the tests' expected outputs.

    python benchmarks/operator_tests.py [-t TARGET]... [-k TEXT] [--sample COUNT] [--verbose]

Each test that onnxruntime passes runs twice: as it is, and with all inputs but the first constant.
Two more rows count parts of the second form: where the computed input is a float of any width, and
where it and all the outputs are float32.
"""

import argparse
import json
import random
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import onnx
from cases import MAIN_TARGETS
from onnx.backend.test.case.node import collect_testcases

import opfit
from opfit.session import RunError, Session

FAULTS = ("wrong", "traceback", "refused", "blamed")


@dataclass(frozen=True)
class Trial:
    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]
    relative: float

    @property
    def forms(self) -> list[str]:
        if "+" not in self.name:
            return ["as it is"]
        is_float = any(x.dtype.kind == "f" for x in self.inputs.values())
        tensors = (*self.inputs.values(), *self.expected.values())
        is_float32 = is_float and all(x.dtype == np.float32 for x in tensors)
        subsets = compress(("float tensors", "float32 in and out"), (is_float, is_float32))
        return ["constant parameters", *subsets]


def agrees(trial: Trial, outputs: dict[str, np.ndarray]) -> bool:
    """By the test's own tolerance, and 1e-5 of the output's range for values near zero."""
    for name, expected in trial.expected.items():
        got = outputs[name]
        if not isinstance(got, np.ndarray) or (got.dtype, got.shape) != (
            expected.dtype,
            expected.shape,
        ):
            return False
        if expected.dtype.kind != "f":
            if not np.array_equal(got, expected):
                return False
            continue
        step = max(1e-5, 2 * float(np.finfo(expected.dtype).eps))
        reach = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        if not np.allclose(got, expected, trial.relative, 1e-7 + step * reach, equal_nan=True):
            return False
    return True


def trials(text: str = "", sample: int | None = None) -> Iterator[Trial]:
    with warnings.catch_warnings(action="ignore"):
        tests = [t for t in collect_testcases(None) if "expanded" not in t.name and text in t.name]
    for test in random.Random(0).sample(tests, sample) if sample else tests:
        inputs, outputs = test.data_sets[0]
        if not all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs)):
            continue
        feed = {entry.name: np.asarray(x) for entry, x in zip(test.model.graph.input, inputs)}
        expected = {entry.name: np.asarray(y) for entry, y in zip(test.model.graph.output, outputs)}
        trial = Trial(test.name, test.model, feed, expected, test.rtol)
        try:
            if not agrees(trial, Session(test.model.SerializeToString()).run(feed)):
                continue
        except RunError:
            continue
        yield trial
        model = onnx.ModelProto.FromString(test.model.SerializeToString())
        for entry in model.graph.input[1:]:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(feed[entry.name], entry.name)
            )
        del model.graph.input[1:]
        yield Trial(
            f"{test.name}+constant", model, dict(list(feed.items())[:1]), expected, test.rtol
        )


def outcome(trial: Trial, target: str) -> tuple[str, str]:
    """Where the test landed (accelerator, partly, host) or one of FAULTS, and a detail."""
    is_finite = all(x.dtype.kind != "f" or np.isfinite(x).all() for x in trial.inputs.values())
    samples = trial.inputs if trial.inputs and is_finite else None  # `fit` refuses NaN as a sample.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "out")
        try:
            # The tests are of the float stages, and some use numbers that fp16 cannot hold.
            result = opfit.fit(trial.model, target, folder, inputs=samples, min_sqnr=-300)
            if faults := [warning for warning in result.warnings if "has a fault" in warning]:
                return "blamed", " ".join(faults)
            if result.blamed:
                return "blamed", ", ".join(result.blamed)
            if "could be placed" in (result.failure or ""):
                return "host", ""
            if result.failure:
                return "wrong", result.failure
            outputs = dict(trial.inputs)
            for stage in json.loads((folder / "plan.json").read_text())["stages"]:
                outputs |= Session(folder / stage["file"]).run(outputs)
        except opfit.OpfitError as error:
            return "refused", error.cause
        except Exception:
            return "traceback", traceback.format_exc(-2)
    if not agrees(trial, outputs):
        return "wrong", ", ".join(rewrite.name for rewrite in result.rewrites)
    adapters = {"Cast", "Reshape", "Transpose"}
    on_host = {op for group in result.host_nodes for op in group.ops}
    return ("accelerator", "") if on_host <= adapters else ("partly", ", ".join(on_host))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-t", "--target", action="append")
    parser.add_argument("-k", default="", metavar="TEXT")
    parser.add_argument("--sample", type=int)
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    counts: dict[tuple[str, str], Counter[str]] = {}
    for trial in trials(arguments.k, arguments.sample):
        for target in arguments.target or MAIN_TARGETS:
            where, detail = outcome(trial, target)
            for form in trial.forms:
                counts.setdefault((target, form), Counter())[where] += 1
            if where in FAULTS or arguments.verbose:
                print(where, trial.name, target, detail, flush=True)
    print("| target | form | tests | on the accelerator | partly | on the host | faults |")
    print("| --- " * 7 + "|")
    for (target, form), count in sorted(counts.items(), key=lambda row: row[0][1]):
        total, faults = count.total(), sum(count[fault] for fault in FAULTS)
        shares = (f"{count[where] / total:.1%}" for where in ("accelerator", "partly", "host"))
        print("|", " | ".join([target, form, str(total), *shares, str(faults)]), "|")


if __name__ == "__main__":
    main()
