import json

import numpy as np
import onnx
import pytest
from graphs import decibels

import opfit
from opfit.examples.sequences import stream_model
from opfit.session import Session

FRAMES = np.random.default_rng(1).standard_normal((40, 1, 16), np.float32)


def streamed(frames, state=None):
    session, scores = Session(stream_model().SerializeToString()), []
    state = np.zeros((1, 32), np.float32) if state is None else state
    for frame in frames:
        outputs = session.run({"frame": frame, "state": state})
        state = outputs["next_state"]
        scores.append(outputs["scores"])
    return np.stack(scores)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Calibrated on frames alone."""
    path = tmp_path_factory.mktemp("state") / "out"
    frames = np.random.default_rng(0).standard_normal((64, 1, 16), np.float32)
    assert opfit.fit(stream_model(), "spacemit", path, calibration={"frame": frames}).fits
    return path


def test_the_plan_names_the_state_and_stays_format_1(folder):
    plan = json.loads((folder / "plan.json").read_text())
    assert (plan["format"], plan["states"]) == (1, {"next_state": "state"})
    assert "Start each state at zero" in (folder / "vendor/README.md").read_text()


def test_run_streams_from_zeros(folder):
    result = opfit.run(folder, FRAMES, quantized=False)
    assert result.fed_back == len(FRAMES) - 1
    assert decibels(streamed(FRAMES), result["scores"]) > 100
    assert decibels(streamed(FRAMES), opfit.run(folder, FRAMES)["scores"]) > 20


def test_a_state_given_once_starts_the_stream(folder):
    state = np.full((1, 32), 0.5, np.float32)
    result = opfit.run(folder, {"frame": FRAMES, "state": state}, quantized=False)
    assert decibels(streamed(FRAMES, state), result["scores"]) > 100


def test_a_state_for_each_sample_is_used_unless_streaming_is_asked_for(folder):
    given = {"frame": FRAMES, "state": np.zeros((len(FRAMES), 1, 32), np.float32)}
    alone = np.concatenate([streamed([frame]) for frame in FRAMES])
    assert decibels(alone, opfit.run(folder, given, quantized=False)["scores"]) > 100
    fed_back = opfit.run(folder, given, quantized=False, stream=True)
    assert decibels(streamed(FRAMES), fed_back["scores"]) > 100


def test_each_file_of_steps_is_a_stream_of_its_own(folder, tmp_path):
    np.save(tmp_path / "a.npy", FRAMES[:25])
    np.save(tmp_path / "b.npy", FRAMES[25:])
    expected = np.concatenate([streamed(FRAMES[:25]), streamed(FRAMES[25:])])
    assert decibels(expected, opfit.run(folder, tmp_path, quantized=False)["scores"]) > 100


def test_a_state_has_one_encoding_in_and_out(folder):
    graph = onnx.load(folder / "stages/0-accelerator.q.onnx").graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    borders = [n for n in graph.node if n.input[0] == "state" or n.output[0] == "next_state"]
    given, taken = ([stored[name].item() for name in node.input[1:]] for node in borders)
    assert given == taken


def test_calibration_pins_open_shapes_and_an_absent_states_batch(tmp_path):
    model = stream_model()
    for entry in model.graph.input:
        entry.type.tensor_type.shape.dim[0].Clear()
    result = opfit.fit(model, "spacemit", tmp_path / "out", calibration={"frame": FRAMES})
    assert result.fits and result.before.states == {"next_state": "state"}
