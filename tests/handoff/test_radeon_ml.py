"""operations.json is enough to build the stage from."""

import json

import numpy as np
import onnx
import pytest
from graphs import decibels
from handoff.rml_interpreter import Unknown, interpret
from hypothesis import given, settings
from hypothesis import strategies as st
from quantizing import CNN, named
from random_graphs import random_model

import opfit
from opfit.examples.models import build, recipe_for
from opfit.session import Session
from opfit.targets.catalog import load_target

TARGET = load_target("rml-directml")
UNSPECIFIED = {"LOCAL_RESPONSE_NORM", "QUANTIZE_LINEAR", "RESIZE_2D_BICUBIC"}
"""The header leaves their arithmetic open."""
NO_NODES = {"CONST", "IDENTITY", "PLACEHOLDER", "PORT", "SHAPE"}


def assert_built_alike(model, feeds, folder, floor=80, **options):
    opfit.fit(model, TARGET, folder, verify=False, **options)
    tensors = dict(feeds)
    for index, stage in enumerate(json.loads((folder / "plan.json").read_text())["stages"]):
        tensors |= (made := Session(folder / stage["file"]).run(tensors))
        if stage["device"] == "accelerator":
            built = interpret(folder / f"vendor/stage-{index}/operations.json", tensors)
            for name, y in made.items():
                assert decibels(y, built[name].astype(y.dtype)) > floor


@pytest.mark.parametrize("key", sorted(TARGET.ops.keys() - UNSPECIFIED - NO_NODES))
def test_each_operation(key, tmp_path):
    assert_built_alike(*build(recipe_for(TARGET, key), TARGET), tmp_path / "out")


@settings(max_examples=25)
@given(st.randoms(use_true_random=True))
def test_random_graphs(tmp_path_factory, random):
    model, feeds = random_model(random)
    if opfit.check(model, "rml-directml").placement.macs:
        try:
            assert_built_alike(model, feeds, tmp_path_factory.mktemp("rml") / "out", floor=70)
        except Unknown as operation:
            assert str(operation) in UNSPECIFIED


def test_a_reciprocal_square_root_is_one_operation(tmp_path):
    model, feeds = named("+x[2,4] #w[4,4] | s = Sqrt(x) r = Reciprocal(s) y = MatMul(r, w)")
    assert_built_alike(model, feeds, tmp_path / "out")
    text = (tmp_path / "out/vendor/stage-0/operations.json").read_text()
    assert text.count("RML_OP_RSQRT") == 1


def test_a_half_model_has_the_constants_that_the_list_names(tmp_path):
    (model, feeds), folder = named(CNN), tmp_path / "out"
    assert_built_alike(model, feeds, folder, floor=50, precision="fp16")
    half = folder / "vendor/stage-0/model.onnx"
    result = Session(half).run({"x": feeds["x"].astype(np.float16)})["y"]
    assert decibels(opfit.run(folder, feeds)["y"], result.astype(np.float32)) > 50
    assert "Cast" not in {node.op_type for node in onnx.load(half).graph.node}
