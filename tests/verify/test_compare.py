import numpy as np
import pytest
from models import normal

from opfit.evaluate.metrics import cosine, slice_groups, sqnr, worst_part


def test_the_ratio():
    x = normal(100)
    assert sqnr(x, x * 1.001) == pytest.approx(60, abs=0.01)
    assert sqnr(x * 1e30, x * 1.001e30) == pytest.approx(60, abs=0.01)
    assert sqnr(np.uint8([100]), np.uint8([90])) == pytest.approx(20)
    assert sqnr(x, x) == 300
    assert sqnr(0 * x, x) == sqnr(x, x * np.nan) == sqnr(x, x * np.inf) == -300


def test_the_cosine():
    assert cosine(np.array([1, 0]), np.array([3, 3])) == pytest.approx(0.5**0.5)
    assert (cosine(np.zeros(2), np.zeros(2)), cosine(np.zeros(2), np.ones(2))) == (1, 0)


@pytest.mark.parametrize("length", [2, 200])
def test_boxes_cannot_hide_scores(length):
    reference = np.ones((1, 6, length)) * np.array([300] * 4 + [0.5] * 2)[:, None]
    candidate = reference * np.array([1] * 4 + [1.01] * 2)[:, None]
    assert sqnr(reference, candidate) > 70
    assert [str(group) for group in slice_groups(reference)] == [
        "slices 0 to 3 of axis 1",
        "slices 4 to 5 of axis 1",
    ]
    assert worst_part(reference, candidate)[1] == pytest.approx(40)


def test_scattered_mask_fills_cannot_hide_the_rest():
    x, masked = normal(20, 20), normal(20, 20, seed=1) > 0
    part, ratio = worst_part(np.where(masked, -3e38, x), np.where(masked, -3e38, x * 1.01))
    assert (part, round(ratio)) == ("the values far below the largest", 40)


def test_one_number_that_is_small_by_chance_is_no_range():
    for seed in range(200):
        assert not slice_groups(normal(1, 64, seed=seed))


def test_like_ranges_make_no_parts():
    assert worst_part(normal(8, 8, 8), normal(8, 8, 8, seed=1)) is None
