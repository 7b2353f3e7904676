"""A finding as a model of its own."""

import numpy as np
import onnx
import pytest
from graphs import example

import opfit
from opfit.session import Session

MODEL = """x[1,4,8,8] #w[4,4,3,3] #v[4,4,1,1] |
    a = Conv(x, v) b = ConvTranspose<dilations=[2,2]>(a, w) y = Relu(b)"""


def test_it_runs_and_has_the_same_finding(tmp_path):
    model, feeds = example(MODEL, opset=13)
    path = opfit.extract(model, "b", tmp_path / "tiny.onnx")
    tiny = onnx.load(path)
    onnx.checker.check_model(tiny, full_check=True)
    assert [node.op_type for node in tiny.graph.node] == ["ConvTranspose"]
    assert tiny.opset_import[0].version == 13
    assert opfit.check(path, "sima").findings == opfit.check(model, "sima").findings
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in "ab")
    whole = Session(model.SerializeToString()).run(feeds)
    np.testing.assert_array_equal(Session(path).run(whole)["b"], whole["b"])


def test_a_quantized_node_keeps_its_quantizers(tmp_path):
    model, _ = example(
        """uint8 x[1,4] #s=0.5 uint8 #z=3 |
        a = DequantizeLinear(x, s, z) b = Tanh(a) c = QuantizeLinear(b, s, z) y = Transpose(c)""",
        opset=17,
    )
    tiny = onnx.load(opfit.extract(model, "b", tmp_path / "tiny.onnx"))
    assert [n.op_type for n in tiny.graph.node] == ["DequantizeLinear", "Tanh", "QuantizeLinear"]


def test_it_replaces_no_file_and_suggests_a_name(tmp_path):
    model, _ = example("x[2] | first = Abs(x)")
    (taken := tmp_path / "mine.onnx").write_text("mine")
    with pytest.raises(opfit.OpfitError, match="exists"):
        opfit.extract(model, "first", taken)
    assert taken.read_text() == "mine"
    with pytest.raises(opfit.OpfitError, match="Did you mean 'first'"):
        opfit.extract(model, "frist", tmp_path / "tiny.onnx")
