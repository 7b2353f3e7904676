import ast
import json
import re
import subprocess

import numpy as np
import onnx
import pytest
from graphs import decibels
from quantizing import CNN, Fitted, constants, first, like, named, producers

import opfit
from opfit.session import Session

TWO_INPUTS = (
    "x[1,4,8,8] z[1,4,8,8] #w[4,4,1,1] #k=60.0 #b[4] | a = Conv(x, w, b) r = Relu(a) "
    "s = Add(r, z) t = Tanh(s) up = Add(t, k) down = Sub(up, k) u = Tanh(down) c = Conv(u, w) "
    "y = Sigmoid(c)"
)


def fitted_on(target, tmp_path, text=TWO_INPUTS, **options):
    model, feeds = named(text)
    return Fitted(model, like(feeds), target, tmp_path / "out", **options)


def commands(fitted, tmp_path):
    """The arguments that next.sh passes, with programs that only record them."""
    programs = tmp_path / "bin"
    programs.mkdir()
    tools = "snpe-onnx-to-dlc snpe-dlc-quantize snpe-dlc-graph-prepare synap_convert python3"
    for name in tools.split():
        (programs / name).write_text(f"#!/bin/sh\nprintf '%s\\t' {name} \"$@\"\necho\n")
        (programs / name).chmod(0o755)
    script, path = fitted.folder / "vendor/next.sh", {"PATH": f"{programs}:/usr/bin:/bin"}
    done = subprocess.run(["sh", script], env=path, capture_output=True, text=True, check=True)
    return [line.rstrip("\t").split("\t") for line in done.stdout.splitlines()]


def after(words, flag):
    return words[words.index(flag) + 1]


def test_snpe_overrides_cover_every_rounded_tensor(tmp_path):
    fitted = fitted_on("snpe-htp", tmp_path, min_sqnr=30)
    overrides, stage = fitted.json("stage-0/overrides.json"), fitted.stage()
    records = overrides["activation_encodings"] | overrides["param_encodings"]
    model = onnx.load(fitted.folder / "vendor/stage-0/model.onnx")
    assert {*producers(model), *constants(model), "x", "z"} - records.keys() == {"a"}  # Fused.
    for name, channels in records.items():
        dequantize = producers(stage).get(name) or producers(stage)[f"{name}/rounded"]
        scales, zeros = (np.ravel(constants(stage)[each]) for each in dequantize.input[1:])
        for record, scale, zero in zip(channels, scales, zeros, strict=True):
            # The tools work from min and max alone.
            steps = 2 ** record["bitwidth"] - 1
            assert (record["max"] - record["min"]) / steps == pytest.approx(scale)
            assert record["offset"] == np.iinfo(zero.dtype).min - int(zero)
            assert record["min"] / scale == pytest.approx(record["offset"])
    assert (records["up"][0]["bitwidth"], records["w"][0]["is_symmetric"]) == (16, "True")


def test_snpe_commands_and_raw_inputs_keep_the_models_layout(tmp_path):
    fitted = fitted_on("snpe", tmp_path)
    convert, quantize, prepare = commands(fitted, tmp_path)
    vendor = fitted.folder / "vendor"
    assert convert[-2:] == ["--preserve_io", "layout"] and (vendor / after(convert, "-i")).exists()
    assert after(convert, "-o") == after(quantize, "--input_dlc")
    assert after(quantize, "--output_dlc") == after(prepare, "--input_dlc")
    lines = (vendor / after(quantize, "--input_list")).read_text().splitlines()
    files = dict(entry.split(":=") for entry in lines[3].split())
    assert (len(lines), files.keys()) == (16, {"x", "z"})
    assert np.array_equal(np.fromfile(vendor / files["z"], "f4"), fitted.samples["z"][3].ravel())


def test_the_synap_metafile_names_raised_and_host_layers(tmp_path):
    fitted = fitted_on("synap", tmp_path, host=["s", "r", "a"], min_sqnr=30)
    here = fitted.folder / "vendor/stage-1"
    text = (here / "meta.yaml").read_text()
    types = dict(re.findall(r'^    "(.+)": "(.+)"$', text, re.MULTILINE))
    assert types == {"*": "uint8"} | {layer.name: "int16" for layer in fitted.report.raised}
    assert {"up", "down"} <= types.keys()
    (pattern,) = json.loads(re.search(r'"dataset": (.*)', text)[1])
    assert [np.load(path).shape for path in here.glob(pattern)] == [(1, 4, 8, 8)] * 16
    assert '"*": "npu"\n  "a": "cpu"' in (here.parent / "joined.yaml").read_text()
    assert after(commands(fitted, tmp_path)[0], "--meta") == "stage-1/meta.yaml"


def test_sima_marks_raised_layers_and_the_first_after_them(tmp_path):
    text = (
        "x[1,4,8,8] #w[4,4,1,1] #v[4,4,1,1] | a = Conv(x, w) e = Mul(a, a) q = Mul(e, e) "
        "s = Sigmoid(q) y = Conv(s, v)"
    )
    fitted = fitted_on("sima", tmp_path, text, min_sqnr=28)
    config = fitted.json("stage-0/stage.json")
    model = onnx.load(fitted.folder / "vendor" / config["model"])
    marks = {
        producers(model)[node.input[0]].name: node.attribute[0].s.decode()
        for node in model.graph.node
        if (node.domain, node.op_type) == ("ai.sima", "AnnotatePrecision")
    }
    assert marks == {"e": "bfloat16", "q": "bfloat16", "s": "int8"}
    assert "Cast" not in {node.op_type for node in model.graph.node}
    assert commands(fitted, tmp_path) == [["python3", "compile.py", "stage-0"]]
    ast.parse((fitted.folder / "vendor/compile.py").read_text())


def test_spacemit_gets_one_model_in_the_form_of_xslim(tmp_path):
    fitted = fitted_on("spacemit", tmp_path, host=["y"], min_sqnr=30)
    config, vendor = fitted.json("provider.json"), fitted.folder / "vendor"
    onnx.checker.check_model(vendor / config["model"], full_check=True)
    model = onnx.load(vendor / config["model"])
    assert config["provider_options"]["SPACEMIT_EP_DISABLE_OP_NAME_FILTER"] == "y"
    assert "Relu" not in {node.op_type for node in model.graph.node}
    assert constants(model)[first(model, "Sub").input[1]].dtype == "float16"
    result = Session(vendor / config["model"]).run(np.load(vendor / "reference/inputs.npz"))
    assert decibels(np.load(vendor / "reference/outputs.npz")["y"], result["y"]) > 30
    ast.parse((vendor / "run.py").read_text())


def test_radeon_ml_gets_operations_in_order_and_a_half_model(tmp_path):
    model, feeds = named(CNN)
    fitted = Fitted(model, None, "rml-directml", tmp_path / "out", precision="fp16")
    content, known = fitted.json("stage-0/operations.json"), set()
    for operation in content["operations"]:
        assert known.issuperset(operation["inputs"])
        known.add(operation["output"])
    kinds = [x["type"] for x in content["operations"] if x["inputs"]]
    assert kinds[:3] == ["RML_OP_CONV_2D", "RML_OP_BIAS_ADD", "RML_OP_RELU"]
    half = fitted.folder / "vendor" / content["model"]
    result = Session(half).run({"x": feeds["x"].astype("float16")})["y"]
    assert decibels(opfit.run(fitted.folder, feeds)["y"], result.astype("float32")) > 50
    assert "Cast" not in {node.op_type for node in onnx.load(half).graph.node}


def test_references_are_what_run_gives(tmp_path):
    folder = fitted_on("sima", tmp_path, CNN).folder
    reference = folder / "vendor/reference"
    for name, quantized in (("outputs", False), ("outputs.q", True)):
        result = opfit.run(folder, reference / "inputs.npz", quantized=quantized)
        assert np.array_equal(np.load(reference / f"{name}.npz")["y"], result["y"])


@pytest.mark.parametrize("target", ["sima", "synap", "snpe"])
def test_a_float_fit_points_at_its_stage(target, tmp_path):
    fitted = Fitted(named(CNN)[0], None, target, tmp_path / "out")
    texts = [fitted.folder / "vendor/next.sh", *fitted.folder.glob("vendor/*/*.json")]
    assert "../stages/0-accelerator.onnx" in "".join(path.read_text() for path in texts)
    assert len(commands(fitted, tmp_path)) == (2 if target == "snpe" else 1)


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("target", ["sima", "spacemit", "synap", "snpe"])
def test_odd_names_stay_names(target, calibrated, tmp_path):
    model, feeds = named(TWO_INPUTS)

    def odd(name):
        return f"{name} ${{ENV:HOME}};'\"\n#../{name}..."

    for entry in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        entry.name = odd(entry.name)
    for node in model.graph.node:
        node.name = odd(node.name)
        node.input[:], node.output[:] = map(odd, node.input[:]), map(odd, node.output[:])
    del model.graph.value_info[:]
    samples = like({odd(name): x for name, x in feeds.items()}) if calibrated else None
    fitted = Fitted(model, samples, target, tmp_path / "out", host=["y*"])
    for path in (fitted.folder / "vendor").rglob("*"):
        assert re.fullmatch(r"[\w.-]+", path.name)
        if path.suffix in (".sh", ".md", ".txt", ".yaml", ".json", ".py"):
            assert "${ENV" not in path.read_text()
    assert commands(fitted, tmp_path)
