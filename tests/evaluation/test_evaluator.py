"""What the user reads in an output, and the figure that it gets."""

import numpy as np
import pytest
from graphs import example_graph
from models import normal

from opfit.errors import OpfitError
from opfit.evaluation.evaluator import Evaluator, student_t
from opfit.evaluation.readout import WHOLE, Hints, Readout
from opfit.evaluation.state import feed_back, find_states
from opfit.verify.outputs import check_output


def accuracy(reference, result, inputs=None):
    """Of stacked samples."""
    feeds = [{"x": x} for x in (reference if inputs is None else inputs)]
    readouts = {"y": Readout.of(reference, hints=Hints())}
    evaluator = Evaluator(readouts, feeds, [{"y": y} for y in reference])
    return evaluator.accuracies([{"y": y} for y in result], 20)[0]


SIGNAL, NOISE = normal(64, 6, 100), normal(64, 6, 100, seed=1) / 10
MASKED = normal(64, 6, 100, seed=2) > 0
UNITS = np.float32([300] * 4 + [1] * 2)[:, None]
LEVELS = np.float32([1000, 1] * 32)[:, None, None]


@pytest.mark.parametrize(
    ("reference", "noise"),
    [
        (SIGNAL, NOISE),
        (SIGNAL + 1013, NOISE),
        (SIGNAL + 1000 * normal(100, seed=3), NOISE),
        (np.where(MASKED, -1e4, SIGNAL), NOISE),
        (np.where(MASKED, np.float32(-3e38), SIGNAL), NOISE * ~MASKED),
        (SIGNAL * UNITS, NOISE),
        (SIGNAL * LEVELS, NOISE),
    ],
    ids=["plain", "offset", "offsets", "fill", "huge fill", "units", "loud samples"],
)
def test_nothing_large_hides_a_noise_of_20_db(reference, noise):
    low, high = accuracy(reference, reference + noise).interval
    assert 19 < low <= high < 21


def test_the_interval_holds_the_true_figure_and_narrows_with_more_samples():
    widths, hits = {8: 0, 64: 0}, 0
    for count in (8, 64):
        for seed in range(100):
            signal, noise = normal(count, 32, seed=seed), normal(count, 32, seed=seed + 100) / 10
            low, high = accuracy(signal, signal + noise).interval
            widths[count], hits = widths[count] + high - low, hits + (low <= 20)
    assert hits >= 190 and widths[64] < widths[8] / 2


@pytest.mark.parametrize(("samples", "quantile"), [(2, 12.71), (5, 2.776), (11, 2.228), (61, 2.0)])
def test_students_quantile(samples, quantile):
    assert student_t(samples) == pytest.approx(quantile, rel=0.01)


@pytest.mark.parametrize("length", [2, 200])
def test_boxes_cannot_hide_scores_from_verification(length):
    reference = (1 + normal(1, 6, length) / 4) * UNITS
    candidate = reference * np.float32([1] * 4 + [1.01] * 2)[:, None]
    check = check_output("y", reference, candidate, 70)
    assert check.sqnr > 70 and "slices 4 to 5 of axis 1" in check.detail


def test_scattered_mask_fills_cannot_hide_the_rest_from_verification():
    x, masked = normal(20, 20), normal(20, 20, seed=1) > 0
    reference, candidate = (np.where(masked, np.float32(-3e38), y) for y in (x, x * 1.01))
    assert "reaches 39.9 dB" in check_output("y", reference, candidate, 70).detail


def test_a_number_that_is_small_by_chance_is_no_part():
    for seed in range(200):
        assert [part.label for part in Readout.of(normal(1, 1, 64, seed=seed)).parts] == [WHOLE]


def recurrent(fed, given):
    return example_graph(f"x[1,4] {fed}[1,3] | y = Neg(x) {given} = Neg({fed})")[0]


@pytest.mark.parametrize(
    ("fed", "given", "is_state"),
    [
        ("state", "stateN", True),
        ("h0", "hn", True),
        ("c_in", "c_out", True),
        ("past_key", "present_key", True),
        ("cache", "new_cache", True),
        ("memory", "next_memory", True),
        ("image", "image_out", False),
        ("hidden_states", "logits", False),
    ],
)
def test_state_is_found_by_names_and_shapes(fed, given, is_state):
    assert find_states(recurrent(fed, given), None) == ({given: fed} if is_state else {})


def test_the_user_overrides_what_is_state():
    graph = recurrent("a7", "b7")
    assert find_states(graph, {"b*": "a*"}) == {"b7": "a7"}
    assert find_states(recurrent("h0", "hn"), {}) == {}
    with pytest.raises(OpfitError, match=r"'y' is float32\[1, 4\], so it cannot feed"):
        find_states(graph, {"y": "a7"})


def test_only_the_first_samples_state_is_used():
    samples = [{"x": x, "s": 100} for x in (1, 2, 3)]
    steps = feed_back(lambda feeds: {"t": feeds["x"] + feeds["s"]}, samples, {"t": "s"})
    assert [outputs["t"] for _, outputs in steps] == [101, 103, 106]
