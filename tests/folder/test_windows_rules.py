"""What Windows asks of a program, checked on any system."""

import gc
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from graphs import example

import opfit
from opfit.shell import quote_for_windows

# The weights are large enough to be mapped.
MODEL = "x[1,64,4,4] #w[64,64,3,3] | a = Conv<pads=[1,1,1,1]>(x, w) b = Tanh(a) y = Relu(b)"
SOURCE = Path(opfit.__file__).parent


def in_use():
    found = [
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found.append(descriptor.readlink())
    return map(Path, found)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize(("target", "floor"), [("synap", 5), ("snpe-htp", 5), ("snpe-htp", 200)])
def test_nothing_is_renamed_or_deleted_while_it_is_mapped_or_open(
    tmp_path, monkeypatch, target, floor
):
    touched, refused = [], []

    def watch(module, name):
        original = getattr(module, name)

        def watched(path, *more, **options):
            if options.get("dir_fd") is None:
                touched.append(path)
                refused.extend(each for each in in_use() if each.is_relative_to(path))
            return original(path, *more, **options)

        monkeypatch.setattr(module, name, watched)

    for module, name in ((os, "rename"), (os, "replace"), (os, "unlink"), (shutil, "rmtree")):
        watch(module, name)
    samples = np.random.default_rng(0).standard_normal((12, 1, 64, 4, 4), np.float32)
    model, out = example(MODEL, opset=17)[0], tmp_path / "out"
    gc.disable()  # The command line collects rarely, so a cycle must not hold a file.
    try:
        opfit.fit(model, target, out, host=["y"])
        result = opfit.run(out, samples[0], tmp_path / "y.npz")
        opfit.fit(model, target, out, calibration=samples, min_sqnr=floor)
    finally:
        gc.enable()
    assert (bool(touched), bool(result), refused) == (True, True, [])


def test_every_text_file_names_its_encoding():
    unnamed = [
        f"{file.name}: {line.strip()}"
        for file in SOURCE.rglob("*.py")
        for line in file.read_text("utf-8").splitlines()
        if any(call in line for call in (".read_text()", ".open()", '.open("w")', "text=True"))
    ]
    assert unnamed == []


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\models\a.onnx", r"C:\models\a.onnx"),
        ("my model.onnx", '"my model.onnx"'),
        ("x=1,3,224,224", '"x=1,3,224,224"'),
        ("my folder\\", '"my folder\\\\"'),
        ("95%", '"95%"'),
        (r"\\host\c$\a.onnx", r'"\\host\c$\a.onnx"'),
        ('a" & b', '"a"" & b"'),
        ("$(calc)`\u201d", '"`$(calc)```\u201d"'),
        ("%PATH%", '""^%"PATH"^%""'),
    ],
)
def test_words_stay_text_in_cmd_and_powershell(word, quoted):
    assert quote_for_windows(word) == quoted
