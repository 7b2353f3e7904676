"""Floors on the task's own measure, and `evaluate`."""

import numpy as np
import pytest
from models import normal
from quantizing import Fitted, like, named

import opfit
from opfit.errors import OpfitError

# An offset that is added and taken off again leaves the logits noisy, but their order mostly kept.
NOISY = "x[1,8] #w[8,4] #k=100.0 #v[4,4] | a = MatMul(x, w) t = Tanh(a) up = Add(t, k) "
NOISY += "down = Sub(up, k) r = Tanh(down) logits = MatMul(r, v)"


def noisy(folder, count=128, **options):
    model, feeds = named(NOISY)
    return Fitted(model, like(feeds, count), "snpe-htp", folder, **options), like(feeds, 400, 2)


def test_a_floor_on_agreement_replaces_the_default_one(tmp_path):
    (loose, fresh), (default, _) = noisy(tmp_path / "a", min_agreement=0.5), noisy(tmp_path / "b")
    assert not loose.report.raised and default.report.raised
    assert loose.report.outputs[0].sqnr < 20 and loose.report.task.at_least >= 0.5
    expected, actual = loose.outputs(fresh)
    assert np.mean(expected.argmax(2) == actual.argmax(2)) >= 0.5


def test_a_floor_on_agreement_promotes_until_it_holds_on_other_samples(tmp_path):
    fitted, fresh = noisy(tmp_path / "out", min_agreement=0.95)
    expected, actual = fitted.outputs(fresh)
    assert fitted.report.raised and np.mean(expected.argmax(2) == actual.argmax(2)) >= 0.95


def test_the_users_metric_can_be_the_floor(tmp_path):
    def closeness(reference, quantized):
        return -np.abs(reference["logits"] - quantized["logits"]).max()

    fitted, fresh = noisy(tmp_path / "out", metric=closeness, min_agreement=-0.05)
    expected, actual = fitted.outputs(fresh)
    assert fitted.report.task.name == "metric" and fitted.report.raised
    assert np.abs(expected - actual).max(axis=2).mean() < 0.05


def test_too_few_samples_for_a_floor_are_named(tmp_path):
    fitted, _ = noisy(tmp_path / "out", 16, min_agreement=0.999)
    assert "too few to be sure of the floor of 0.999" in fitted.result.failure


def test_labels_follow_the_held_out_samples(tmp_path):
    model, _ = named("x[1,4] #w[4,4] | logits = MatMul(x, w)", w=np.eye(4))
    x = 9 * np.eye(4, dtype="float32")[np.arange(32) % 3, None] + normal(32, 1, 4)
    x = np.concatenate([x[:1], x])  # A repeat is dropped, and its label with it.
    report = Fitted(model, {"x": x}, "sima", tmp_path / "out", labels=x.argmax(2)).report
    assert (report.task.accuracy.exact, report.task.accuracy.quantized) == (1, 1)


def test_evaluate_gives_the_figures_of_the_delivered_stages(tmp_path):
    fitted, fresh = noisy(tmp_path / "out", min_sqnr=0)
    expected, actual = (y.argmax(2).ravel() for y in fitted.outputs(fresh))
    labels = np.where(np.arange(400) < 100, (expected + 1) % 4, expected)
    result = opfit.evaluate(fitted.folder, fresh, labels)
    assert result.task.agreement == np.mean(expected == actual) < 1
    assert (result.task.accuracy.exact, result.task.accuracy.quantized) == (
        0.75,
        np.mean(actual == labels),
    )
    assert result.outputs[0].sqnr == pytest.approx(fitted.sqnr(fresh), abs=2)


def test_what_has_no_meaning_is_refused(tmp_path):
    model, feeds = named("x[1,4,4,4] #w[4,4,1,1] | y = Conv(x, w)")
    samples, folder = like(feeds), tmp_path / "out"
    with pytest.raises(OpfitError, match="nothing to measure"):
        opfit.fit(model, "sima", folder, calibration=samples, min_agreement=0.9)
    with pytest.raises(OpfitError, match="labels do not apply"):
        opfit.fit(model, "sima", folder, calibration=samples, labels=[0] * 16)
    opfit.fit(model, "sima", folder)
    with pytest.raises(OpfitError, match="only float stages"):
        opfit.evaluate(folder, samples)
