"""What each command prints, writes and exits with."""

import json
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from graphs import example
from PIL import Image

from opfit import __version__
from opfit.session import Session
from opfit.targets.catalog import builtin_names
from opfit.targets.files import DATA

SCHEMAS = Path(__file__).parents[2] / "docs" / "schemas"


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("check plain.onnx -t SiMa", 0),
        ("check split.onnx -t sima", 1),
        ("check split.onnx", 0),
        ("check plain.onnx -t sima split.onnx", 1),
        ("check plain.onnx -t sima --deny relu", 1),
        ("check split.onnx -t sima --max-stages 3 --min-share 100%", 0),
        ("check split.onnx -t sima --max-stages 2", 1),
        ("check split.onnx -t sima --deny Conv --min-share 0.5", 1),
        ("check split.onnx --max-stages 1", 1),
        ("fit split.onnx -t sima --host Tan", 0),
        ("fit split.onnx -t sima --host Tan --max-stages 2", 1),
        ("fit plain.onnx -t sima --host '*'", 1),
    ],
)
def test_exit_status(opfit, line, status):
    outcome = opfit(line)
    assert (outcome.status, outcome.err) == (status, "")


def test_a_gate_never_excuses_a_wrong_result(opfit):
    onnx.save(example("x[1,3,8,8] e[1] | y = Pow(x, e)", opset=17)[0], "pow.onnx")
    outcome = opfit("check pow.onnx -t rml-directml --max-stages 9 --format json")
    assert (outcome.status, outcome.json["results"][0]["verdicts"]) == (1, {"wrong": 1})


def test_check_json_has_a_result_for_each_model_and_target(opfit):
    report = opfit("check plain.onnx split.onnx -t sima -t synap --format json").json
    pairs = [(result["model"], result["target"]) for result in report["results"]]
    assert pairs == [(m, t) for m in ("plain.onnx", "split.onnx") for t in ("sima", "synap")]
    (finding,) = report["results"][2]["findings"]
    assert (finding["node"], finding["op"], finding["verdict"]) == ("b", "Tan", "unsupported")
    assert report["format"] == 1


def test_one_bad_file_does_not_stop_the_others(opfit):
    Path("empty.onnx").touch()
    outcome = opfit("check empty.onnx plain.onnx -t sima --format json")
    assert [result["model"] for result in outcome.json["results"]] == ["plain.onnx"]
    assert [error["model"] for error in outcome.json["errors"]] == ["empty.onnx"]
    assert outcome.status == 2
    assert "'empty.onnx' is empty" in outcome.err


def test_each_next_command_leads_on_to_a_folder(opfit):
    line = "check open.onnx --shape 'input:0=[1, 3, 8, 8]'"
    for expected in ("check", "fit"):
        line = opfit(line).out.splitlines()[-1].removeprefix("Next: opfit ")
        assert line.startswith(expected)
    assert opfit(f"{line} --format json").json["fits"]


def test_fit_then_run_gives_the_original_outputs(opfit):
    assert opfit("fit plain.onnx -t rml-mps -o out --format json").json["fits"]
    (output,) = opfit("run out --inputs input.npz -o y.npz --format json").json["outputs"]
    expected = Session(Path("plain.onnx")).run(np.load("input.npz"))["y"]
    np.testing.assert_allclose(np.load("y.npz")["y"], expected, atol=1e-5)
    assert (output["shape"], output["max"]) == ([1, 4, 8, 8], pytest.approx(expected.max()))


def test_image_options_reach_the_samples(opfit):
    Path("photos").mkdir()
    Image.new("RGB", (20, 10), (10, 20, 30)).save("photos/a.png")
    opfit("fit plain.onnx -t snpe -o out")
    opfit("run out --inputs photos --channels BGR --mean -1,2,3 --scale 1/2 -o y.npz")
    pixels = np.broadcast_to(np.float32([15.5, 9, 3.5]).reshape(1, 3, 1, 1), (1, 3, 8, 8))
    expected = Session(Path("plain.onnx")).run({"x": pixels.copy()})["y"]
    np.testing.assert_allclose(np.load("y.npz")["y"].reshape(expected.shape), expected, atol=1e-4)


def test_a_dump_from_a_board_is_compared_with_the_emulation(opfit):
    np.save("many.npy", np.random.default_rng(0).standard_normal((8, 1, 3, 8, 8), np.float32))
    opfit("fit plain.onnx -t snpe -o out --calibration many.npy")
    opfit("run out --inputs input.npz -o y.npz")
    Path("dump").mkdir()
    np.save("dump/y.npy", emulated := np.load("y.npz")["y"])
    agreeing = opfit("run out --inputs input.npz --compare dump")
    assert (agreeing.status, agreeing.out.split()[2]) == (0, "agrees")
    np.save("dump/y.npy", emulated[..., ::-1])
    departing = opfit("run out --inputs input.npz --compare dump")
    assert (departing.status, "first departs at" in departing.out) == (1, True)
    assert opfit("run out --inputs many.npy --compare dump").status == 2


def test_a_missed_floor_names_the_layer_and_writes_nothing(opfit):
    np.save("many.npy", np.random.default_rng(0).standard_normal((8, 1, 3, 8, 8), np.float32))
    outcome = opfit("fit plain.onnx -t sima -o out --calibration many.npy --min-sqnr 200")
    assert (outcome.status, Path("out").exists()) == (1, False)
    assert "To blame  a (Conv" in outcome.out
    assert outcome.out.endswith("--min-sqnr 200 --verbose\n")


def test_check_fits_one_screen_however_many_causes_there_are(opfit):
    ops = ("Tan", "Det", "Softmax", "Cos", "Sign", "Hardmax", "Floor", "LogSoftmax", "Erf")
    nodes = " ".join(f"a{op} = {op}(x) b{op} = {op}(z)" for op in ops)
    text = f"x[1,3,8,8] z[2,8,8] int64 k[1,4] | {nodes} c = Abs(k) d = MatMul(x, x) e = Relu(z)"
    onnx.save(example(text, opset=17)[0], "many.onnx")
    lines = opfit("check many.onnx -t sima").out.splitlines()
    causes = opfit("check many.onnx -t sima --format json").json["results"][0]["causes"]
    shown = sum(line.startswith("  rule") for line in lines)
    assert len(lines) <= 24 and shown >= 3
    assert lines[-3].startswith(f"{len(causes) - shown} more cause")


def test_html_is_never_written_over_a_model(opfit):
    before = Path("plain.onnx").read_bytes()
    assert opfit("check --html plain.onnx split.onnx").status == 2
    assert Path("plain.onnx").read_bytes() == before


def test_ops(opfit):
    assert len(opfit("ops -t sima --format json").json) == 62
    found = opfit("ops resize --format json").json
    assert {info["target"] for info in found} == set(builtin_names())
    assert "Conv: Each dilation must be from 1 to 63" in opfit("ops --search DILATION").out
    assert "Not in the table of sima" in opfit("ops NonZero -t sima").out


def test_ops_writes_examples(opfit):
    (files,) = opfit("ops -t sima --examples ex --format json").json.values()
    assert sorted(map(Path, files)) == sorted(Path("ex").rglob("*.onnx"))
    assert len(files) == 62


def test_rewrites_by_name_and_by_operator(opfit):
    (entry,) = opfit("rewrites Product_As_Conv --format json").json
    assert entry in opfit("rewrites matmul --format json").json
    assert entry["name"] == "product-as-conv"


def test_targets_and_version(opfit):
    assert tuple(t["name"] for t in opfit("targets --format json").json) == builtin_names()
    assert opfit("--version") == (0, f"opfit {__version__}\n", "")


@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} --help" for command in ("", "check", "fit", "run", "ops", "extract")),
        *("targets", "rewrites", "ops", "ops -t synap", "ops Conv", "ops --search rank"),
        *("check open.onnx", "check split.onnx -t sima", "fit split.onnx -t sima --host Tan"),
    ],
)
def test_text_is_plain_and_at_most_80_columns(opfit, line):
    text = opfit(line).out
    assert "\x1b" not in text
    assert 0 < max(len(row) for row in text.splitlines() if "https://" not in row) <= 80


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("opfit ch", "check"),
        ("opfit fit m.onnx -t rml-m", "rml-miopen rml-mps"),
        ("opfit check --prec", "--precision"),
        ("opfit check --format ", "text json markdown"),
        ("opfit completion z", "zsh"),
        ("opfit check m", ""),
    ],
)
def test_completion(opfit, line, words):
    assert opfit(f"completion bash --line='{line}'").out.split() == words.split()


@pytest.mark.parametrize("name", ["check", "diff", "evaluate", "fit", "ops", "plan", "target"])
def test_the_published_schemas_are_current(opfit, name):
    published = (SCHEMAS / f"{name}.json").read_text("utf-8")
    assert opfit(f"schema {name}").out == published, f"opfit schema {name} > docs/schemas/..."


@pytest.mark.parametrize("line", ["check open.onnx", "fit split.onnx -t sima", "ops Conv"])
def test_json_follows_its_schema(opfit, line):
    schema = opfit(f"schema {line.split()[0]}").json
    jsonschema.validate(opfit(f"{line} --format json").json, schema)


def test_plans_and_target_files_follow_their_schemas(opfit):
    opfit("fit split.onnx -t sima --host Tan -o out")
    jsonschema.validate(json.loads(Path("out/plan.json").read_bytes()), opfit("schema plan").json)
    validator = jsonschema.Draft202012Validator(opfit("schema target").json)
    for name in builtin_names():
        validator.validate(tomllib.loads((DATA / f"{name}.toml").read_text("utf-8")))
    assert not validator.is_valid({"extends": "sima", "ops": {"Conv": {"requires": []}}})
