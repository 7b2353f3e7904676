import json
import tempfile
from pathlib import Path
from random import Random

import onnx
import pytest
from graphs import worst_decibels
from hypothesis import given, note, settings
from hypothesis import strategies as st
from random_graphs import random_model

import opfit
from opfit.session import Session

TARGETS = ("sima", "spacemit", "synap", "snpe-htp", "rml-directml", "rml-mps")


def operators(path):
    return sorted(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=settings().max_examples // 2)
@given(seed=st.integers(0, 6 * settings().max_examples))
def test_fit_keeps_the_values_and_its_stages_are_legal_and_final(target, seed):
    model, feed = random_model(Random(seed))
    note(onnx.printer.to_text(model)[-3000:])
    with tempfile.TemporaryDirectory() as scratch:
        folder, again = Path(scratch, "first"), Path(scratch, "again")
        result = opfit.fit(model, target, folder, verify=False)
        if result.failure:
            assert "could be placed" in result.failure
            assert target == "rml-mps"  # It has no Reshape, so much is out of its reach.
            return
        expected = Session(model.SerializeToString()).run(feed)
        assert worst_decibels(expected, dict(opfit.run(folder, feed))) >= 80
        for stage in json.loads((folder / "plan.json").read_text())["stages"]:
            file = folder / stage["file"]
            onnx.checker.check_model(file, full_check=True)
            if stage["device"] == "accelerator":
                verdicts = opfit.check(file, target, detailed=False).verdicts
                assert not {"unsupported", "wrong", "unknown"} & set(verdicts)
                if target == "rml-mps":  # It is cut in many places, and each cut frees a view.
                    continue
                second = opfit.fit(file, target, again, verify=False)
                if not second.work_growth:  # A second fit has a new budget of work to spend.
                    assert operators(again / "model.onnx") == operators(file)
