"""The cost model, and the estimate that is made of it."""

import msgspec
import pytest
from graphs import example, example_graph
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from quantizing import CNN, like, named
from random_graphs import random_model

import opfit
from opfit.cost.model import CostModel
from opfit.partition.stages import partition
from opfit.pipeline.estimate import estimate
from opfit.targets.catalog import load_target
from opfit.targets.devices import Device, Rates, Slowdown
from opfit.targets.legality import LegalityChecker
from opfit.targets.schema import Precision
from opfit.targets.schemes import Format, Scheme

RATES = Rates(node=1000, mac=1, depthwise_mac=3, weight=2, elements={"product": 0.5, "light": 0.25})
DEVICE = Device(
    engines={"NN": RATES, "TP": Rates(node=100, elements={"transpose": 1})},
    stage=5000,
    border_byte=10,
    error=0.2,
    precisions={"a16": Slowdown(macs=3, elements=2)},
)


def target_with(**changes):
    devices = {"chip": msgspec.structs.replace(DEVICE, **changes)}
    return msgspec.structs.replace(load_target("snpe"), devices=devices)


def time(text, target, precision=None, engine=None):
    declared = "x[1,4,8,8] #w[4,4,1,1] #d[4,1,1,1] #m[8,2] #s=[1,256]"
    node = example_graph(f"{declared} | y = {text}")[0].nodes[-1]
    return CostModel.for_search(LegalityChecker(target, precision)).time(node, engine)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Relu(x)", 2000 + 512),
        ("Conv(x, w)", 2000 + 512 + 1024 / 16),
        ("Reshape(x, s)", 2000 + 512 / 8),
        ("Transpose<perm=[0,2,1,3]>(x)", 2000 + 512),
        ("Transpose<perm=[0,2,3,1]>(x)", 2000 + 512 * 1.5),
    ],
)
def test_without_timings_a_node_costs_its_start_its_traffic_and_its_products(text, expected):
    assert time(text, load_target("sima")) == time(text, load_target("rml-directml")) == expected


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        ("Conv(x, w)", {}, 1000 + 1024 + 16 * 2 + 256),
        ("Conv(x, w)", {"lanes": 6}, 1000 + 1536 + 16 * 2 + 256),
        ("Conv<group=4>(x, d)", {}, 1000 + 256 * 3 + 4 * 2 + 256),
        ("Relu(x)", {}, 1000 + 128),
        ("Reshape(x, s)", {}, 0),
        ("MatMul(x, m)", {}, 1000 + 512 + 16 * 2 + 160),
        ("MatMul(x, m)", {"rearranges_on": "TP"}, 1704 + (100 + 512) + (100 + 128)),
    ],
)
def test_a_devices_rates_price_each_kind_of_work(text, changes, expected):
    assert time(text, target_with(**changes)) == expected


def with_rates(**changes):
    return target_with(engines={"NN": msgspec.structs.replace(RATES, **changes)})


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        ("Conv(x, w)", {"overlaps": True}, 1000 + 1024 + 256),
        ("Conv(x, w)", {"overlaps": True, "weight": 100}, 1000 + 1600 + 256),
        ("Conv(x, w)", {"elements": {}}, 1000 + 1024 + 32),
        ("Relu(x)", {"stall": 2}, 1000 + 128 + 1024),
        ("Concat<axis=3>(x, x, x)", {"piece": 50}, 1000 + 384 + 2 * 50),
    ],
)
def test_an_engine_may_overlap_stall_or_work_piece_by_piece(text, changes, expected):
    assert time(text, with_rates(**changes)) == expected


def test_a_recurrent_layer_pays_for_each_product_of_each_step():
    model, _ = named("x[5,1,4] #w[1,9,4] #r[1,9,3] | y = GRU<hidden_size=3>(x, w, r)")
    target = target_with(engines={"NN": Rates(node=1000)})
    assert opfit.check(model, target).estimate.by_engine["NN"] == pytest.approx(5 * 6 * 1e-3)


def test_what_the_compiler_fuses_takes_no_time():
    model, _ = named(
        "x[1,4,8,8] #w[4,4,1,1] #k=2.0 #low=0.0 #high=6.0 | a = Conv(x, w) m = Mul(a, k) "
        "c = Clip(m, low, high) h = HardSigmoid<alpha=0.16666667>(c) y = Mul(c, h)"
    )
    layers = opfit.check(model, "synap").estimate.layers
    assert {layer.name: layer.engine for layer in layers} == {"a": "NN", "h": "TP"}


def test_a_promoted_layer_pays_for_the_conversions_around_it():
    text = "x[1,4,8,8] #w[4,4,1,1] | a = Conv(x, w) b = Conv(a, w) y = Conv(b, w)"
    checker = LegalityChecker(target_with(engines={"NN": RATES}))
    stages = partition(example_graph(text)[0], [])
    plain, mixed = (estimate(stages, checker, promoted=each) for each in ({}, {"b": "a16"}))
    conversion = CostModel.for_search(checker.at("a16")).conversion(256)
    assert conversion == 1000 + 2 * 128
    added = (mixed.milliseconds - plain.milliseconds) * 1e6
    assert added == pytest.approx(2 * 1024 + 32 + 256 + 2 * conversion)


def test_a_precision_like_another_has_its_rules_and_times_but_its_own_weights():
    target = msgspec.structs.replace(load_target("snpe-htp"), devices={"chip": DEVICE})
    narrow = Precision(scheme=Scheme(Format("uint16"), Format("int4", "symmetric")), like="a16")
    target = msgspec.structs.replace(target, precisions=target.precisions | {"narrow": narrow})
    model, _ = named("x[1,4,8,8] #w[4,4,1,1] | c = Conv(x, w) y = LRN<size=3>(c)")
    own, other = (opfit.check(model, target, precision=name) for name in ("narrow", "a16"))
    assert own.verdicts == other.verdicts == {"ok": 1, "unsupported": 1}
    assert own.estimate.milliseconds == other.estimate.milliseconds
    assert (own.estimate.weight_bytes, other.estimate.weight_bytes) == (8, 16)


def test_wider_numbers_cost_what_the_device_says_or_else_by_their_bits():
    assert time("Conv(x, w)", target_with(), "a16") == 1000 + 3 * 1024 + 2 * (32 + 256)
    assert time("Conv(x, w)", target_with(), "fp16") == 1000 + 4 * 1024 + 2 * (32 + 256)


def test_the_estimate_adds_up_layers_and_borders_and_counts_memory():
    model, _ = named("x[1,4,8,8] #w[4,4,1,1] | a = Conv(x, w) r = Relu(a) y = Add(r, x)")
    estimate = opfit.check(model, target_with()).estimate
    layers = {layer.name: layer.milliseconds * 1e6 for layer in estimate.layers}
    assert layers == pytest.approx({"a": 2312, "y": 1000 + 192})  # The Relu is fused.
    assert estimate.by_engine == pytest.approx({"NN": 3504e-6, "borders": (5000 + 5120) * 1e-6})
    assert estimate.milliseconds == pytest.approx(sum(estimate.by_engine.values()))
    assert (estimate.device, estimate.basis, estimate.error) == ("chip", "fitted", 0.2)
    assert (estimate.weight_bytes, estimate.peak_activation_bytes) == (16, 3 * 256)


def test_host_stages_and_their_borders_count():
    model, _ = named("x[1,4,8,8] #w[4,4,1,1] | a = Conv(x, w) t = Tanh(a) y = Conv(t, w)")
    whole, split = (opfit.check(model, target_with(), deny=ops).estimate for ops in ((), ["Tanh"]))
    assert "host" in split.by_engine.keys() - whole.by_engine.keys()
    assert split.by_engine["borders"] == pytest.approx(2 * whole.by_engine["borders"])


def test_promoted_layers_take_longer(tmp_path):
    model, feeds = named(CNN)
    narrow, wide = (
        opfit.fit(model, target_with(), tmp_path / "out", calibration=like(feeds), min_sqnr=floor)
        for floor in (0, 40)
    )
    assert wide.quantization.raised and not narrow.quantization.raised
    assert wide.after.estimate.milliseconds > narrow.after.estimate.milliseconds


def test_with_no_timings_there_is_a_bound_or_nothing():
    model, _ = named("x[1,4,8,8] #w[4,4,1,1] | y = Conv(x, w)")
    bound = opfit.check(model, "sima").estimate
    assert (bound.basis, bound.milliseconds) == ("bound", pytest.approx(1024 / 25e9))
    assert opfit.check(model, "rml-directml").estimate is None


def test_work_of_open_size_gets_no_estimate():
    model, _ = example("x[1,4,8,8] #w[4,4,1,1] | y = Conv(x, w)")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    assert opfit.check(model, "synap").estimate is None


def test_a_device_is_chosen_by_name():
    model, _ = named("x[1,64,64,64] #w[64,64,3,3] | y = Conv(x, w)")
    fast, (slow,) = opfit.check(model, "synap"), opfit.check(model, device="sl1640")
    assert (fast.estimate.device, slow.estimate.device) == ("SL1680", "SL1640")
    assert slow.estimate.milliseconds > fast.estimate.milliseconds
    with pytest.raises(opfit.OpfitError, match="synap has no device 'K1'"):
        opfit.check(model, "synap", device="K1")


@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.sampled_from(["synap", "snpe-htp", "spacemit"]))
def test_a_legal_model_is_never_made_slower(tmp_path_factory, random, target):
    model, _ = random_model(random)
    assume(opfit.check(model, target, detailed=False).verdicts.keys() <= {"ok", "slow"})
    result = opfit.fit(model, target, tmp_path_factory.mktemp("fit") / "out", verify=False)
    assert result.after.estimate.milliseconds <= result.before.estimate.milliseconds * (1 + 1e-9)
