"""Which measure an output gets, and its value on answers whose agreement is known."""

import numpy as np
import pytest
from graphs import example_graph
from models import normal

from opfit.evaluation.detections import Detections
from opfit.evaluation.measures import Decisions, Embedding, Masks, NextToken, Runs, TopOne
from opfit.evaluation.task_report import at_least
from opfit.evaluation.tasks import find_task
from opfit.runtime.runner import session_of

HEAD = "x[1,8] #w[8,20] #b[20] | "
MAPS = "x[1,4,16,16] #w[{0},4,1,1] #b[{0}] | "


def task_of(text):
    graph, feeds = example_graph(text)
    session, random = session_of(graph), np.random.default_rng(0)
    drawn = [{k: random.permuted(x) for k, x in feeds.items()} for _ in range(8)]
    return find_task(graph, graph.outputs, [session.run(each) for each in drawn], {})


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (HEAD + "y = Gemm(x, w, b)", "top-1"),
        (HEAD + "l = Gemm(x, w, b) y = Softmax(l)", "top-1"),
        (HEAD + "l = Gemm(x, w, b) y = Sigmoid(l)", "decisions"),
        (HEAD + "embedding = Gemm(x, w, b)", "embedding cosine"),
        (HEAD + "l = Gemm(x, w, b) y = LpNormalization(l)", "embedding cosine"),
        (HEAD + "landmarks = Gemm(x, w, b)", None),
        (HEAD + "l = Gemm(x, w, b) y = Relu(l)", None),
        ("x[1,90,8] #w[8,1] #b[1] | l = MatMul(x, w) scores = Add(l, b)", None),  # Anchor logits.
        (MAPS.format(5) + "y = Conv(x, w, b)", "mask overlap"),
        (MAPS.format(1) + "l = Conv(x, w, b) y = Sigmoid(l)", "mask overlap"),
        (MAPS.format(3) + "y = Conv(x, w, b)", None),  # A picture.
        (MAPS.format(5) + "y = Conv(x, w, b) z = Conv<strides=[2,2]>(x, w, b)", None),
        ("int64 t[1,6] #e[300,8] #w[8,300] | h = Gather(e, t) y = MatMul(h, w)", "perplexity"),
        (
            "x[1,8,99] #w[4,8] #v[3,8] | p = MatMul(w, x) b = Exp(p) l = MatMul(v, x) "
            "s = Sigmoid(l) y = Concat<axis=1>(b, s)",
            "matched detections",
        ),
        ("x[1,99,8] #w[8,4] #v[8,3] | y = MatMul(x, w) z = MatMul(x, v)", None),  # Raw offsets.
    ],
)
def test_the_measure_follows_the_form_of_the_output(text, name):
    assert getattr(task_of(text), "name", None) == name


def score(task, reference, result, **feeds):
    agreeing, total = task.score(feeds, {"y": np.float32(reference)}, {"y": np.float32(result)})
    return agreeing / total


def test_detections_match_by_class_and_overlap_after_suppression():
    def table(*rows):
        return [[*rows, *[[50, 50, 9, 9, 0, 0]] * 8]]

    exact = table([10, 10, 8, 8, 0.9, 0], [11, 10, 8, 8, 0.8, 0], [40, 40, 8, 8, 0, 0.6])
    shifted = table([11, 11, 8, 8, 0.7, 0], [40, 40, 8, 8, 0.6, 0], [70, 70, 8, 8, 0, 0.2])
    assert score(Detections(("y",)), exact, shifted) == 0.5
    assert score(Detections(("y",)), exact, exact) == 1


def test_masks_decisions_and_embeddings_have_their_usual_measures():
    assert score(Masks(("y",), 1), [[[1, 1, 0, 0]]], [[[1, 0, 1, 0]]]) == pytest.approx(1 / 3)
    two = Masks(("y",), 1), [[[1, 1, 0, 0], [0, 0, 1, 1]]], [[[1, 0, 0, 0], [0, 1, 1, 1]]]
    assert score(*two) == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert score(Decisions(("y",)), [[0.9, 0.6, 0.1, 0]], [[0.8, 0.4, 0.1, 0]]) == 0.5
    assert score(Decisions(("y",)), [[0.1]], [[0.4]]) == 1
    assert score(Embedding(("y",), None), [[[2, 0], [0, 0]]], [[[1, 0], [0, 1]]]) == pytest.approx(
        0.5**0.5
    )


def test_perplexity_is_of_the_tokens_that_follow():
    even, sure = np.zeros((1, 3, 4), "float32"), np.log(np.float32([[[1, 3, 1, 1]] * 3]))
    runs = Runs([{"t": np.array([[0, 1, 1]])}], [{"y": sure}], [{"y": even}])
    task = NextToken(("y",), "t", None)
    assert (task.perplexity(runs).exact, task.perplexity(runs).quantized) == pytest.approx((2, 4))
    assert task.agreement(runs).measured == pytest.approx(0.5)


def test_the_least_top1_agreement_holds_on_other_samples():
    logits, errors = normal(4000, 1, 10), 0.1 * normal(4000, 1, 10, seed=1)
    true = np.mean(logits.argmax(2) == (logits + errors).argmax(2))
    exact, noisy = ([{"y": y} for y in side] for side in (logits, logits + errors))
    lows = []
    for start in range(0, 4000, 50):
        runs = Runs([{}] * 16, exact[start : start + 16], noisy[start : start + 16])
        lows.append(at_least(TopOne(("y",), 10).agreement(runs, exact[start + 16 : start + 50])))
    assert np.mean(np.array(lows) <= true) >= 0.95
    assert np.median(lows) > true - 0.08


def test_samples_that_gain_and_lose_alike_leave_the_perplexity_ratio_at_one():
    even, sure = np.zeros((1, 3, 4), "float32"), np.log(np.float32([[[1, 3, 1, 1]] * 3]))
    feeds = [{"t": np.array([[0, 1, 1]])}] * 2
    runs = Runs(feeds, [{"y": sure}, {"y": even}], [{"y": even}, {"y": sure}])
    assert NextToken(("y",), "t", None).agreement(runs).measured == pytest.approx(1)
