import ast
import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import decibels
from quantizing import CNN, Fitted, constants, first, like, named, producers, stored

import opfit
from opfit.session import Session

TWO_INPUTS = (
    "x[1,4,8,8] z[1,4,8,8] #w[4,4,1,1] #k=60.0 #b[4] | a = Conv(x, w, b) r = Relu(a) "
    "s = Add(r, z) t = Tanh(s) up = Add(t, k) down = Sub(up, k) u = Tanh(down) c = Conv(u, w) "
    "y = Sigmoid(c)"
)

SQUARES = (
    "x[1,4,8,8] #w[4,4,1,1] #v[4,4,1,1] | a = Conv(x, w) e = Mul(a, a) q = Mul(e, e) "
    "s = Sigmoid(q) y = Conv(s, v)"
)


def fitted_on(target, tmp_path, text=TWO_INPUTS, **options):
    model, feeds = named(text)
    options.setdefault("skip", ["add-channel-gains"])  # These tests follow tensors by name.
    return Fitted(model, like(feeds, 64), target, tmp_path / "out", **options)


def commands(fitted, tmp_path, name="next.sh"):
    """The arguments that a script passes, with programs that only record them."""
    programs, script = tmp_path / "bin", fitted.folder / "vendor" / name
    programs.mkdir(exist_ok=True)
    tools = "snpe-onnx-to-dlc snpe-dlc-quantize snpe-dlc-graph-prepare synap_convert python3"
    tools += " qairt-converter qairt-quantizer"
    for name in tools.split():
        (programs / name).write_text(f"#!/bin/sh\nprintf '%s\\t' {name} \"$@\"\necho\n")
        (programs / name).chmod(0o755)
    path = {"PATH": f"{programs}:/usr/bin:/bin"}
    done = subprocess.run(["sh", script], env=path, capture_output=True, text=True, check=True)
    return [line.rstrip("\t").split("\t") for line in done.stdout.splitlines()]


def after(words, flag):
    return words[words.index(flag) + 1]


def test_snpe_overrides_cover_every_rounded_tensor(tmp_path):
    fitted = fitted_on("snpe-htp", tmp_path, min_sqnr=30)
    overrides, stage = fitted.json("stage-0/overrides.json"), fitted.stage()
    records = overrides["activation_encodings"] | overrides["param_encodings"]
    model = onnx.load(fitted.folder / "vendor/stage-0/model.onnx")
    assert {*producers(model), *constants(model), "x", "z"} == records.keys()
    assert records.pop("a") == records["r"]  # Fused, it has no pair of its own.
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
    fitted = fitted_on("snpe-htp", tmp_path)
    convert, quantize, prepare = commands(fitted, tmp_path)
    vendor = fitted.folder / "vendor"
    assert convert[-2:] == ["--preserve_io", "layout"] and (vendor / after(convert, "-i")).exists()
    assert after(convert, "-o") == after(quantize, "--input_dlc")
    assert after(quantize, "--output_dlc") == after(prepare, "--input_dlc")
    lines = (vendor / after(quantize, "--input_list")).read_text().splitlines()
    files = dict(entry.split(":=") for entry in lines[3].split())
    assert (len(lines), files.keys()) == (64, {"x", "z"})
    assert np.array_equal(np.fromfile(vendor / files["z"], "f4"), fitted.samples["z"][3].ravel())


def test_the_newer_qualcomm_tools_get_the_same_files(tmp_path):
    fitted = fitted_on("snpe-htp", tmp_path, CNN, device="qcs6490")
    convert, quantize, prepare = commands(fitted, tmp_path, "qairt.sh")
    assert (convert[0], quantize[0]) == ("qairt-converter", "qairt-quantizer")
    assert after(convert, "--quantization_overrides") == "stage-0/overrides.json"
    assert after(convert, "--output_path") == after(quantize, "--input_dlc")
    assert {"--use_per_row_quantization", "--enable_per_row_quantized_bias"} <= {*quantize}
    assert "--override_params" not in quantize and after(prepare, "--htp_socs") == "qcs6490"


@pytest.mark.parametrize("name", ["next", "qairt"])
def test_a_batch_file_gives_windows_the_same_commands(name, tmp_path):
    fitted = fitted_on("snpe-htp", tmp_path, "x[1,3,8,8] #w[4,3,1,1] | y = Conv(x, w) z = Neg(x)")
    text = (fitted.folder / f"vendor/{name}.cmd").read_bytes().decode("ascii")
    assert text.count("\n") == text.count("\r\n") and 'set "SOC=sm8650"' in text
    text = re.sub(r'(?s)for %%T in \((\S+)\).*?call python "%TOOL%"', r"call \1", text)
    calls = re.findall(r"call (.*)\r\nif %errorlevel% neq 0 exit", text.replace("%SOC%", "sm8650"))
    expected = commands(fitted, tmp_path, f"{name}.sh")
    expected[1][0] = expected[1][0].replace("dlc-quantize", "dlc-quant")
    assert list(map(shlex.split, calls)) == expected


@pytest.mark.parametrize(
    ("target", "precision", "ending"),
    [
        ("snpe", "fp32", "stage-0/model.dlc --input_list stage-0/reference.txt"),
        ("snpe", "fp16", "reference.txt --use_dsp --enable_cpu_fallback"),
        ("snpe-htp", "fp16", "stage-0/htp.dlc --input_list stage-0/reference.txt --use_dsp"),
    ],
)
def test_only_a_fit_for_the_htp_is_prepared_for_it(target, precision, ending, tmp_path):
    fitted = Fitted(named(CNN)[0], None, target, tmp_path / "out", precision=precision)
    script = (fitted.folder / "vendor/next.sh").read_text()
    assert script.rstrip().endswith(ending)
    assert ("graph-prepare" in script) == (target == "snpe-htp")


def test_qualcomms_quantizer_gets_a_batch_of_one(tmp_path):
    fitted = fitted_on("snpe-htp", tmp_path, "x[4,3,8,8] #w[4,3,1,1] | y = Conv(x, w)")
    session, x = Session(fitted.folder / "vendor/stage-0/model.onnx"), fitted.samples["x"][:1]
    assert decibels(fitted.outputs({"x": x})[0][0], session.run({"x": x})["y"]) > 30
    records = fitted.json("stage-0/overrides.json")["activation_encodings"]
    assert records["x/unbatched"] == records["x"]


def test_sima_weight_scales_make_requantizing_a_shift(tmp_path):
    stage = fitted_on("sima-3.0", tmp_path, CNN).stage()
    convolutions = [node for node in stage.graph.node if node.op_type == "Conv"]
    for node in convolutions:
        x, w = (stored(stage, node, position)[1] for position in (0, 1))
        while node.op_type != "QuantizeLinear":
            node = next(each for each in stage.graph.node if node.output[0] in each.input)
        shifts = np.log2(x * w / constants(stage)[node.input[1]])
        assert np.allclose(shifts, np.rint(shifts), atol=1e-5)
    assert len(convolutions) == 2


@pytest.mark.parametrize(("floor", "precision"), [(0, "int8"), (28, "bf16")])
def test_the_older_sima_compiler_gets_a_plain_float_model(floor, precision, tmp_path):
    fitted = fitted_on("sima", tmp_path, SQUARES, min_sqnr=floor)
    config = fitted.json("stage-0/stage.json")
    model = onnx.load(fitted.folder / "vendor" / config["model"])
    assert {node.op_type for node in model.graph.node} == {"Conv", "Mul", "Sigmoid"}
    assert config["precision"] == precision
    assert any("wholly in bf16" in text for text in fitted.result.warnings) == (floor > 0)


def run_script(path, tmp_path, *arguments, **modules):
    """With modules of ours in place of the vendor's, which cannot be had."""
    for name, source in modules.items():
        (tmp_path / f"{name}.py").write_text(source)
    environment = {"PYTHONPATH": str(tmp_path)}
    words = [sys.executable, path, *arguments]
    return subprocess.run(words, env=environment, capture_output=True, text=True, check=False)


SDK = """import pathlib, sys, tarfile
from unittest.mock import MagicMock
sdk = MagicMock()
for name in "afe afe.apis afe.apis.loaded_net afe.ir.node afe.ir.tensor_type".split():
    sys.modules[name] = sdk
sys.modules["afe.load.importers.general_importer"] = sdk
def archive(output_path, tessellate_parameters):
    pathlib.Path(output_path).mkdir()
    with tarfile.open(output_path + "/stage-0_mpk.tar.gz", "w:gz") as file:
        for name in MEMBERS:
            file.addfile(tarfile.TarInfo(name))
sdk.load_model().quantize().compile = archive
"""


@pytest.mark.parametrize(("members", "status"), [(["a.elf"], 0), (["a.elf", "b.so"], 1), ([], 1)])
def test_simas_script_fails_if_layers_went_to_the_cpu(members, status, tmp_path):
    script = fitted_on("sima", tmp_path, CNN).folder / "vendor/compile.py"
    done = run_script(script, tmp_path, "stage-0", afe=SDK.replace("MEMBERS", repr(members)))
    assert (done.returncode, "not wholly on the MLA" in done.stderr) == (status, bool(status))


def test_spacemits_script_fails_if_it_fell_back_to_the_cpu(tmp_path):
    script = fitted_on("spacemit", tmp_path, CNN).folder / "vendor/run.py"
    done = run_script(script, tmp_path, spacemit_ort="")
    assert (done.returncode, "fell back to the CPU" in done.stderr) == (1, True)


def test_sima_marks_raised_layers_and_the_first_after_them(tmp_path):
    fitted = fitted_on("sima-3.0", tmp_path, SQUARES, min_sqnr=28)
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
    fitted = fitted_on("spacemit", tmp_path, host=["y"], min_sqnr=25)
    config, vendor = fitted.json("provider.json"), fitted.folder / "vendor"
    onnx.checker.check_model(vendor / config["model"], full_check=True)
    model = onnx.load(vendor / config["model"])
    assert config["provider_options"]["SPACEMIT_EP_DISABLE_OP_NAME_FILTER"] == "y"
    assert "Relu" not in {node.op_type for node in model.graph.node}
    assert constants(model)[first(model, "Sub").input[1]].dtype == "float16"
    result = Session(vendor / config["model"]).run(np.load(vendor / "reference/inputs.npz"))
    assert decibels(np.load(vendor / "reference/outputs.npz")["y"], result["y"]) > 30
    ast.parse((vendor / "run.py").read_text())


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
    assert len(commands(fitted, tmp_path)) == 1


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
