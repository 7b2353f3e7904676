"""What the driver tells of itself: explanations, dumps, codes and true reasons."""

import numpy as np
import onnx
import pytest
from graphs import worst_decibels
from quantizing import like, named

import opfit
from opfit.session import Session

MODEL = "x[1,4,80,80] #w[4,4,3,3] | c = Conv(x, w) e = Softsign(c) d = Conv(e, w) y = Det(d)"


def test_an_explanation_names_the_chosen_rewrite_and_changes_nothing(tmp_path):
    model, _ = named(MODEL)
    plain = opfit.fit(model, "rml-directml", tmp_path / "a", deny=["Softsign"])
    options = {"deny": ["Softsign"], "explain": "e"}
    told = opfit.fit(model, "rml-directml", tmp_path / "b", **options).explanation
    chosen = [attempt.rewrite for attempt in told.attempts if attempt.outcome == "chosen"]
    assert (told.devices, chosen) == (("accelerator",), ["softsign-as-div"])
    assert all(attempt.detail for attempt in told.attempts) and plain.explanation is None
    files = [sorted(tmp_path.glob(f"{name}/stages/*")) for name in "ab"]
    assert [x.read_bytes() for x in files[0]] == [x.read_bytes() for x in files[1]]
    assert opfit.check(model, "rml-directml", **options).explanation == told


def test_a_node_on_the_host_is_told_why():
    told = opfit.check(named(MODEL)[0], "sima", explain="y").explanation
    assert (told.devices, told.reasons) == (
        ("host",),
        ("The operator must be in the vendor's table.",),
    )
    with pytest.raises(opfit.OpfitError, match="No node 'yy'"):
        opfit.check(named(MODEL)[0], "sima", explain="yy")


def test_only_a_shape_that_depends_on_the_data_is_said_to(tmp_path):
    model, _ = named("x[1,8] #w[8,8] | h = MatMul(x, w) y = Neg(h)")
    scaler = "y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(h)"
    model.graph.node[1].CopyFrom(onnx.parser.parse_node(scaler))
    model.graph.output[0].ClearField("type")
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    (group,) = opfit.fit(model, "sima", tmp_path / "out", skip=["scaler-as-affine"]).host_nodes
    assert "depends on the data" not in group.reason


def test_every_pass_is_dumped_and_computes_the_same(tmp_path):
    model, feeds = named(MODEL.replace(" y = Det(d)", ""))
    options = {"calibration": like(feeds), "dump_passes": tmp_path / "dump", "deny": ["Softsign"]}
    result = opfit.fit(model, "synap", tmp_path / "out", **options)
    files = sorted((tmp_path / "dump").iterdir())
    assert [file.stem[3:] for file in files] == ["import", *(each.name for each in result.passes)]
    expected = Session(model.SerializeToString()).run(feeds)
    assert min(worst_decibels(expected, Session(file).run(feeds)) for file in files) > 100
    assert result.passes[-1].nodes == len(result.after.placement.nodes)


def test_a_dump_replaces_only_an_earlier_dump(tmp_path):
    (tmp_path / "dump").mkdir()
    np.save(tmp_path / "dump" / "mine.npy", 1)
    with pytest.raises(opfit.OpfitError, match="holds other files"):
        opfit.fit(named(MODEL)[0], "sima", tmp_path / "out", dump_passes=tmp_path / "dump")


def test_findings_have_codes_and_only_cures_that_fit_applies(tmp_path):
    model, _ = named(MODEL)
    checked = opfit.check(model, "rml-directml", deny=["Softsign"])
    assert {(each.node, each.rules[0].code) for each in checked.findings} == {
        ("e", "denied"),
        ("y", "unlisted_operator"),
    }
    applied = opfit.fit(model, "rml-directml", tmp_path / "out", deny=["Softsign"]).rewrites
    cures = {name for cause in checked.causes for name in cause.cures}
    assert "softsign-as-div" in cures <= {rewrite.name for rewrite in applied}
