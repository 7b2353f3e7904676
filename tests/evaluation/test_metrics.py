import numpy as np
import pytest
from models import normal

from opfit.evaluation.metrics import cosine, sqnr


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
