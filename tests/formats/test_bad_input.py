"""Each kind of bad model gets an error that names the cause."""

import pickle
import zipfile

import numpy as np
import onnx
import pytest
from models import model, normal

from opfit.api.check import check
from opfit.api.fit import fit
from opfit.errors import OpfitError
from opfit.formats.onnx.load import load
from opfit.formats.onnx.pins import Pins
from opfit.verify.diagnosis import blaming_a_broken_model

DENSE = "(float[N,64] x) => (float[] y) { y = MatMul(x, w) }"
WHOLE = model(DENSE, w=normal(64, 64)).SerializeToString()


def refused(message, *arguments):
    with pytest.raises(OpfitError, match=message) as caught:
        load(*arguments)
    assert caught.value.next_step


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "a TFLite model"),
        (b"\x14\0\0\0ORTM" + bytes(40), "ORT-format"),
        (pickle.dumps({"weights": 1}, 2), "pickled PyTorch"),
        (b'\x10\0\0\0\0\0\0\0{"w":{"shape":1}}', "safetensors"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"hello", "not an ONNX model"),
    ],
)
def test_other_files(tmp_path, contents, message):
    (tmp_path / "m.onnx").write_bytes(contents)
    refused(message, tmp_path / "m.onnx")


def test_a_pytorch_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("archive/data.pkl", "")
    refused("PyTorch", tmp_path / "m.pt")


def test_what_is_no_file(tmp_path):
    refused("No such file", tmp_path / "gone.onnx")
    refused("Is a directory", tmp_path)
    refused("not an ONNX model", "nul\0.onnx")
    refused("A bytes is not a model", WHOLE)


def test_a_file_cut_anywhere_before_its_opset(tmp_path):
    imports = onnx.ModelProto(opset_import=model(DENSE).opset_import).ByteSize()
    for length in (
        *range(1, 120),
        5000,
        *range(len(WHOLE) - imports - 60, len(WHOLE) - imports + 1),
    ):
        (tmp_path / "m.onnx").write_bytes(WHOLE[:length])
        refused("cut short", tmp_path / "m.onnx")


@pytest.fixture
def external(tmp_path):
    def external(**entries):
        proto = model(DENSE, w=normal(64, 64))
        tensor = proto.graph.initializer[0]
        for path in (tmp_path / "model" / "w.bin", tmp_path / "secret.bin"):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(tensor.raw_data)
        tensor.ClearField("raw_data")
        tensor.data_location = tensor.EXTERNAL
        for key, value in ({"location": "w.bin"} | entries).items():
            tensor.external_data.add(key=key, value=str(value))
        (tmp_path / "model" / "m.onnx").write_bytes(proto.SerializeToString())
        return tmp_path / "model" / "m.onnx"

    return external


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"location": "x" * 300}, "is missing"),
        ({"offset": 8}, "too short for tensor 'w'"),
        ({"offset": -8}, "bad offset"),
        ({"length": 8}, "does not match its shape"),
    ],
)
def test_bad_external_data(external, entries, message):
    refused(message, external(**entries))


def test_external_data_outside_the_folder(external, tmp_path, monkeypatch):
    monkeypatch.chdir(external().parent)
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "secret.bin")
    for location in ("../secret.bin", tmp_path / "secret.bin", "link.bin"):
        refused("outside the model's folder", external(location=location).name)


def test_external_data_without_a_path(external):
    refused("came without a path", onnx.load(external(), load_external_data=False))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", "a cycle through"),
        ("y = Add(x, ghost)", "reads 'ghost', which nothing defines"),
        ("y = Relu(x) y = Neg(x)", "'y' is defined twice"),
        ("x = Relu(five) y = Neg(x)", "'x' is defined twice"),
        ("a = Relu(x)", "Nothing computes the output 'y'"),
        ("y = Add(x, five)", r"Node 'y' \(Add\) cannot take float32\[1, 3, 4, 4\], float32\[5\]"),
        ("y = Reshape(x, nine)", r"cannot reshape \[1, 3, 4, 4\] to \[9\]"),
        ("y = Conv(x, narrow)", "for other input channels"),
        ("y = Conv(x, kernel, five)", "'five' must have one number for each channel"),
        ("y = com.microsoft.Gelu(nine)", r"\(com.microsoft::Gelu\) cannot take int64"),
        ("y = Conv<group=0>(x, kernel)", "group is out of range"),
        ("y = Hardmax<axis=4294967295>(x)", "axis is out of range"),
        ("y = MaxPool<kernel_shape=[9,9]>(x)", "window is larger"),
        ("y = PRelu(x, five)", "'five' does not broadcast"),
        ("y = Gather(x, nine)", "outside an axis of 1"),
        ("y = Relu(x, x)", "wrong number of inputs"),
        ("y, z = Relu(x)", "wrong number of outputs"),
        ('y = Add(x, "")', "a required input is empty"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ("y = Softmax<axis=0.5>(x)", "'axis' has the wrong type"),
        ("y = Relu<slope=1>(x)", "'slope' is unknown at opset 17"),
        ("y = Cast<to=99>(x)", r"Node 'y' \(Cast\)"),
        ("y = Reshape(x, many)", "more than 32 axes"),
    ],
)
def test_broken_graphs(body, message):
    weights = {"five": normal(5), "narrow": normal(2, 2, 1, 1), "kernel": normal(2, 3, 1, 1)}
    text = f"(float[1,3,4,4] x) => (float[] y) {{ {body} }}"
    refused(message, model(text, **weights, nine=[9], many=[48] + [1] * 32))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: g.input.append(g.input[0]), "Input 'x' is defined twice"),
        (lambda g: g.initializer.append(g.initializer[0]), "Tensor 'w' is defined twice"),
        (lambda g: g.input[0].ClearField("type"), "Input 'x' has no valid"),
        (lambda g: setattr(g.input[0].type.tensor_type, "elem_type", 99), "Input 'x' has no valid"),
        (lambda g: g.initializer[0].dims.append(-1), "no valid type or shape"),
        (lambda g: g.ClearField("output"), "no outputs"),
    ],
)
def test_broken_declarations(damage, message):
    proto = onnx.ModelProto.FromString(WHOLE)
    damage(proto.graph)
    refused(message, proto)


def test_a_misstated_kernel_is_a_finding_without_a_cure_and_stops_fit(tmp_path):
    text = "(float[1,3,4,4] x) => (float[] y) { y = Conv<kernel_shape=[2,2]>(x, w) }"
    proto = model(text, w=normal(2, 3, 1, 1))
    result = check(proto, "snpe")
    [finding] = result.findings
    assert finding.verdict == "unsupported"
    assert "kernel_shape must agree" in finding.reason
    assert [cause.cures for cause in result.causes] == [()]
    with pytest.raises(OpfitError, match=r"kernel_shape \[2, 2\], but weights of \[2, 3, 1, 1\]"):
        fit(proto, "snpe", tmp_path / "out", verify=False)


def test_an_opset_from_the_future():
    refused("has opset 99", model(DENSE, 99))


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        (Pins(shapes={"X": [1, 64]}), "no input 'X'. Did you mean 'x'"),
        (Pins(dims={"n": 1}), "Did you mean 'N'"),
        (Pins(shapes={"x": [1, 65]}), r"contradicts \[1, 65\]"),
        (Pins(shapes={"x": [1, 64]}, dims={"N": 2}), r"\[2, 64\], which contradicts"),
        (Pins(dims={"N": -1}), "is no size"),
        (Pins(values={"x": "many"}), "is no value for input 'x'"),
    ],
)
def test_bad_pins(pins, message):
    refused(message, onnx.ModelProto.FromString(WHOLE), pins)


def functions(count, calls):
    """Function i calls function `calls(i)` twice."""
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    texts = [
        f"{header} F{i}(p) => (r) {{ q = {calls(i)}(p) r = {calls(i)}(q) }}" for i in range(count)
    ]
    return model(f"(float[2] x) => (float[2] y) {{ y = local.F0(x) }} {' '.join(texts)}")


def test_functions_that_call_themselves_or_multiply():
    refused("no function calls itself", functions(1, lambda _: "local.F0"))
    refused(
        "more than 1,000,000 nodes", functions(22, lambda i: f"local.F{i + 1}" if i < 21 else "Neg")
    )


@pytest.mark.parametrize(
    ("depth", "message"), [(26, "nest more than 24"), (40, "nested too deeply")]
)
def test_deep_nesting(tmp_path, depth, message):
    proto = model("(bool c) => (bool y) { }")
    graph = proto.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.output.add(
                name=f"y{level}" if name == "then_branch" and level < depth - 1 else "c"
            )
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    refused(message, tmp_path / "m.onnx")


def test_calibration_samples_that_the_model_cannot_run_on_are_blamed(tmp_path):
    text = "(int64[4] i) => (float[] y) { x = Gather(table, i) y = MatMul(x, w) }"
    embedding = model(text, table=normal(16, 8), w=normal(8, 8))
    ids = np.random.default_rng(0).integers(0, 16, (16, 4))
    ids[3:, 0] = 99
    with pytest.raises(OpfitError, match="cannot be run on the samples"):
        fit(embedding, "sima", tmp_path / "out", calibration={"i": ids}, verify=False)
    assert not (tmp_path / "out").exists()


def test_a_fault_is_blamed_on_the_model_only_if_it_cannot_run():
    text = '(float[3] x) => (float[] y) { y = Pad<mode="reflect">(x, pads) }'
    for pads, expected in (([1, 1], ZeroDivisionError), ([9, 9], OpfitError)):
        with (
            pytest.raises(expected),
            blaming_a_broken_model(load(model(text, pads=np.array(pads)))),
        ):
            raise ZeroDivisionError
