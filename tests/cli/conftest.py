import json
import shlex
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from graphs import example

from opfit.cli import execute


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def opfit(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a few models."""
    monkeypatch.chdir(tmp_path)
    model, feeds = example("x[1,3,8,8] #w[4,3,1,1] | a = Conv(x, w) y = Relu(a)", opset=17)
    onnx.save(model, "plain.onnx")
    np.savez("input.npz", **feeds)
    model.graph.input[0].name = model.graph.node[0].input[0] = "input:0"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, "open.onnx")
    split = "x[1,3,8,8] #w[3,3,1,1] | a = Conv(x, w) b = Tan(a) y = Conv(b, w)"
    onnx.save(example(split, opset=17)[0], "split.onnx")

    def run(line):
        try:
            status = execute(shlex.split(line))
        except SystemExit as stop:  # --help and --version
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
