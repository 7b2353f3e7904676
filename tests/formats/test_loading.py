"""Untidy but valid models: each must compute, once read and written, what it did before."""

import tracemalloc

import numpy as np
import onnx
import onnx_ir
import pytest
from models import model, normal

from opfit.errors import OpfitError
from opfit.formats.onnx import save as saving
from opfit.formats.onnx.load import load
from opfit.formats.onnx.pins import Pins, require_static
from opfit.formats.onnx.save import save
from opfit.ir.schemas import OLDEST_OPSET, OPSET
from opfit.ir.serialize import lowest_opset, to_proto
from opfit.session import Session

X, W = normal(2, 64), normal(64, 512)
DENSE = "(float[2,64] x) => (float[2,512] y) { y = MatMul(x, w) }"


def outputs(graph, **feeds):
    written = to_proto(graph, lowest_opset(graph, 11))
    return Session(written.SerializeToString()).run(feeds)


def same_as_original(proto, pins=None, **feeds):
    graph = load(proto, pins).graph
    found = outputs(graph, **feeds)
    for name, expected in Session(proto.SerializeToString()).run(feeds).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-6, atol=1e-6, strict=True)
    return graph


def ops(graph):
    return [node.op for node in graph.walk()]


def assert_dense(graph):
    np.testing.assert_allclose(outputs(graph, x=X)["y"], X @ W, atol=1e-4)


@pytest.mark.parametrize("opset", range(OLDEST_OPSET, OPSET + 1))
def test_every_opset(opset):
    lines = [
        "a = Slice<starts=[1], ends=[4], axes=[3]>(x)" if opset < 10 else "a = Slice(x, i, j, k)",
        "b = Clip<min=-0.5>(a)" if opset < 11 else "b = Clip(a, low)",
        "c = Pad<pads=[0,0,1,0,0,0,0,1], value=-0.5>(b)" if opset < 11 else "c = Pad(b, p, low)",
        {
            7: "d = Upsample<scales=[1.0,1.0,2.0,1.5]>(c)",
            8: "d = Upsample<scales=[1.0,1.0,2.0,1.5]>(c)",
            9: "d = Upsample(c, s)",
            10: "d = Resize(c, s)",
        }.get(opset, "d = Resize(c, none, s)"),
        "e = Softmax<axis=2>(d)",
        "f, g = Split<axis=1>(e)" if opset < 18 else "f, g = Split<axis=1, num_outputs=2>(e)",
        "y = ReduceMean<axes=[3]>(g)" if opset < 18 else "y = ReduceMean(g, k)",
    ]
    proto = model(
        f"(float[1,2,4,5] x) => (float[] y, float[] f) {{ {' '.join(lines)} }}",
        opset,
        i=[1],
        j=[4],
        k=[3],
        low=np.float32(-0.5),
        p=[0, 0, 1, 0, 0, 0, 0, 1],
        s=np.float32([1, 1, 2, 1.5]),
        none=np.float32([]),
    )
    graph = same_as_original(proto, x=normal(1, 2, 4, 5))
    assert ops(graph) == ["Slice", "Clip", "Pad", "Resize", "Softmax", "Split", "ReduceMean"]
    assert graph.outputs["y"].shape == (1, 1, 10, 1)


def test_an_older_opset_is_read_only_where_nothing_has_changed():
    assert ops(load(model("(bool[2] x) => (bool[2] y) { y = Not(x) }", 1)).graph) == ["Not"]
    with pytest.raises(OpfitError, match=r"Node 'y' \(Add\).*from opset 7 on"):
        load(model("(float[2] x) => (float[2] y) { y = Add(x, x) }", 6))


def test_shape_arithmetic_folds_once_the_shape_is_pinned():
    proto = model(
        """(float[N,4,6] x) => (float[] y) {
        s = Shape(x) n = Gather(s, first) t = Concat<axis=0>(n, rest) r = Reshape(x, t)
        i = Identity(r) y = Dropout(i) }""",
        first=[0],
        rest=[-1],
    )
    assert ops(same_as_original(proto, Pins(dims={"N": 3}), x=normal(3, 4, 6))) == ["Reshape"]
    assert same_as_original(proto, x=normal(3, 4, 6)).outputs["y"].dims == ("N", None)


def test_an_open_dimension_is_named_with_its_flag():
    graph = load(model('(float[N,3] "in:0") => (float[] y) { y = Relu("in:0") }')).graph
    with pytest.raises(OpfitError, match=r"\[N, 3\].*--shape in:0=SIZE,3"):
        require_static(graph.inputs)


BRANCHES = """(float[N] x, bool flag) => (float[] y) {
    a = Relu(x)
    y = If(flag) <then_branch = t () => (float[] p) { p = Neg(a) },
                  else_branch = e () => (float[] q) { q = Add(a, three) }> }"""


def test_a_branch_stays_unless_its_condition_is_pinned():
    proto = model(BRANCHES, three=normal(3))
    for flag in (True, False):
        graph = same_as_original(proto, x=normal(3), flag=np.array(flag))
    assert ops(graph) == ["Relu", "If", "Neg", "Add"]
    assert ops(load(proto, Pins(values={"flag": 0})).graph) == ["Relu", "Add"]


def test_a_branch_for_other_shapes_is_dropped_with_a_note():
    loaded = load(model(BRANCHES, three=normal(3)), Pins(dims={"N": 5}))
    assert [node.written_as for node in loaded.graph.nodes] == [("Relu", 14), ("Neg", 13)]
    assert "its else_branch cannot run on these shapes" in loaded.notes[0]


def test_loops_and_scans_read_from_outside():
    proto = model(
        """(float[2,64] x, float[64] v) => (float[] total, float[] steps, float[] sums) {
        a = Relu(v)
        total, steps = Loop(count, "", v) <body = b (int64 i, bool go, float[64] s)
            => (bool go, float[64] next, float[64] seen) { next = Add(s, a) seen = Neg(s) }>
        last, sums = Scan(v, x) <num_scan_inputs = 1, body = c (float[64] s, float[64] row)
            => (float[64] next, float[64] seen) { next = Sum(s, row, a) seen = Abs(next) }> }""",
        count=3,
    )
    graph = same_as_original(proto, x=X, v=normal(64))
    assert [value.dims for value in graph.outputs.values()] == [(64,), (3, 64), (2, 64)]


def test_functions_are_inlined_with_their_attributes():
    proto = model("""(float[2,64] x) => (float[] y) {
            a = local.Twice<slope=0.5>(x) y = local.Twice<slope=0.25>(a) }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Twice<slope>(p) => (r) { q = local.Leak<s: float=@slope>(p) r = Neg(q) }
        <domain: "local", opset_import: ["": 17]>
        Leak<s>(p) => (q) { q = LeakyRelu<alpha: float=@s>(p) }""")
    graph = same_as_original(proto, x=X)
    assert [node.get("alpha") for node in graph.nodes] == [0.5, None, 0.25, None]
    with pytest.raises(AttributeError, match="LeakyRelu has no attribute 'alhpa'"):
        graph.nodes[0]["alhpa"]


def test_a_custom_operator_has_the_types_that_the_file_claims():
    text = "(float[2] x) => (float[] y) <float[7] a> { a = acme.Op<k=3>(x) y = Relu(a) }"
    graph = load(model(text)).graph
    assert graph.outputs["y"].shape == (7,)
    [attribute] = to_proto(graph, 17).graph.node[0].attribute
    assert (attribute.name, attribute.i) == ("k", 3)


def test_stale_annotations_and_unsorted_same_named_nodes():
    graph = load(
        model("""(float[2,64] x) => (float[9,9,9] y) <int64[5] a> {
        [same] y = Neg(b) [same] b = Relu(a) a = Abs(x) }""")
    ).graph
    assert len({node.name for node in graph.nodes}) == 3
    onnx.checker.check_model(to_proto(graph, 17), full_check=True)
    np.testing.assert_array_equal(outputs(graph, x=X)["y"], -np.abs(X))


def test_names_that_are_not_utf_8(tmp_path):
    proto = model("(float[2] cafe) => (float[2] y) { [cafe] y = Neg(cafe) }")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString().replace(b"cafe", b"caf\xe9"))
    graph = load(tmp_path / "m.onnx").graph
    assert [*graph.inputs, graph.nodes[0].name] == [r"caf\xe9"] * 2


def test_weights_that_are_listed_as_inputs():
    proto = model(DENSE.replace("x)", "x, float[64,512] w)", 1), 8, w=W)
    proto.ir_version = 3
    graph = load(proto).graph
    assert list(graph.inputs) == ["x"]
    assert_dense(graph)


def test_sparse_weights():
    proto = model("(float[2,2] x) => (float[] y) { y = Add(x, w) }")
    values, indices = onnx.numpy_helper.from_array(np.float32([5]), "w"), np.array([[1, 0]])
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), [2, 2])
    proto.graph.sparse_initializer.append(sparse)
    assert outputs(load(proto).graph, x=np.zeros((2, 2), "f"))["y"].tolist() == [[0, 0], [5, 0]]


def stored(path, form, weights=W):
    proto = model(DENSE, w=weights)
    if form == "float_data":
        proto.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", 1, weights.shape, weights))
    elif form == "constant":
        value = proto.graph.initializer.pop()
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=value))
    onnx.save(proto, path, save_as_external_data=form == "external", location="weights.bin")
    return path


@pytest.mark.parametrize("form", ["raw", "float_data", "constant", "external"])
def test_weights_are_not_read_until_they_are_needed(tmp_path, form):
    assert_dense(load(stored(tmp_path / "small.onnx", form)).graph)
    (tmp_path / "large").mkdir()
    path = stored(tmp_path / "large" / "m.onnx", form, np.ones((64, 8192), np.float32))
    tracemalloc.start()
    loaded = load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**18
    assert loaded.source.proto.ByteSize() < 1000


def test_models_in_memory_are_left_unchanged(tmp_path):
    proto = model(DENSE, w=W)
    before = proto.SerializeToString()
    assert_dense(load(proto).graph)
    assert proto.SerializeToString() == before
    assert_dense(load(onnx_ir.load(stored(tmp_path / "m.onnx", "external"))).graph)


@pytest.mark.parametrize("too_large", [False, True])
def test_saving(tmp_path, monkeypatch, too_large):
    if too_large:
        monkeypatch.setattr(saving, "PROTOBUF_LIMIT", 1000)
    save(load(model(DENSE, w=W)).graph, tmp_path / "m.onnx", 17)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert (tmp_path / "m.onnx.data").exists() == too_large
    np.testing.assert_allclose(Session(tmp_path / "m.onnx").run({"x": X})["y"], X @ W, atol=1e-4)


def test_a_long_chain_in_reverse_order_needs_no_recursion():
    lines = [f"t{index + 1} = Neg(t{index})" for index in reversed(range(5000))]
    graph = load(model(f"(float[2] t0) => (float[2] t5000) {{ {' '.join(lines)} }}")).graph
    assert [node.name for node in graph.nodes] == [f"t{index + 1}" for index in range(5000)]


def test_a_quantized_operator_may_leave_off_its_last_zero_point():
    text = "(uint8[2] x) => (uint8[] y) { y = com.microsoft.QLinearSigmoid(x, s, z, s) }"
    graph = load(model(text, s=np.float32(0.01), z=np.uint8(4))).graph
    assert outputs(graph, x=np.uint8([4, 255]))["y"].tolist() == [50, 92]
