import weakref

import numpy as np
import onnx
import pytest
from models import model, normal

from opfit import limits
from opfit.errors import OpfitError
from opfit.formats.onnx.load import load
from opfit.formats.onnx.pins import Pins
from opfit.formats.onnx.save import save
from opfit.partition.stages import partition
from opfit.session import Session
from opfit.verify.verifier import Verifier

CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "third": np.float32(1 / 3),
    "three": np.float32(3),
    "tiny": np.float32(1e-8),
    "nudge": np.float32(1.002),
    "low": np.float32(-np.inf),
    "big": np.float32(1000),
    "w": normal(32, 32),
    "last": np.array([-1]),
}


def build(body, result="float", given="float[8,32] x", **weights):
    return model(f"({given}) => ({result}[] y) {{ {body} }}", **CONSTANTS | weights)


def verify(original, rewritten, samples=None, **form):
    candidate = load(build(rewritten, **form)).graph
    return Verifier(load(build(original, **form)), samples).compare([candidate])


def test_rounding_differences_pass():
    found = verify("a = MatMul(x, w) y = Div(a, three)", "a = Mul(x, third) y = MatMul(a, w)")
    assert (found.passed, found.floor, found.notes, found.probes) == (True, 70, (), 8)
    assert 120 < found.sqnr < 160


@pytest.mark.parametrize(
    ("original", "wrong", "message"),
    [
        ("y = Abs(x)", "y = Relu(x)", "on probe 0, it reaches"),
        ("y = Relu(x)", "a = Relu(x) y = Mul(a, nudge)", "54.0 dB"),
        ("y = Relu(x)", "y = Clip(x, zero, three)", "dB"),
        (
            "a = Abs(x) b = Add(a, tiny) y = Div(x, b)",
            "a = Abs(x) y = Div(x, a)",
            "NaN on one side",
        ),
        (
            "y = Relu(x)",
            "a = Relu(x) y = Flatten<axis=0>(a)",
            r"float32[1, 256], not float32[8, 32]",
        ),
        ("y = Log(x)", "a = Log(x) y = Mul(a, nudge)", "dB"),
        ("a = Sqrt(x) y = MatMul(a, w)", "y = MatMul(x, w)", "on probe 8"),
        ("a = Acosh(x) y = MatMul(a, w)", "a = Log(x) y = MatMul(a, w)", "dB"),
        (
            "m = Greater(x, zero) y = Where(m, x, low)",
            "m = Greater(x, zero) a = Not(m) b = Cast<to=1>(a) c = Mul(b, low) y = Add(c, x)",
            "NaN on one side",
        ),
        (
            "a = Mul(x, big) b = Sigmoid(x) y = Concat<axis=1>(a, b)",
            "a = Mul(x, big) s = Sigmoid(x) b = Mul(s, nudge) y = Concat<axis=1>(a, b)",
            "of axis 1",
        ),
        ("y = Mul(x, zero)", "y = Mul(x, tiny)", "dB"),
        ("a = Mul(x, big) y = Sin(a)", "a = Mul(x, big) b = Add(a, third) y = Sin(b)", "dB"),
    ],
)
def test_wrong_rewrites_are_caught(original, wrong, message):
    found = verify(original, wrong)
    assert (found.passed, found.outputs[0].outcome) == (False, "mismatch")
    assert message in found.failure


@pytest.mark.parametrize(
    ("original", "wrong", "result"),
    [
        ("y = Greater(x, zero)", "y = GreaterOrEqual(x, zero)", "bool"),
        ("a = Relu(x) y = ArgMin(a)", "a = Relu(x) y = ArgMin<select_last_index=1>(a)", "int64"),
        ("y = Cast<to=7>(x)", "a = Floor(x) y = Cast<to=7>(a)", "int64"),
    ],
)
def test_exact_ties_are_not_near_ties(original, wrong, result):
    assert "values differ" in verify(original, wrong, result=result).failure


def test_a_single_score_shows_as_a_range_across_the_probes():
    form = {"given": "float[1,32] x", "head": normal(32, 5) * np.float32([100] * 4 + [0.3])}
    off = np.float32([1] * 4 + [1.01])
    found = verify("y = MatMul(x, head)", "a = MatMul(x, head) y = Mul(a, off)", off=off, **form)
    assert "37.0 dB in slice 4 of axis 1" in found.failure  # 40 dB, less what the mean takes.


def test_near_ties_are_left_out_and_counted():
    sample = normal(8, 32)
    sample[0, :2] = 5.1, np.nextafter(np.float32(5.1), 6)
    gain = np.float32([1 + 3e-7] + [1] * 31)
    found = verify(
        "y = ArgMax<axis=1>(x)",
        "a = Mul(x, gain) y = ArgMax<axis=1>(a)",
        [{"x": sample}],
        result="int64",
        gain=gain,
    )
    assert (found.passed, found.outputs[0].detail) == (True, "left out: 1 of 8 are near-ties")


def test_near_ties_behind_token_ids():
    table = np.float32([[5.1, np.nextafter(np.float32(5.1), 6)], [1, 1.005], [2, 1], [1, 2]])
    form = {"given": "int64[40] x", "result": "int64", "table": table}
    lookup = "a = Gather(table, x) b = Mul(a, gain) y = ArgMax<axis=1>(b)"
    original = "a = Gather(table, x) y = ArgMax<axis=1>(a)"
    assert verify(original, lookup, gain=np.float32([1 + 3e-7, 1]), **form).passed
    assert not verify(original, lookup, gain=np.float32([1.01, 1]), **form).passed


def test_a_tipped_threshold_excuses_only_its_own_element():
    sample = normal(8, 32)
    sample[0, 0] = 1 / 3
    original = "m = Greater(x, third) y = Where(m, big, x)"
    tipped = "m = GreaterOrEqual(x, third) y = Where(m, big, x)"
    also_wrong = "m = GreaterOrEqual(x, third) a = Mul(x, nudge) y = Where(m, big, a)"
    assert verify(original, tipped, [{"x": sample}]).passed
    assert not verify(original, also_wrong, [{"x": sample}]).passed


def test_an_output_of_nothing_but_rounding_noise_proves_nothing():
    centred = "m = ReduceMean<axes=[1]>(a) c = Sub(a, m) y = ReduceSum(c, last)"
    found = verify(f"a = Div(x, three) {centred}", f"a = Mul(x, third) {centred}")
    assert found.passed
    assert found.outputs[0].detail != ""


@pytest.mark.parametrize(
    ("body", "why"),
    [("y = Mul(x, zero)", "constant"), ("a = Mul(x, zero) y = Div(a, a)", "not finite")],
)
def test_a_reference_that_proves_nothing_is_reported(body, why):
    found = verify(body, body)
    assert (found.passed, found.sqnr, found.outputs[0].outcome) == (True, None, "unproven")
    assert f"Nothing is proved of output 'y': the original's is {why}" in found.notes[0]


def test_a_rewrite_may_differ_where_the_original_means_nothing():
    found = verify("y = Sqrt(x)", "a = Sqrt(x) y = MatMul(a, eye)", eye=np.eye(32, dtype="f"))
    assert (found.passed, found.outputs[0].outcome) == (True, "match")


def test_integers_that_cannot_be_guessed_are_taken_from_a_sample():
    form = {"given": "float[8,32] x, int64[2] shape"}
    sample = {"x": np.abs(normal(8, 32)), "shape": np.array([16, 16])}
    original, wrong = (f"a = {op}(x) y = Reshape(a, shape)" for op in ("Abs", "Relu"))
    assert "on probe 0" in verify(original, wrong, [sample], **form).failure


def test_a_sample_finds_what_probes_do_not():
    original, wrong = "y = Relu(x)", "y = Clip(x, zero, big)"
    assert verify(original, wrong).passed
    assert "on sample 0" in verify(original, wrong, [{"x": normal(8, 32) * 1000}]).failure


@pytest.mark.parametrize(
    "coarse",
    [
        "h = Cast<to=10>(x) a = Cast<to=1>(h)",
        "q = QuantizeLinear(x, third) a = DequantizeLinear(q, third)",
    ],
)
def test_half_precision_and_quantized_models_have_the_lower_floor(coarse):
    found = verify(f"{coarse} y = Relu(a)", f"{coarse} b = Relu(a) y = Mul(b, nudge)")
    assert (found.passed, found.floor) == (True, 40)
    assert not verify(f"{coarse} y = Relu(a)", f"{coarse} y = Sigmoid(a)").passed


def test_tipped_quantizers_match_and_are_named_if_the_rest_is_right():
    def network(gain, step="third"):
        return f"""p = QuantizeLinear(x, third, z) a = DequantizeLinear(p, third, z)
            b = Mul(a, {gain})
            q = QuantizeLinear(b, {step}, z) y = DequantizeLinear(q, {step}, z)"""

    halves = {"half": 0.5, "above": 0.500001, "off": 0.505}
    form = {"z": np.int8(0)} | {name: np.float32(value) for name, value in halves.items()}
    found = verify(network("half"), network("above"), **form)
    assert (found.passed, found.sqnr < 40) == (True, True)
    assert "with the roundings taken out on both sides they match at 70 dB" in found.notes[0]
    for wrong in (network("off"), network("above", "three")):
        found = verify(network("half"), wrong, **form)
        assert (found.passed, found.notes) == (False, ())


def test_a_probe_that_makes_a_loop_endless_is_dropped(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOOP_SECONDS", 0.5)
    doubling = """y = Loop("", yes, x) <body = b (int64 i, bool go, float s) => (bool more, float t)
        { t = Add(s, s) more = Less(t, big) }>"""
    found = verify(doubling, doubling, given="float x", yes=True)
    assert (found.passed, found.sqnr) == (True, 300)


def test_random_operators_draw_the_same_numbers():
    noisy = "n = RandomNormalLike(x) y = Add(x, n)"
    found = verify(noisy, "n = RandomNormalLike(x) y = Sum(n, x)")
    assert (found.sqnr, found.notes) == (
        300,
        ("Random operators were given the same seed on both sides.",),
    )
    assert not verify(noisy, "n = RandomNormalLike(x) y = Sub(x, n)").passed


def test_both_sides_of_a_custom_operator_are_verified():
    def around(before, after):
        return f"a = {before}(x) b = acme.Magic(a, w) y = {after}(b)"

    found = verify(around("Abs", "Abs"), around("Abs", "Abs"))
    assert [(output.name, output.sqnr) for output in found.outputs] == [
        ("y", 300),
        ("input 0 of b", 300),
    ]
    assert "cannot run 'b' (acme::Magic)" in found.notes[0]
    assert "'input 0 of b' differs" in verify(around("Abs", "Abs"), around("Relu", "Abs")).failure
    assert "'y' differs" in verify(around("Abs", "Abs"), around("Abs", "Relu")).failure


def test_custom_operators_in_a_row_have_the_shape_that_goes_in():
    body = "a = acme.One(x) b = Relu(a) c = acme.Two(b) y = MatMul(c, w)"
    assert [output.outcome for output in verify(body, body).outputs] == ["match"] * 3


def test_operators_of_onnxruntime_itself_are_run():
    found = verify("y = com.microsoft.Gelu(x)", "y = Relu(x)")
    assert (found.passed, found.notes) == (False, ())


def test_sequences_go_in_and_come_out():
    text = """(seq(float[3]) s) => (seq(float[3]) y) {{
        a = SequenceAt(s, i) b = {}(a) y = SequenceConstruct(a, b) }}"""
    same, other = (load(model(text.format(op), i=0)) for op in ("Abs", "Neg"))
    assert Verifier(same).compare([same.graph]).sqnr == 300
    assert not Verifier(same).compare([other.graph]).passed


def test_an_untidy_original_is_still_the_reference():
    proto = build("[same] y = Neg(a) [same] a = Relu(x)")
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [5]))
    before = proto.SerializeToString()
    loaded = load(proto)
    found = Verifier(loaded).compare([loaded.graph])
    assert (found.sqnr, found.notes) == (300, ())
    assert proto.SerializeToString() == before


def test_a_linked_model_with_linked_weights_is_still_the_reference(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    onnx.save(
        build("y = MatMul(x, w)"), tmp_path / "blobs/1", save_as_external_data=True, location="w"
    )
    (tmp_path / "blobs/w").rename(tmp_path / "blobs/2")
    (tmp_path / "snapshot/model.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot/w").symlink_to("../blobs/2")
    loaded = load(tmp_path / "snapshot/model.onnx")
    found = Verifier(loaded).compare([loaded.graph])
    assert (found.sqnr, found.notes) == (300, ())


def test_a_split_into_many_parts(tmp_path):
    parts = ", ".join(f"a{index}" for index in range(600))
    body = f"{parts} = Split(x, sizes) y = Sum({parts})"
    onnx.save(build(body, given="float[600] x", sizes=[1] * 600), tmp_path / "model.onnx")
    found = Verifier(load(tmp_path / "model.onnx")).compare([tmp_path / "model.onnx"])
    assert (found.sqnr, found.notes) == (300, ())


def test_an_original_that_onnxruntime_refuses_is_noted():
    proto = build("y = Relu(x)")
    proto.ir_version = 1000
    loaded = load(proto)
    assert "the model as opfit read it" in Verifier(loaded).compare([loaded.graph]).notes[0]


def test_stage_files_run_one_session_at_a_time(tmp_path, monkeypatch):
    body = "a = MatMul(x, w) b = Sin(a) c = MatMul(b, w) d = Add(c, a) y = Mul(d, k)"
    onnx.save(build(body, given="float[8,32] x, float k"), tmp_path / "model.onnx")
    loaded = load(tmp_path / "model.onnx", Pins(values={"k": 2}))
    stages = partition(loaded.graph, [node for node in loaded.graph.nodes if node.op == "Sin"])
    files = [tmp_path / f"{index}.onnx" for index in range(3)]
    for stage, file in zip(stages, files, strict=True):
        save(stage.graph, file, 17)
    alive, most, start = weakref.WeakSet(), [], Session.__init__

    def counted(session, *arguments):
        alive.add(session)
        most.append(len(alive))
        start(session, *arguments)

    def closed(session):
        alive.remove(session)
        close(session)

    close = Session.close
    monkeypatch.setattr(Session, "close", closed)
    monkeypatch.setattr(Session, "__init__", counted)
    verifier = Verifier(loaded)
    assert verifier.compare(files).sqnr == 300
    assert most == [1] * 4
    assert verifier.feeds[0].keys() == {"x"}
    assert verifier.references[0].keys() == {"y"}
    assert "no stage gives 'y'" in verifier.compare(files[:2]).failure


def test_another_graph_can_be_the_reference():
    verifier, other = Verifier(load(build("y = Abs(x)"))), load(build("y = Relu(x)")).graph
    assert verifier.compare([other], reference=other).passed
    assert not verifier.compare([load(build("y = Abs(x)")).graph], reference=other).passed


@pytest.mark.parametrize(
    ("body", "given", "samples", "message"),
    [
        ("y = Relu(x)", "float[1000000,1000000] x", None, "3,725 GiB.*--no-verify"),
        ("y = Reshape(w, x)", "int64[1] x", None, "cannot run the original.*--inputs"),
        ("y = Gather(w, x)", "int64[1] x", [{"x": np.array([99])}], "fails on sample 0"),
    ],
)
def test_what_cannot_be_verified_is_an_error(body, given, samples, message):
    with pytest.raises(OpfitError, match=message):
        Verifier(load(build(body, given=given)), samples)
