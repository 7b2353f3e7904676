import numpy as np
from models import model, normal

from opfit.formats.onnx.load import load
from opfit.verify.probes import Prober


def probes(text, count=4, **weights):
    graph = load(model(text, **weights)).graph
    return [Prober(graph, graph.inputs).probe(index) for index in range(count)]


def test_floats_are_seeded_signed_and_hold_zeros():
    text = "(float[300] x, float[300] z, float s) => (float[300] y) { y = Sum(x, z, s) }"
    found = probes(text)
    assert set(np.sign(found[0]["x"])) == {-1, 0, 1}
    assert {np.sign(probe["s"]).item() for probe in found} == {-1, 0, 1}
    assert not np.array_equal(found[0]["x"], found[0]["z"])
    assert not np.array_equal(found[0]["x"], found[1]["x"])
    np.testing.assert_array_equal(found[0]["x"], probes(text)[0]["x"])


def test_indices_span_the_smallest_table_that_they_reach():
    [probe] = probes(
        """(int32[2,8] ids) => (float y, float z) {
        a = Cast<to=7>(ids) b = Flatten(a) y = Gather(words, b) z = Gather<axis=-1>(few, ids) }""",
        1,
        words=normal(1000, 2),
        few=normal(2, 500),
    )
    assert (probe["ids"].min(), probe["ids"].max(), probe["ids"].dtype) == (0, 499, np.int32)


def test_masks_hide_something_but_never_a_whole_row():
    text = """(int64[4,3] attention_mask, int32[4,3,1] keep, bool flag) => (float y, bool z) {
        y = Cast<to=1>(attention_mask) a = Cast<to=9>(keep) z = And(a, flag) }"""
    found = probes(text)
    for mask in (probe[name] for probe in found for name in ("attention_mask", "keep")):
        assert set(mask.flat) == {0, 1}
        assert mask.any(axis=1).all()
    rows = {tuple(row) for probe in found for row in probe["attention_mask"]}
    assert {(0, 1, 1), (1, 1, 0)} <= rows  # Padding on either side.
    assert {probe["flag"].item() for probe in found} == {False, True}


def test_integers_are_signed_but_divisors_and_sizes_are_small_and_positive():
    [probe] = probes(
        """(int64[50] a, int64[50] b, int64[2] size, uint8[50] pixels)
        => (int64 y, float z, float v) {
        y = Div(a, b) z = ConstantOfShape(size) v = Cast<to=1>(pixels) }""",
        1,
    )
    assert probe["a"].min() < 0 < probe["b"].min()
    assert 1 <= probe["size"].min() <= probe["size"].max() <= 8
    assert (probe["pixels"].min(), probe["pixels"].max()) == (0, 255)


def test_an_integer_takes_the_value_that_it_is_compared_with():
    found = probes("(int64 rate) => (bool y) { y = Equal(rate, wide) }", wide=16000)
    assert [probe["rate"] == 16000 for probe in found] == [True, False, True, False]


def test_a_length_leaves_most_of_its_sequence_in_play():
    text = "(int64[1,100] ids, int64[1] lengths) => (bool y) { y = Less(ids, lengths) }"
    assert all(50 <= probe["lengths"] <= 100 for probe in probes(text))


def test_a_mask_is_known_by_its_use():
    text = """(int64[1,9] a, float[1,9] b, float[1,9] gate, int64[1,9] other) => (float y) {
        c = Cast<to=1>(a) d = Sub(one, c) e = Sub(one, b) f = Mul(e, fill) g = Sub(one, gate)
        h = Cast<to=1>(other) y = Sum(d, f, g, h) }"""
    found = probes(text, 2, one=np.float32(1), fill=np.float32(-1e4))
    masks = [[name for name, x in probe.items() if set(x.flat) == {0, 1}] for probe in found]
    assert masks == [["a", "b"], ["a", "b", "other"]]
