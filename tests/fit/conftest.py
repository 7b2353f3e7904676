import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest
from graphs import example, worst_decibels

import opfit
from opfit.results.fit import FitResult
from opfit.session import Session


@dataclass
class Fitted:
    result: FitResult
    folder: Path

    def stages(self, device):
        plan = json.loads((self.folder / "plan.json").read_text())
        return [onnx.load(self.folder / s["file"]) for s in plan["stages"] if s["device"] == device]

    def operators(self, device="accelerator"):
        return Counter(node.op_type for stage in self.stages(device) for node in stage.graph.node)

    @property
    def devices(self):
        return "".join(stage.device[0] for stage in self.result.after.placement.stages)

    @property
    def rewrites(self):
        return {rewrite.name for rewrite in self.result.rewrites}


@pytest.fixture
def fitted(tmp_path):
    """Fit an example, and hold the folder's outputs to the original's on an input of our own."""

    def fit(text, target, opset=23, floor=90, **options):
        model, feed = example(text, opset=opset) if isinstance(text, str) else text
        result = opfit.fit(model, target, tmp_path / "out", **options)
        assert result.failure is None
        assert "rewrites" in options or result.blamed == ()
        expected = Session(model.SerializeToString()).run(feed)
        assert worst_decibels(expected, dict(opfit.run(tmp_path / "out", feed))) >= floor
        return Fitted(result, tmp_path / "out")

    return fit
