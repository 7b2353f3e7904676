"""Failures reported with vendors' toolchains, each reduced to the construct at fault."""

import itertools

import numpy as np
import onnx
import pytest
from graphs import example, worst_decibels

import opfit
from opfit.quantize.board_dump import compare_dump
from opfit.session import Session


class Fitted:
    """A model put through `fit`, whose folder is known to compute what the model does."""

    def __init__(self, model, feeds, target, folder, **options):
        self.result = opfit.fit(model, target, folder, **options)
        assert (self.result.failure, self.result.blamed) == (None, ())
        self.folder = folder
        self.devices = [stage.device for stage in self.result.after.placement.stages]
        self.stages = [onnx.load(path) for path in sorted((folder / "stages").glob("*.onnx"))]
        self.rewrites = {rewrite.name: rewrite for rewrite in self.result.rewrites}
        if feeds:
            self.outputs = dict(opfit.run(folder, feeds, quantized=False))
            expected = Session(model.SerializeToString()).run(feeds)
            floor = 30 if options.get("approximate") else 90
            assert worst_decibels(expected, self.outputs) > floor

    def nodes(self, device="accelerator"):
        stages = (stage for stage, at in zip(self.stages, self.devices) if at == device)
        return [node for stage in stages for node in stage.graph.node]

    def ops(self, device="accelerator"):
        return [node.op_type for node in self.nodes(device)]

    def constants(self):
        tensors = (tensor for stage in self.stages for tensor in stage.graph.initializer)
        return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}

    def shapes(self):
        """Of every tensor that an accelerator stage takes or computes."""
        graphs = (s.graph for s, at in zip(self.stages, self.devices) if at == "accelerator")
        entries = (entry for g in graphs for entry in (*g.input, *g.value_info, *g.output))
        return {e.name: [dim.dim_value for dim in e.type.tensor_type.shape.dim] for e in entries}


@pytest.fixture
def fit(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def fit(case, target, **options):
        return Fitted(*case, target, next(folders), **options)

    return fit


def attributes(node):
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def refused(result):
    return {f.op for f in result.findings if f.verdict in ("unsupported", "wrong")}


def yolo_head():
    weights, nodes = "#w[14,8,1,1] #two=2.0 #half=0.5 int64 #flat=[1,-1,7] int64 #cut=[2,2,3]", ""
    for i, size in enumerate((8, 4, 2)):
        weights += f" x{i}[1,8,{size},{size}] #grid{i}[1,1,{size},{size},2] #anchor{i}[1,2,1,1,2]"
        weights += f" int64 #shape{i}=[1,2,7,{size},{size}]"
        nodes += f"""
            head{i} = Conv(x{i}, w) r{i} = Reshape(head{i}, shape{i})
            t{i} = Transpose<perm=[0,1,3,4,2]>(r{i}) s{i} = Sigmoid(t{i})
            xy{i}, wh{i}, score{i} = Split<axis=4>(s{i}, cut)
            a{i} = Mul(xy{i}, two) b{i} = Add(a{i}, grid{i})
            c{i} = Pow(wh{i}, two) d{i} = Mul(c{i}, anchor{i})
            box{i} = Concat<axis=4>(b{i}, d{i}, score{i}) y{i} = Reshape(box{i}, flat)"""
    return example(f"{weights} | {nodes} y = Concat<axis=1>(y0, y1, y2)", opset=13)


@pytest.mark.parametrize("target", ["snpe", "snpe-htp", "sima", "synap"])
def test_a_yolo_head_of_rank_five_fits(fit, target):
    fitted = fit(yolo_head(), target)
    assert fitted.result.fits
    assert fitted.ops().count("Conv") >= 3


def test_a_yolo_head_is_cut_after_its_convolutions_with_a_tail_that_runs(fit):
    heads = ["head0", "head1", "head2"]
    fitted = fit(yolo_head(), "snpe", cut=heads)
    assert fitted.devices == ["accelerator", "host"]
    assert fitted.ops() == ["Conv"] * 3
    assert sorted(entry.name for entry in fitted.stages[1].graph.input) == heads


KERAS_GELU = """x[1,6,16] #w[16,16] #half=0.5 #one=1.0 #root=0.7071067690849304 |
    h = MatMul(x, w) a = Mul(half, h) b = Mul(h, root) e = Erf(b) c = Add(one, e) y = Mul(a, c)"""


def test_a_gelu_around_erf_is_respelled_exactly(fit):
    fitted = fit(example(KERAS_GELU, opset=13), "snpe", approximate=True)
    assert fitted.devices == ["accelerator"]
    assert "Tanh" not in fitted.ops()
    assert fitted.result.approximation is None
    assert fitted.result.verification.sqnr > 110


def test_without_erf_no_approximation_is_made_unasked(fit):
    case, denied = example(KERAS_GELU, opset=13), ["Erf", "Gelu"]
    exact = fit(case, "snpe", deny=denied)
    assert exact.devices == ["accelerator"]
    assert exact.result.verification.sqnr > 110
    assert "approximate" not in {rewrite.exactness for rewrite in exact.result.rewrites}


def test_a_version_gap_is_one_note_and_general_gemms_become_dense_layers(fit):
    case = example(
        "x[2,8] #w[8,8] #c[8] | a = Gemm<alpha=0.5>(x, w, c) b = Relu(a) "
        "d = Gemm<alpha=0.5>(b, w, c) y = Relu(d)",
        opset=14,
    )
    checked = opfit.check(case[0], "snpe")
    assert "Relu" not in {finding.op for finding in checked.findings}
    assert len([note for note in checked.notes if "Relu" in note and "14" in note]) == 1
    assert checked.causes
    assert all((cause.ops, len(cause.findings)) == (("Gemm",), 2) for cause in checked.causes)
    fitted = fit(case, "snpe")
    assert fitted.ops() == ["Gemm", "Relu"] * 2
    assert [attributes(node).get("transB") for node in fitted.nodes()[::2]] == [1, 1]


def test_the_release_that_lacked_an_operator_is_named():
    checked = opfit.check(example("x[1,4] | y = HardSigmoid(x)", opset=13)[0], "snpe")
    assert any("1.59" in note for note in checked.notes)


def test_a_denied_hard_sigmoid_keeps_its_own_alpha_and_beta(fit):
    case = example("x[1,4,4,4] | y = HardSigmoid<alpha=0.25, beta=0.375>(x)", opset=13)
    assert opfit.check(case[0], "snpe").obstacles == 0
    fitted = fit(case, "snpe", deny=["HardSigmoid"])
    assert fitted.ops() == ["Mul", "Add", "Clip"]
    assert {0.25, 0.375} <= {value.item() for value in fitted.constants().values()}


def test_dynamic_quantization_is_named_with_the_way_out():
    model, _ = example(
        "x[2,8] int8 #w[8,4] | q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) "
        "f = Cast<to=1>(i) y = Mul(f, s)"
    )
    checked = opfit.check(model, "snpe-htp")
    assert ("q", "unsupported") in {(f.node, f.verdict) for f in checked.findings}
    assert any("dynamically quantized" in note and "statically" in note for note in checked.notes)


def test_causal_attention_is_decomposed_with_a_finite_constant_mask(fit):
    case = example(
        "q[1,8,64] k[1,8,64] v[1,8,64] | "
        "y = Attention<q_num_heads=4, kv_num_heads=4, is_causal=1>(q, k, v)",
        opset=24,
    )
    fitted = fit(case, "snpe-htp")
    assert fitted.devices == ["accelerator"]
    assert (fitted.ops().count("MatMul"), fitted.ops().count("Softmax")) == (2, 1)
    (mask,) = (data for data in fitted.constants().values() if data.shape[-2:] == (8, 8))
    assert np.isfinite(mask).all()
    assert ((mask < -1000) == np.triu(np.ones((8, 8), bool), 1)).all()


def test_a_known_defect_of_a_release_is_shown_and_the_table_is_followed(fit):
    case = example(
        "x[1,3,8,8] int8 #w[4,3,3,3] #s=0.0625 int8 #z=0 | q = QuantizeLinear(x, s, z) "
        "d = DequantizeLinear(q, s, z) k = DequantizeLinear(w, s, z) "
        "y = Conv<kernel_shape=[3,3]>(d, k)",
        opset=17,
    )
    checked = opfit.check(case[0], "spacemit")
    assert checked.obstacles == 0
    assert any("2.0.4" in text for text in (*checked.notes, *(f.reason for f in checked.findings)))
    (conv,) = (node for node in fit(case, "spacemit").nodes() if node.op_type == "Conv")
    assert attributes(conv)["kernel_shape"] == [3, 3]


@pytest.mark.parametrize(
    ("call", "opset"), [("ReduceMax<axes=[1]>(c)", 17), ("ReduceMax(c, axes)", 18)]
)
def test_both_forms_of_axes_end_as_an_attribute(fit, call, opset):
    text = f"x[1,4,6,6] #w[8,4,1,1] int64 #axes=[1] | c = Conv(x, w) y = {call}"
    fitted = fit(example(text, opset=opset), "spacemit")
    assert fitted.devices == ["accelerator"]
    (node,) = (node for node in fitted.nodes() if node.op_type == "ReduceMax")
    assert (len(node.input), attributes(node)["axes"]) == (1, [1])


def test_nodes_are_pinned_to_the_host_and_listed(fit):
    case = example(
        "x[1,4,6,6] #w[8,4,1,1] int64 #zero=[0] int64 #one=[1] int64 #four=[4] #grid[4,6,6] | "
        "c = Conv(x, w) head_slice = Slice(c, zero, four, one) head_sub = Sub(grid, head_slice) "
        "head_add = Add(head_sub, x)",
        opset=17,
    )
    fitted = fit(case, "spacemit", host=["head_*"])
    assert fitted.ops("host") == ["Slice", "Sub", "Add"]
    assert [group.nodes for group in fitted.result.host_nodes] == [
        ("head_slice", "head_sub", "head_add")
    ]


def test_a_custom_operator_hides_nothing_and_is_split_around(fit):
    model, _ = example(
        "x[1,4,6,6] #w[4,4,3,3] | a = Conv<pads=[1,1,1,1]>(x, w) b = mmdeploy.bev_pool_v2(a) "
        "c = Conv<pads=[1,1,1,1]>(b, w) y = Selu(c)",
        opset=11,
    )
    model.opset_import.add(domain="mmdeploy", version=1)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, [1, 4, 6, 6]))
    assert refused(opfit.check(model, "sima")) == {"mmdeploy::bev_pool_v2", "Selu"}
    fitted = fit((model, None), "sima")
    assert fitted.devices == ["accelerator", "host", "accelerator"]
    assert fitted.ops("host") == ["bev_pool_v2"]


SOFTPLUS_HEAD = "x[1,20,20,8] #w[8,16] #v[16,4] | a = MatMul(x, w) b = Softplus(a) y = MatMul(b, v)"


def test_verdicts_are_for_one_precision(fit):
    case = example(SOFTPLUS_HEAD, opset=11)
    assert opfit.check(case[0], "sima", precision="int8").findings == ()
    (finding,) = opfit.check(case[0], "sima", precision="bf16").findings
    assert (finding.op, finding.rules[0].seen) == ("Softplus", "bf16")
    assert fit(case, "sima", precision="bf16").devices == ["accelerator"]


def test_a_linear_head_on_a_channels_last_map_needs_no_edit_by_hand(fit):
    fitted = fit(example(SOFTPLUS_HEAD, opset=11), "sima")
    assert fitted.devices == ["accelerator"]
    assert fitted.result.work_growth == 0


def test_no_tensor_stays_in_an_attribute(fit):
    case = example(
        "x[1,2,4,4] | k = Constant<value=float[1] {2.0}>() s = Shape(x) "
        "f = ConstantOfShape<value=float[1] {3.0}>(s) a = Mul(x, k) y = Add(a, f)",
        opset=11,
    )
    fitted = fit(case, "rml-directml")
    assert fitted.devices == ["accelerator"]
    assert all(a.type != a.TENSOR for node in fitted.nodes() for a in node.attribute)


def test_every_blocker_is_listed_in_one_run():
    model, _ = example(
        "boxes[1,6,4] scores[1,1,6] int64 #most=[3] #zero=0.0 | "
        "kept = NonMaxSuppression(boxes, scores, most) y = Gather<axis=1>(boxes, kept) "
        "above = Greater(scores, zero) z = NonZero(above)",
        opset=11,
    )
    assert refused(opfit.check(model, "rml-miopen")) == {
        "NonMaxSuppression",
        "Gather",
        "Greater",
        "NonZero",
    }


@pytest.mark.parametrize("target", ["rml-directml", "rml-miopen", "rml-mps"])
def test_shape_arithmetic_is_folded(fit, target):
    case = example(
        "x[1,2,4,4] #w[2,2,1,1] int64 #first=[0] int64 #rest=[-1] | c = Conv(x, w) s = Shape(c) "
        "n = Gather(s, first) to = Concat<axis=0>(n, rest) y = Reshape(c, to)",
        opset=11,
    )
    fitted = fit(case, target)
    assert {*fitted.ops(), *fitted.ops("host")} <= {"Conv", "Reshape", "Flatten"}


def test_constant_indices_become_slices(fit):
    case = example("x[1,6,4,4] int64 #i=[1,2,3] | y = Gather<axis=1>(x, i)", opset=11)
    assert fit(case, "rml-directml", deny=["Gather"]).ops() == ["Slice"]


def test_batch_normalization_has_a_verdict_for_each_backend_and_is_folded(fit):
    case = example(
        "x[1,4,6,6] #w[4,4,3,3] #g[4] #c[4] +#v[4] | a = Conv(x, w) "
        "b = BatchNormalization(a, g, c, c, v) r = Relu(b) y = BatchNormalization(r, g, c, c, v)",
        opset=11,
    )
    assert refused(opfit.check(case[0], "rml-directml")) == set()
    assert refused(opfit.check(case[0], "rml-miopen")) == {"BatchNormalization"}
    fitted = fit(case, "rml-miopen")
    assert fitted.devices == ["accelerator"]
    assert fitted.ops() == ["Conv", "Relu", "Mul", "Add"]


def test_a_depthwise_convolution_is_reported_beside_batch_normalization():
    model, _ = example(
        "x[1,4,6,6] #w[4,1,3,3] #c[4] +#v[4] | a = Conv<group=4>(x, w) "
        "y = BatchNormalization(a, c, c, c, v)",
        opset=11,
    )
    assert refused(opfit.check(model, "rml-miopen")) == {"Conv", "BatchNormalization"}


def test_a_symbolic_size_is_named_and_can_be_pinned(fit, tmp_path):
    case = example("x[1,80,30] #w[16,80,3] | y = Conv<pads=[1,1]>(x, w)", opset=14)
    case[0].graph.input[0].type.tensor_type.shape.dim[2].dim_param = "frames"
    assert opfit.check(case[0], "synap").open_inputs == {"x": (1, 80, "frames")}
    with pytest.raises(opfit.OpfitError) as raised:
        opfit.fit(case[0], "synap", tmp_path / "open")
    assert "frames" in raised.value.cause
    assert "--dim" in raised.value.next_step
    assert fit(case, "synap", dims={"frames": 30}).result.fits
    lifted = fit(case, "rml-directml", dims={"frames": 30})
    assert [16, 80, 3] not in [list(data.shape) for data in lifted.constants().values()]
    assert "Conv" in lifted.ops()


def test_depthwise_and_grouped_convolutions_are_told_apart(fit):
    depthwise = example("x[1,960,4,4] #w[960,1,3,3] | y = Conv<group=960>(x, w)", opset=13)
    grouped = example("x[1,8,4,4] #w[8,4,3,3] | y = Conv<group=2>(x, w)", opset=13)
    assert [attributes(node)["group"] for node in fit(depthwise, "synap").nodes()] == [960]
    assert refused(opfit.check(depthwise[0], "rml-directml")) == set()
    assert refused(opfit.check(depthwise[0], "rml-miopen")) == {"Conv"}
    assert fit(grouped, "rml-miopen").result.fits


def test_einsum_becomes_a_transpose_and_a_matmul(fit):
    text = 'q[1,2,5,4] k[1,2,6,4] | y = Einsum<equation="bhid,bhjd->bhij">(q, k)'
    fitted = fit(example(text, opset=13), "snpe", deny=["Einsum"])
    assert fitted.devices == ["accelerator"]
    assert [op for op in fitted.ops() if op != "Transpose"] == ["MatMul"]


@pytest.fixture
def short_transposes(tmp_path):
    path = tmp_path / "short.toml"
    path.write_text(
        'name = "short"\nextends = "snpe"\n'
        '[ops.Transpose]\nrequire = [{ property = "sizes", at_most = 1024 }]\n'
    )
    return path


def test_a_size_is_shown_against_its_limit(short_transposes):
    model, _ = example("x[1,1,1376,64] | y = Transpose<perm=[0,1,3,2]>(x)", opset=13)
    (finding,) = opfit.check(model, short_transposes).findings
    assert "at most 1024" in finding.rules[0].rule
    assert finding.rules[0].seen == "1376"


def test_a_split_that_keeps_a_limit_is_not_merged_back(fit, short_transposes):
    case = example(
        "x[1,1,1376,64] | r = Relu(x) a, b = Split<axis=2>(r) c = Transpose<perm=[0,1,3,2]>(a) "
        "d = Transpose<perm=[0,1,3,2]>(b) y = Concat<axis=3>(c, d)",
        opset=13,
    )
    fitted = fit(case, short_transposes)
    assert fitted.devices == ["accelerator"]
    assert fitted.ops().count("Transpose") == 2


PACKED_HEADS = """x[1,6,16] #w[16,48] int64 #heads=[1,6,3,2,8] int64 #i=0 int64 #j=1 int64 #k=2 |
    packed = MatMul(x, w) r = Reshape(packed, heads) shuffle = Transpose<perm=[2,0,3,1,4]>(r)
    query = Gather(shuffle, i) key = Gather(shuffle, j) value = Gather(shuffle, k)
    turned = Transpose<perm=[0,1,3,2]>(key) scores = MatMul(query, turned)
    weights = Softmax(scores) y = MatMul(weights, value)"""


def test_a_refused_shuffle_is_explained_and_attention_goes_to_rank_four(fit):
    case = example(PACKED_HEADS, opset=13)
    checked = opfit.check(case[0], "sima")
    (finding,) = (f for f in checked.findings if f.node == "shuffle")
    (record,) = (node for node in checked.placement.nodes if node.name == "shuffle")
    assert "must not move axis 0" in finding.reason
    assert "[1,6,3,2,8] -> float[3,1,2,6,8]" in record.signature
    fitted = fit(case, "sima")
    assert fitted.result.fits
    assert {len(shape) for shape in fitted.shapes().values()} == {4}


def test_a_refused_shuffle_shows_its_permutation():
    checked = opfit.check(example(PACKED_HEADS, opset=13)[0], "sima")
    (finding,) = (f for f in checked.findings if f.node == "shuffle")
    assert "2,0,3,1,4" in finding.reason.replace(" ", "")


def test_a_board_dump_shows_the_resize_that_the_chip_gets_wrong(fit, tmp_path):
    model, feeds = example(
        "x[1,4,4,4] #w[4,4,1,1] #scales=[1.0,1.0,2.0,2.0] | before = Conv(x, w) "
        'resized = Resize<mode="linear">(before, "", scales) y = Conv(resized, w)',
        opset=13,
    )
    folder = fit((model, feeds), "snpe").folder
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("before", "resized"))
    tensors = Session(model.SerializeToString()).run(feeds)
    dump = tmp_path / "dump"
    dump.mkdir()

    def first_departure():
        for name, data in tensors.items():
            np.save(dump / name, data)
        return compare_dump(folder, dump, feeds).first_departure

    assert first_departure() is None
    tensors |= {name: tensors[name][..., ::-1] for name in ("resized", "y")}
    assert first_departure().op == "Resize"


def test_grid_sample_and_top_k_are_reported_at_once_and_cut(fit):
    case = example(
        "x[1,4,6,6] grid[1,3,3,2] #w[4,4,3,3] int64 #k=[2] | c = Conv(x, w) "
        "s = GridSample(c, grid) y, i = TopK(s, k)",
        opset=17,
    )
    assert refused(opfit.check(case[0], "rml-miopen")) == {"GridSample", "TopK"}
    fitted = fit(case, "rml-miopen")
    assert fitted.result.fits
    assert "TopK" in fitted.ops("host")
    assert not {"GridSample", "TopK"}.intersection(fitted.ops())


def test_a_huge_tile_is_not_folded(fit):
    model, _ = example(
        "x[1,4,6,6] #w[1,4,6,6] #cell[1,64,1,1] int64 #times=[1,1,720,1280] | c = Conv(x, w) "
        "t = Tile(cell, times) m = Mul(c, t) y = ReduceMax<axes=[2,3]>(m)",
        opset=13,
    )
    fitted = fit((model, None), "snpe", verify=False)
    assert sum(path.stat().st_size for path in fitted.folder.rglob("*.onnx*")) < 2**20


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_slices_keep_their_values(fit, seed):
    random = np.random.default_rng(seed)
    declared, nodes = "s0[1,8,8,8] ", ""
    for i in range(3):
        axis, step = random.choice([1, 2, 3, -1, -2, -3]), random.choice([-2, -1, 1, 2])
        low, high = random.choice([-99, 0]), random.choice([7, 99, 2**63 - 1])
        start, end = (low, high) if step > 0 else (high, -99)
        bounds = {"a": start, "b": end, "c": axis, "d": step}
        declared += "".join(f"int64 #{name}{i}=[{value}] " for name, value in bounds.items())
        nodes += f"s{i + 1} = Slice(s{i}, a{i}, b{i}, c{i}, d{i}) "
    case = example(f"{declared} | {nodes} y = Add(s3, s3)", opset=13)
    target = ["snpe", "sima", "synap", "rml-directml"][seed % 4]
    expected = Session(case[0].SerializeToString()).run(case[1])
    assert np.array_equal(fit(case, target).outputs["y"], expected["y"])


@pytest.mark.parametrize("target", ["snpe", "sima", "spacemit", "synap", "rml-directml"])
def test_a_tiny_epsilon_is_not_zero(fit, target):
    text = "x=[[0.0,1.0,-2.0,1e-08]] #e=1e-08 | a = Abs(x) d = Add(a, e) y = Div(x, d)"
    outputs = fit(example(text, opset=13), target).outputs
    np.testing.assert_allclose(outputs["y"], [[0, 1, -1, 0.5]], rtol=1e-5)


def test_softmax_keeps_its_axis_at_an_older_opset(fit):
    fitted = fit(example("x[1,3,4,4] | y = Softmax<axis=1>(x)", opset=13), "rml-directml")
    assert [(entry.domain, entry.version) for entry in fitted.stages[0].opset_import] == [("", 11)]
    np.testing.assert_allclose(fitted.outputs["y"].sum(axis=1), 1, rtol=1e-5)


def test_a_recurrent_layer_drops_a_list_of_default_activations(fit):
    text = (
        "x[3,1,8] #w[1,24,8] #r[1,24,6] | "
        'y = LSTM<hidden_size=6, activations=["Sigmoid","Tanh","Tanh"]>(x, w, r)'
    )
    (node,) = fit(example(text), "snpe-htp").nodes()
    assert attributes(node) == {"hidden_size": 6}


def test_a_sequence_first_projection_becomes_a_product_of_matrices(fit):
    fitted = fit(example("x[12,1,16] #w[16,48] | y = MatMul(x, w)"), "snpe-htp")
    (product,) = (node for node in fitted.nodes() if node.op_type == "MatMul")
    assert fitted.shapes()[product.input[0]] == [12, 16]


def test_a_pool_on_codes_lies_between_quantizers(fit):
    text = (
        "x[1,3,8,8] #s=0.03 int8 #z=0 | q = QuantizeLinear(x, s, z) "
        "p = MaxPool<kernel_shape=[2,2]>(q) y = DequantizeLinear(p, s, z)"
    )
    pair = ["QuantizeLinear", "DequantizeLinear"]
    assert fit(example(text), "snpe-htp").ops() == [*pair, "MaxPool", *pair]


def test_a_quantized_linear_layer_is_a_gemm(tmp_path):
    model, feeds = example("x[1,6,16] #w[16,12] #b[12] | p = MatMul(x, w) y = Add(p, b)")
    samples = {"x": np.random.default_rng(0).standard_normal((16, 1, 6, 16), np.float32)}
    opfit.fit(model, "snpe-htp", tmp_path / "out", calibration=samples)
    twin = tmp_path / "out/stages/0-accelerator.q.onnx"
    ops = [node.op_type for node in onnx.load(twin).graph.node if "Linear" not in node.op_type]
    assert ops == ["Reshape", "Gemm", "Reshape"]
    assert (
        worst_decibels(Session(model.SerializeToString()).run(feeds), Session(twin).run(feeds)) > 30
    )


@pytest.mark.parametrize(
    ("text", "op", "inputs", "outputs"),
    [
        ("x[1,6,8] #s[8] | y = LayerNormalization(x, s)", "LayerNormalization", 3, 1),
        ("x[30,1,4] #w[1,12,4] #r[1,12,3] | y = LSTM<hidden_size=3>(x, w, r)", "LSTM", 3, 3),
        ("x[30,1,4] #w[1,9,4] #r[1,9,3] | y = GRU<hidden_size=3>(x, w, r)", "GRU", 3, 2),
    ],
)
def test_synaps_importer_gets_the_optional_parts_that_it_needs(fit, text, op, inputs, outputs):
    (node,) = fit(example(text), "synap").nodes()
    assert (node.op_type, len(node.input), len(node.output)) == (op, inputs, outputs)


def test_a_nearest_enlargement_stays_on_synaps_fast_engine(fit):
    fitted = fit(example("x[1,8,40,40] #s=[1.0,1.0,2.0,2.0] | y = Resize(x, , s)"), "synap")
    assert (fitted.ops(), fitted.result.after.verdicts) == (["Resize"], {"ok": 1})


def test_a_decomposed_rms_norm_is_one_pass_on_a_slow_engine(fit):
    text = (
        "x[1,6,8] #w[8,8] #e=1e-6 #last=[2] | p = MatMul(x, w) q = Mul(p, p) "
        "m = ReduceMean(q, last) a = Add(m, e) r = Sqrt(a) y = Div(p, r)"
    )
    findings = fit(example(text), "synap").result.after.findings
    assert [finding.op for finding in findings] == ["LayerNormalization"]


@pytest.mark.parametrize(
    ("call", "opset"), [("Gelu(c)", 20), ("RMSNormalization(c, s)", 23), ("Swish(c)", 24)]
)
def test_a_host_stage_keeps_to_the_opset_of_the_boards_runtime(fit, call, opset):
    text = f"x[1,4,8,8] #w[4,4,1,1] #s[8] | c = Conv(x, w) y = {call}"
    model, feeds = example(text, opset=opset)
    fitted = fit((model, feeds), "synap", host=[call.partition("(")[0]])
    assert fitted.devices == ["accelerator", "host"]
    assert max(stage.opset_import[0].version for stage in fitted.stages) <= 19


MAIN = ["sima", "spacemit", "synap", "snpe-htp", "rml-directml"]
RECURRENCE = """x[4,1,8] #w[8,8] #v[8,3] #start[1,8] #n=4 #one=1 #zero=0 #yes=true |
    {} y = MatMul(states, v)"""
STEP = "sum = Add(frame, h) p = MatMul(sum, w) next = Tanh(p)"
LOOPS = {
    "counted": "last, states = Loop<body = step (int64 i, bool go, float[1,8] h) => "
    f"(bool on, float[1,8] next, float[1,8] kept) {{ on = Identity(go) frame = Gather(x, i) {STEP} "
    "kept = Identity(next) }>(n, yes, start)",
    "while": "count, last, states = Loop<body = step (int64 i, bool go, int64 t, float[?,?] h) => "
    "(bool on, int64 u, float[?,?] next, float[?,?] kept) { u = Add(t, one) on = Less(u, n) "
    f'frame = Gather(x, t) {STEP} kept = Identity(next) }}>("", yes, zero, start)',
    "appending": "empty = SequenceEmpty() last, list = Loop<body = step "
    "(int64 i, bool go, float[1,8] h, seq(float[]) s) => (bool on, float[1,8] next, seq(float[]) t)"
    f" {{ on = Identity(go) frame = Gather(x, i) {STEP} t = SequenceInsert(s, next) }}>"
    "(n, yes, start, empty) states = ConcatFromSequence<axis=0, new_axis=1>(list)",
    "scan": "last, states = Scan<num_scan_inputs=1, body = step (float[1,8] h, float[1,8] frame) "
    f"=> (float[1,8] next, float[1,8] kept) {{ {STEP} kept = Identity(next) }}>(start, x)",
}


def only_y(text, **options):
    model, feeds = example(text, **options)
    (output,) = (entry for entry in model.graph.output if entry.name == "y")
    model.graph.ClearField("output")
    model.graph.output.add(name=output.name)
    return model, feeds


@pytest.mark.parametrize(("kind", "target"), [*zip(LOOPS, MAIN)])
def test_a_loop_of_fixed_length_is_reported_and_unrolled(fit, kind, target):
    case = only_y(RECURRENCE.format(LOOPS[kind]), opset=17)
    assert refused(opfit.check(case[0], target)) & {"Loop", "Scan"}
    fitted = fit(case, target)
    assert fitted.result.fits
    assert fitted.ops().count("Tanh") == 4


def test_a_loop_that_would_cut_a_stage_on_every_pass_stays_whole(fit):
    text = RECURRENCE.format(LOOPS["counted"].replace("Tanh", "Floor"))
    assert "Loop" in fit(only_y(text, opset=17), "sima").ops("host")


@pytest.mark.parametrize("target", MAIN)
def test_a_fourier_transform_between_layers_ends_in_their_stage(fit, target):
    text = (
        "x[1,16,4,8] #w[16,16,3,3] #last=[4] #flat=[1,16,4,10] | c = Conv<pads=[1,1,1,1]>(x, w) "
        "u = Unsqueeze(c, last) z = DFT<axis=3, onesided=1>(u) r = Reshape(z, flat) "
        "y = Conv<pads=[1,1,1,1]>(r, w)"
    )
    assert fit(example(text, opset=17), target).result.fits


def test_a_scikit_learn_pipeline_runs_on_the_accelerator(fit):
    case = example(
        'x[1,3] | n = ai.onnx.ml.Normalizer<norm="L2">(x) '
        "s = ai.onnx.ml.Scaler<offset=[0.5,-1.0,0.0], scale=[2.0,0.5,3.0]>(n) "
        "y = ai.onnx.ml.LinearRegressor<targets=2, coefficients=[1.0,2.0,3.0,-1.0,0.5,0.0]>(s)"
    )
    case[0].opset_import.add(domain="ai.onnx.ml", version=1)
    fitted = fit(case, "snpe-htp")
    assert (fitted.devices, fitted.result.fits) == (["accelerator"], True)


UNSIGNED = """x[1,8,6,6] #s=0.03 uint8 #z=120 int8 #k[8,8,1,1] +#t[8] |
    q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear<axis=0>(k, t)
    c = Conv(d, w) y = QuantizeLinear(c, s, z)"""


@pytest.mark.parametrize("starts_from_codes", [False, True])
def test_zero_points_move_to_the_signedness_of_the_weights(fit, starts_from_codes):
    text = UNSIGNED
    if starts_from_codes:
        text = text.replace("x[1", "uint8 q[1").replace("q = QuantizeLinear(x, s, z)", "")
    fitted = fit(example(text, opset=13), "synap")
    assert fitted.devices == ["accelerator"]
    made = {node.output[0]: node for node in fitted.nodes()}
    (conv,) = (node for node in fitted.nodes() if node.op_type == "Conv")
    scale, zero = (fitted.constants()[name] for name in made[conv.input[0]].input[1:])
    assert (scale, zero, zero.dtype) == (np.float32(0.03), -8, np.int8)
    assert fitted.outputs["y"].dtype == np.uint8


def test_a_pool_on_codes_changes_its_signedness_with_the_layers(fit):
    text = (
        "x[1,3,8,8] #s=0.03 uint8 #z=120 int8 #k[3,3,1,1] #t=0.004 int8 #none=0 | "
        "q = QuantizeLinear(x, s, z) c = QLinearConv(q, s, z, k, t, none, s, z) "
        "p = MaxPool<kernel_shape=[2,2]>(c) d = QLinearConv(p, s, z, k, t, none, s, z) "
        "y = DequantizeLinear(d, s, z)"
    )
    fitted = fit(example(text, opset=13), "synap")
    assert fitted.devices == ["accelerator"]
    assert all(x.dtype != np.uint8 for x in fitted.constants().values())


@pytest.mark.parametrize("target", ["sima", "snpe-htp"])
@pytest.mark.parametrize("bits", [4, 8])
def test_trained_weights_keep_their_codes_through_a_transpose_and_a_split(fit, target, bits):
    model, feeds = example(
        "x[1,6,16] +#t[8] #halves=[4,4] | w = DequantizeLinear<axis=0>(k, t) f = Transpose(w) "
        "l, r = Split<axis=1>(f, halves) y = MatMul(x, l) z = MatMul(x, r)",
        opset=21,
    )
    codes = np.random.default_rng(0).integers(-7, 8, (8, 16))
    kind = onnx.TensorProto.INT4 if bits == 4 else onnx.TensorProto.INT8
    model.graph.initializer.append(onnx.helper.make_tensor("k", kind, codes.shape, codes.ravel()))
    stored = [x for x in fit((model, feeds), target).constants().values() if x.size == 64]
    assert [x.dtype for x in stored] == [np.int8] * 2
    assert sorted(np.concatenate(stored, None)) == sorted(codes.ravel())


def limited(folder, base, op):
    path = folder / "limited.toml"
    rule = '{ property = "sizes", at_most = 32 }'
    path.write_text(f'extends = "{base}"\n[ops.{op}]\nrequire = [{rule}]\n')
    return path


@pytest.mark.parametrize(
    ("op", "call", "count"),
    [
        ("Transpose", "Transpose<perm=[0,1,3,2]>(c)", 4),
        ("MaxPool", "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)", 4),
        ("Mul", "Mul(c, x)", 4),
    ],
)
def test_a_size_limit_is_met_by_the_fewest_tiles(fit, tmp_path, op, call, count):
    text = f"x[1,40,50,9] #w[40,40,1,1] | c = Conv(x, w) p = {call} y = Conv(p, w)"
    fitted = fit(example(text), limited(tmp_path, "snpe", op))
    assert (fitted.devices, fitted.ops().count(op)) == (["accelerator"], count)


@pytest.mark.parametrize("target", MAIN)
def test_a_detector_picks_its_queries_within_one_stage(fit, target):
    text = """x[1,32,18,18] #w[16,32,5,5] #classes[16,3] #v[16,256] #flat=[1,16,-1] #last=[2]
        #k=[12] #wide=[1,1,16] | c = Conv<pads=[2,2,2,2]>(x, w) f = Reshape(c, flat)
        memory = Transpose<perm=[0,2,1]>(f) logits = MatMul(memory, classes)
        scores = ReduceMax<keepdims=0>(logits, last) best, i = TopK(scores, k)
        u = Unsqueeze(i, last) t = Tile(u, wide) queries = GatherElements<axis=1>(memory, t)
        y = MatMul(queries, v)"""
    fitted = fit(only_y(text, opset=18), target, min_sqnr=-300)  # fp16 may swap two queries.
    assert fitted.result.fits
    assert set(fitted.ops("host")) <= {"Reshape", "Transpose"}


def with_a_custom_operator():
    model, _ = example(
        "x[1,3,6,6] #w[6,3,1,1] #v[4,8,1,1] | c = Conv(x, w) p = vendor.Splat(c, x) y = Conv(p, v)",
        opset=17,
    )
    model.opset_import.add(domain="vendor", version=1)
    return model


def test_a_custom_operators_shape_is_asked_for_and_taken(fit):
    model = with_a_custom_operator()
    with pytest.raises(opfit.OpfitError, match="shape of what node 'p'") as raised:
        fit((model, None), "sima")
    assert "--shape p=SIZE" in raised.value.next_step
    fitted = fit((model, None), "sima", shapes={"p": (1, 8, 5, 5)})
    assert fitted.devices == ["accelerator", "host", "accelerator"]
    assert fitted.shapes()["y"] == [1, 4, 5, 5]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_model_with_a_custom_operator_is_calibrated(tmp_path, is_recorded):
    random = np.random.default_rng(0)
    samples = {"x": random.standard_normal((24, 1, 3, 6, 6), np.float32)}
    if is_recorded:
        samples["p"] = 100 * random.standard_normal((24, 1, 8, 5, 5), np.float32)
    options = {"shapes": {"p": (1, 8, 5, 5)}, "calibration": samples}
    result = opfit.fit(with_a_custom_operator(), "sima", tmp_path / "out", **options)
    assert result.failure is None
    measured = {output.name for output in result.quantization.outputs}
    assert measured == ({"c", "y"} if is_recorded else {"c"})
    assert len([*(tmp_path / "out/stages").glob("*.q.onnx")]) == 1 + is_recorded
    assert is_recorded or any("'p' to the samples" in each.reason for each in result.host_nodes)


def test_a_scaler_of_unlike_features_runs_before_anything_is_rounded(fit):
    model, _ = example(
        "x[1,2] #w[2,64] | s = ai.onnx.ml.Scaler<offset=[90000.0,0.0], scale=[0.001,50.0]>(x) "
        "y = MatMul(s, w)"
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    assert fit((model, None), "snpe-htp").ops("host") == ["Scaler"]
    assert fit((model, None), "spacemit").devices == ["accelerator"]


def test_a_loop_that_ends_on_the_data_stays_on_the_host(fit):
    text = (
        "x[1,8] #w[8,8] #least=0.5 #yes=true | last = Loop<body = step "
        "(int64 i, bool go, float[1,8] h) => (bool on, float[1,8] next) { next = Tanh(h) "
        'peak = ReduceMax<keepdims=0>(next) on = Greater(peak, least) }>("", yes, x) '
        "y = MatMul(last, w)"
    )
    assert fit(example(text, opset=17), "snpe-htp").ops("host") == ["Loop"]
