"""Small files that ask for terabytes, and damaged ones, each in a process with 2 GB."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import model

from opfit import limits
from opfit.demo import demo_model
from opfit.formats.onnx.load import load

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory cap")

DOUBLING = " ".join(
    f"n{i} = Neg(d{i}) d{i + 1} = Concat<axis=0>(d{i}, n{i})" for i in range(40)
).replace("(d0", "(one")
GREEDY = {
    "fill": "a = ConstantOfShape(huge) b = ReduceSum(a) y = Add(x, b)",
    "expand": "a = Expand(one, huge) b = Sin(a) y = Mul(x, b)",
    "tile": "a = Tile(x, huge) y = Relu(a)",
    "range": "a = Range(zero, many, unit) b = Cast<to=1>(a) y = Add(x, b)",
    "pad": "a = Pad(x, pads) y = Relu(a)",
    "one-hot": "a = OneHot(index, many, pair) y = Add(x, a)",
    "outer": "a = Expand(one, tall) b = Transpose(a) c = MatMul(a, b) y = Add(x, c)",
    "doubling": f"{DOUBLING} b = ReduceSum(d40) y = Add(x, b)",
    "non-zero": "a = Expand(one, wide) b = NonZero(a) c = Cast<to=1>(b) y = Add(x, c)",
}
NUMBERS = {
    "huge": [10**6, 10**6],
    "tall": [10**6, 1],
    "wide": [16] * 6 + [1] * 24,
    "pads": [0, 0, 10**6, 10**6],
    "zero": 0,
    "unit": 1,
    "index": [1],
    "many": 10**12,
    "one": np.float32([1]),
    "pair": np.float32([0, 1]),
}
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
import opfit
from opfit.errors import OpfitError
for path in sys.argv[1:]:
    print(path, file=sys.stderr)
    opfit.check(path, ["sima", "rml-directml"])
    for target, verify in (("snpe", False), ("sima", True)):
        try:
            opfit.fit(path, target, f"{path}.out", verify=verify)
        except OpfitError as error:
            print(verify, error.next_step)
"""


def test_terabytes_are_left_unfolded_and_not_verified(tmp_path):
    for name, body in GREEDY.items():
        onnx.save(model(f"(float[1,1] x) => (float[] y) {{ {body} }}", **NUMBERS), tmp_path / name)
    command = [sys.executable, "-c", CAPPED, *GREEDY]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall("^True .*--no-verify", done.stdout, re.MULTILINE)) == len(GREEDY)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < limits.MAX_TOTAL_FOLDED_BYTES


def test_all_folded_constants_together_are_limited(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_FOLDED_BYTES", 10_000)
    body = "a = ConstantOfShape(size) b = Sin(a) c = Cos(b) y = Add(x, c)"
    graph = load(model(f"(float[1] x) => (float[] y) {{ {body} }}", size=[1000])).graph
    assert [node.op for node in graph.nodes] == ["Cos", "Add"]


def test_mutants_of_the_demo_model(tmp_path):
    onnx.save(demo_model(), tmp_path / "demo.onnx")
    command = [sys.executable, BENCHMARKS / "fuzz.py", tmp_path, "--count", "20"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "  refused" in done.stdout
    assert "  fitted" in done.stdout
