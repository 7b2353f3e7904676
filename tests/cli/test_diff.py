"""`opfit diff`, and how results show at a prompt."""

import shutil
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from graphs import example

import opfit as api


@pytest.fixture
def fits(opfit):
    chain = "x[1,3,8,8] #w[3,3,1,1] | a = Conv(x, w) b = Relu(a) y = Conv(b, w)"
    onnx.save(example(chain, opset=17)[0], "chain.onnx")
    opfit("fit chain.onnx -t synap -o old")
    opfit("fit chain.onnx -t synap -o far/new --host b")
    return opfit


def changes(found):
    return {c["name"]: c for c in found["comparisons"] if c["trend"] != "same"}


def test_placement_estimate_and_options_are_compared(fits):
    found = fits("diff old far/new --format json").json
    jsonschema.validate(found, fits("schema diff").json)
    changed = changes(found)
    assert [changed["stages"][key] for key in ("old", "new", "trend")] == [1, 3, "worse"]
    assert changed["time"]["new"] > changed["time"]["old"]
    assert [name for name, c in changed.items() if c["topic"] in ("options", "model")] == ["host"]
    assert found["to_host"] == {"b": "Kept on the host by --host b."}
    assert fits("diff far/new old --format json").json["from_host"] == ["b"]
    assert "| stages | 1 | 3 | **+2, worse** |" in fits("diff old far/new --format markdown").out
    assert "result.json: no change" in fits("diff old old/result.json").out


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("old far/new", 0),
        ("old far/new --max-new-stages 2 --max-share-drop 0", 0),
        ("old far/new --max-new-stages 1", 1),
        ("old far/new --max-slowdown 1%", 1),
        ("far/new old --max-slowdown 0 --max-new-stages 0", 0),
        ("old nowhere", 2),
        ("old old/plan.json", 2),
        ("old plain.onnx", 2),
    ],
)
def test_gates(fits, line, status):
    assert fits(f"diff {line}").status == status


def test_accuracy_and_a_new_model_are_compared(opfit):
    samples = np.random.default_rng(0).standard_normal((16, 1, 3, 8, 8), np.float32)
    old = api.fit("plain.onnx", "snpe-htp", "old", calibration=samples, precision="a16")
    new = api.fit("open.onnx", "snpe-htp", "new", calibration=samples, dims={"batch": 1})
    drop = old.quantization.outputs[0].sqnr - new.quantization.outputs[0].sqnr
    changed = {each.name: each for each in api.diff(old, "new").changes}
    assert changed["SQNR of y"].old - changed["SQNR of y"].new == pytest.approx(drop)
    assert changed["SHA-256"].new == new.sha256["open.onnx"]
    assert opfit(f"diff old new --max-sqnr-drop {drop + 0.1}").status == 0
    assert "Gate failed: SQNR of y went" in opfit(f"diff old new --max-sqnr-drop {drop - 0.1}").out


def test_no_gate_passes_on_what_was_not_measured(opfit):
    opfit("fit plain.onnx -t sima -o new")
    shutil.copytree(Path(__file__).parents[1] / "folder" / "format-1", "stored")
    assert "Neither fit has" in opfit("diff new new --max-sqnr-drop 1").out
    assert changes(opfit("diff stored new --format json").json)["stages"]["old"] == 2
    assert opfit("diff stored new --max-share-drop 50%").status == 1


def test_results_are_short_at_a_prompt_and_in_a_notebook(tmp_path):
    nodes = " ".join(f"t{index + 1} = Sigmoid(t{index})" for index in range(200))
    model = example(f"t0[1,4,2,2] | {nodes}")[0]
    model.graph.name = "<i>"
    fitted, checked = (
        api.fit(model, "snpe", tmp_path / "out"),
        api.check(model, "sima", deny=["Sigmoid"]),
    )
    assert repr(checked).startswith(
        "<CheckResult <i> on sima (int8): 200 nodes in the way; 1 stage"
    )
    for result in (fitted, checked, api.diff(fitted, fitted)):
        assert len(repr(result)) < 300
        assert len(result._repr_html_()) < 3000
        assert "<i>" not in result._repr_html_()
    assert "nodes=<200 items>" in repr(fitted.after.placement)
