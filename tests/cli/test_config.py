"""--config, and the record of its own options that a folder keeps."""

import hashlib
import json
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import opfit as api
from opfit.cli.parser import build_parser


def options_from(text, line="fit m.onnx -t sima"):
    Path("team").mkdir(exist_ok=True)
    Path("team/a.toml").write_bytes(text.encode())
    return build_parser().parse([*line.split(), "--config", "team/a.toml"])


def recorded(folder):
    return tomllib.loads(Path(folder, "opfit.toml").read_text("utf-8"))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("min-sqnr = 25", "--min-sqnr 25"),
        ('\ufeffMIN_SQNR = "25"\r\n', "--min-sqnr 25"),
        ('min-share = "95%"', "--min-share 0.95"),
        ("approximate = true\nno-verify = false", "--approximate"),
        ('skip = "a"\nhost = ["b", "-c"]', "--skip a --host b --host=-c"),
        ('shape = ["x=1,3"]', "--shape x=1,3"),
        ('[shape]\n"x:0" = [1, 3]\ny = "2x2"', "--shape x:0=1,3 --shape y=2,2"),
        ("value = {on = true, sizes = [[1], [2]]}", "--value on=true --value sizes=[[1],[2]]"),
        ('mean = [-1, 2.5, 3]\nscale = "1/255"', "--mean -1,2.5,3 --scale 1/255"),
        ('scale = ["1/2", "1/4", 1]', "--scale 1/2,1/4,1"),
        ('state = "none"', "--state none"),
        ('calibration = "photos"\ninputs = "../x.npz"', "--calibration team/photos --inputs x.npz"),
        ('html = "only-check-has-it.html"', ""),
    ],
)
def test_a_file_reads_as_the_command_line(opfit, text, line):
    found, typed = options_from(text), build_parser().parse(f"fit m.onnx -t sima {line}".split())
    for name in ("argv", "config", "origins"):
        setattr(found, name, getattr(typed, name))
    assert found == typed


def test_the_command_line_replaces_an_option_with_all_its_values(opfit):
    text = 'model = "a.onnx"\ntarget = "own.toml"\nskip = ["a", "b"]\nranges = "minmax"'
    options = options_from(text, "fit")
    assert (Path(options.model), Path(options.target[0])) == (
        Path("team/a.onnx"),
        Path("team/own.toml"),
    )
    options = options_from(text, "fit b.onnx -t snpe --skip c --ranges mse")
    assert (options.model, options.target, options.skip) == ("b.onnx", ["snpe"], ["c"])
    assert options.ranges == "mse"
    assert list(map(Path, options_from(text, "check").models)) == [Path("team/a.onnx")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("min-snqr = 20", "min-snqr: there is no such option. Did you mean 'min-sqnr'?"),
        ("shapes = []", "Did you mean 'shape'?"),
        ('[fit]\nskip = "a"', "Remove the line [fit]"),
        ('ranges = "minimax"', "ranges: There is no --ranges 'minimax'. Did you mean 'minmax'?"),
        ('precision = "int9"', "a.toml: precision:"),
        ('skip = ["product-as-cnov"]', "a.toml: skip: There is no rewrite"),
        ('min-sqnr = "high"', "min-sqnr: 'high' is not a number"),
        ('precision = ["int8", "bf16"]', "precision: it takes one value"),
        ('approximate = "yes"', "Write true or false"),
        ('calibration = ""', "calibration: it needs a value"),
        ("min_sqnr = 1\nmin-sqnr = 2", "given twice"),
        ("precision = int8", "with text in quotes"),
    ],
)
def test_a_mistake_gets_its_key_and_a_way_out(opfit, text, words):
    Path("a.toml").write_text(text, "utf-8")
    outcome = opfit("fit plain.onnx -t sima --config a.toml")
    assert (outcome.status, words in " ".join(outcome.err.split())) == (2, True), outcome.err


def test_a_folder_makes_itself_again_from_anywhere(opfit, monkeypatch):
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), "u1")):
        Image.fromarray(pixels).save(f"photos/{index}.png")
    line = "open.onnx -t snpe --shape input:0=1,3,8,8 --calibration photos --mean 9,8,7 --deny Tan"
    first = opfit(f"fit {line} -o fits/a --max-stages 1 --state none --format json").json
    assert json.loads(Path("fits/a/result.json").read_bytes()) == first
    assert first["sha256"] == {
        "open.onnx": hashlib.sha256(Path("open.onnx").read_bytes()).hexdigest()
    }
    assert (recorded("fits/a")["model"], recorded("fits/a")["max-stages"]) == ("../../open.onnx", 1)
    stage = Path("fits/a/stages/0-accelerator.q.onnx").resolve()
    written, config = stage.read_bytes(), recorded("fits/a")
    monkeypatch.chdir("photos")
    again = opfit("fit --config ../fits/a --format json").json
    assert (Path(again["directory"]), again["kept"]) == (Path("../fits/a"), [])
    assert (stage.read_bytes(), recorded("../fits/a")) == (written, config)
    assert opfit("check --config ../fits/a/opfit.toml ../open.onnx ../open.onnx").status == 0


def test_variants_are_recorded_and_compared_one_by_one(opfit):
    opfit("fit open.onnx -t snpe -o a --shape input:0=1,3,8,8 --shape input:0=2,3,8,8")
    opfit("fit open.onnx -t snpe -o b --dim batch=1,2")
    for folder in "ab":
        again = opfit(f"fit --config {folder} -o again --format json").json
        compared = opfit(f"diff {folder} again --format json").json["comparisons"]
        assert {each["variant"] for each in compared} == {None, *again["variants"]}
        assert ({each["trend"] for each in compared}, len(again["variants"])) == ({"same"}, 2)


def test_a_refit_never_goes_on_without_what_python_gave(opfit):
    samples = np.random.default_rng(0).standard_normal((16, 1, 3, 8, 8), np.float32)
    api.fit(onnx.load("plain.onnx"), "snpe", "out", calibration=samples, host=set())
    assert "model: that fit had it from Python" in opfit("fit --config out").err
    assert "Give --calibration as a file" in opfit("fit plain.onnx --config out").err


def test_any_name_survives_the_record(opfit):
    model, name = onnx.load("open.onnx"), 'a "b"\\=\n\x7fé\U0001f600'
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, "odd.onnx")
    api.fit("odd.onnx", "snpe", "out", shapes={name: np.array([2, 3, 8, 8])})
    assert build_parser().parse(["fit", "--config", "out"]).shape == [(name, (2, 3, 8, 8))]
