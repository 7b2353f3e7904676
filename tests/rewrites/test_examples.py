"""Every rewrite, on each of its examples, in each of its variants."""

import fnmatch
import re
from pathlib import Path

import numpy as np
import pytest
from graphs import example_graph, run, worst_decibels

from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT16, FLOAT32
from opfit.pipeline.passes import rewrites_and_passes
from opfit.rewrites import catalogue
from opfit.rewrites.base import Arithmetic, Declined, Rewriter

FLOORS = {"exact": np.inf, "rounding": 110, "conditional": 110, "approximate": 3}
CASES = [
    pytest.param(rewrite, text, id=f"{rewrite.name}-{index}")
    for rewrite in catalogue()
    for index, text in enumerate(rewrite.examples)
]


class Agreeable(Rewriter):
    """Stands for a target that takes whatever the rewrite makes, and small tiles."""

    def __init__(self, arithmetic, is_finite):
        super().__init__(arithmetic)
        self.is_finite = is_finite
        self._made = set()

    def place(self, node):
        self._made.add(node)
        return super().place(node)

    def accepts(self, node):
        is_probe = not node.origin.nodes and node not in self._made
        return node in self._made or (
            is_probe and max(x.rank and max(x.shape) for x in node.operands) <= 5
        )

    can_lower = accepts


def rewritten(rewrite, graph, arithmetic=None, is_finite=True):
    """The graph with the rewrite applied to its last node, once for each variant that applies."""
    root = graph.nodes[-1]
    assert root.op in rewrite.ops or "*" in rewrite.ops
    root.origin = root.origin.through("earlier")
    results = []
    for variant in rewrite.variants(root):
        builder = Agreeable(arithmetic, is_finite)
        try:
            outputs = dict(zip(root.outputs, rewrite.apply(builder, root, variant)))
        except Declined:
            continue
        results.append(graph.with_outputs({k: outputs.get(v, v) for k, v in graph.outputs.items()}))
    assert results or arithmetic or not is_finite, "the rewrite declines its own example"
    return results


def in_half_precision(graph):
    """The graph with every float tensor and constant rounded to fp16, as a device would."""
    b = Builder()

    def rounded(x):
        return b.cast(b.cast(x, FLOAT16), FLOAT32) if x and x.dtype == FLOAT32 else x

    def edit(_, node):
        return [rounded(y) for y in node.with_inputs([rounded(x) for x in node.inputs]).outputs]

    return rebuild(graph, edit)


def test_each_rewrite_has_a_name_of_its_own_a_summary_and_an_example():
    rewrites = catalogue()
    assert len({rewrite.name for rewrite in rewrites}) == len(rewrites)
    assert [r.name for r in rewrites if not r.summary or (r.ops and not r.examples)] == []


@pytest.mark.parametrize(("rewrite", "text"), CASES)
def test_it_keeps_the_values(rewrite, text):
    for seed in range(2):
        graph, feeds = example_graph(text, seed)
        expected = run(graph, feeds)
        floor = 50 if "float16" in text else FLOORS[rewrite.exactness]
        for result in rewritten(rewrite, graph):
            assert result.nodes[-1:] != graph.nodes[-1:]
            assert worst_decibels(expected, run(result, feeds)) >= floor, str(result)


@pytest.mark.parametrize(
    ("rewrite", "text"), [c for c in CASES if c.values[0].exactness != "approximate"]
)
def test_it_survives_half_precision(rewrite, text):
    graph, feeds = example_graph(text)
    expected = run(in_half_precision(graph), feeds)
    for result in rewritten(rewrite, graph, Arithmetic(is_half=True, largest_integer=2**11)):
        assert worst_decibels(expected, run(in_half_precision(result), feeds)) >= 40, str(result)


def scattered(x, random, values):
    return np.where(random.random(x.shape) < 0.3, random.choice(values, x.shape), x)


SANE_INPUTS = {
    "zeros": lambda x, _: 0 * x,
    "flat": lambda x, _: 0 * x + 0.7,
    "some zeros": lambda x, random: scattered(x, random, [0]),
    "ties": lambda x, _: np.round(x),
    "tiny": lambda x, _: x * 1e-6,
    "large": lambda x, _: x * 100,
    "offset": lambda x, _: x + 1000,
    "infinities": lambda x, random: scattered(x, random, [-np.inf, np.inf]),
    "NaN": lambda x, random: scattered(x, random, [np.nan]),
}
ATTENTION = {"com.microsoft::GroupQueryAttention"}  # Its rewrite states these as its condition.
NO_REFERENCE = {
    # ONNX does not say how NaN is ordered or rounded, and onnxruntime's kernels disagree.
    "NaN": {"ArgMax", "Clip", "GlobalMaxPool", "MaxPool", "QuantizeLinear", "TopK", *ATTENTION}
    | {"ai.onnx.ml::Binarizer", "ai.onnx.ml::Normalizer"},
    "infinities": ATTENTION,
    "large": ATTENTION,
    "offset": {"GroupNormalization", *ATTENTION},  # onnxruntime's own variance cancels here.
}


@pytest.mark.parametrize(
    ("rewrite", "text"), [c for c in CASES if c.values[0].exactness != "approximate"]
)
def test_it_is_right_wherever_the_original_is_finite(rewrite, text):
    graph, given = example_graph(text)
    ops, wrong = {node.op for node in graph.nodes}, {}
    for kind, draw in SANE_INPUTS.items():
        is_finite = kind not in ("infinities", "NaN")
        if (rewrite.finite_only and not is_finite) or ops & NO_REFERENCE.get(kind, set()):
            continue
        results = rewritten(rewrite, graph, is_finite=is_finite)
        random = np.random.default_rng(0)
        feeds = {
            name: np.asarray(draw(x, random), x.dtype) if x.dtype.kind == "f" else x
            for name, x in given.items()
        }
        expected = run(graph, feeds)
        for actual in (run(result, feeds) for result in results):
            for name, y in expected.items():
                if y.dtype.kind == "f":
                    finite = np.abs(y.astype(float)) < 1e30
                    error = np.abs(y[finite] - actual[name][finite]).max(initial=0)
                    allowed = np.abs(y[finite]).max(initial=1) * np.finfo(y.dtype).eps ** 0.5
                    if not error <= allowed:
                        wrong[kind] = float(error)
                elif not np.array_equal(y, actual[name]):
                    wrong[kind] = "differs"
    assert wrong == {}


def test_the_manual_names_only_rewrites_that_exist():
    page = (Path(__file__).parents[2] / "docs/rewrites.md").read_text()
    cures = page.partition("and their cures")[2].partition("## Limits with no cure")[0]
    names = rewrites_and_passes(catalogue())
    patterns = re.findall(r"`([*a-z][\w*]*-[\w*-]+)`", cures)
    assert len(patterns) > 50
    assert [pattern for pattern in patterns if not fnmatch.filter(names, pattern)] == []
