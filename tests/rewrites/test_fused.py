"""onnxruntime's fused operators: forms beyond the examples, against its own kernels."""

import itertools

import pytest
from graphs import example, example_graph, run, worst_decibels

import opfit
from opfit.rewrites import catalogue
from opfit.rewrites.base import Declined, Rewriter
from opfit.session import Session

# The new tokens, the cache's slots, the total length, and each sample's length less one.
STEPS = {
    "prompt with an empty cache": (3, 0, 3, [2, 2]),
    "padded prompt": (3, 6, 3, [2, 1]),
    "token on a growing cache": (1, 4, 5, [4, 2]),
    "token in a cache with room": (1, 6, 4, [3, 3]),
    "first token": (1, 4, 1, [0, 0]),
    "further prompt on a growing cache": (2, 3, 5, [4]),
    "further prompt in a cache with room": (3, 8, 5, [4]),
}
OPTIONS = [
    "",
    ", do_rotary=1, scale=0.125",
    ", do_rotary=1, rotary_interleaved=1, local_window_size=2, softcap=2.0",
]


def opened(text):
    """The graph, the graph with its last node opened, and inputs."""
    graph, feeds = example_graph(text)
    node = graph.nodes[-1]
    (rewrite,) = (r for r in catalogue() if r.phase == "open" and node.op in r.ops)
    outputs = dict(zip(graph.outputs, rewrite.apply(Rewriter(), node)))
    return graph, graph.with_outputs(outputs), feeds


def agreement(text):
    graph, result, feeds = opened(text)
    assert not any("::" in node.op for node in result.nodes)
    return worst_decibels(run(graph, feeds), run(result, feeds))


def decoder_step(step, mark="", options="", more=""):
    new, slots, total, lasts = STEPS[step]
    n = len(lasts)
    tables = "cos, sin" if "rotary" in options else '"", ""'
    return (
        f"q[{n},{new},128] k[{n},{new},64] v[{n},{new},64] pk[{n},2,{slots},32] "
        f"pv[{n},2,{slots},32] int32 {mark}n={str(lasts).replace(' ', '')} int32 #t={total} "
        f"#cos[100,8] #sin[100,8] int64 at[{n},{new}] a[1,4,{new},{total}] | y, keys, values = "
        f"com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{options}>"
        f"(q, k, v, pk, pv, n, t, {tables}{more})"
    )


@pytest.mark.parametrize(("step", "mark"), list(itertools.product(STEPS, ["", "#"])))
def test_a_decoder_step_keeps_its_output_and_its_cache(step, mark):
    for options in OPTIONS:
        assert agreement(decoder_step(step, mark, options)) > 110, options


@pytest.mark.parametrize("step", [step for step in STEPS if "growing" in step])
def test_a_decoder_step_takes_given_positions_and_a_bias(step):
    assert agreement(decoder_step(step, "", OPTIONS[2], ", at, a")) > 110


def test_a_cache_of_known_length_is_only_joined():
    _, result, _ = opened(decoder_step("further prompt on a growing cache", "#"))
    assert result.outputs["keys"].made_by("Concat").x is result.inputs["pk"]


@pytest.mark.parametrize(
    "text",
    [
        "x[2,3,4] #w[4,24] | y = com.microsoft.Attention<num_heads=2>(x, w)",
        "x[2,3,8] | y, k, v = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)",
        "x[1,3,4] #w[4,24] #c[24] int32 m=[[0,0,1]] | y = "
        "com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, c, m)",
        "x[2,64] uint8 #w[3,2,16] #s[3,2] | y = "
        "com.microsoft.MatMulNBits<K=64, N=3, block_size=32, accuracy_level=4>(x, w, s)",
        "x[2,64] uint8 #w[3,2,8] #s[3,2] uint8 #z[3,1] | y = "
        "com.microsoft.MatMulNBits<K=64, N=3, block_size=32, bits=2>(x, w, s, z)",
        "x[2,4] #w[4,5] | y = com.microsoft.FusedGemm"
        '<activation="HardSigmoid", activation_alpha=0.25, activation_beta=0.125>(x, w)',
        "x[1,2,3,3] #w[3,2,1,1] | y = "
        'com.microsoft.FusedConv<activation="LeakyRelu", activation_params=[0.25]>(x, w)',
        "x[1,2,3,3] #w[3,2,1,1] | y = com.microsoft.FusedConv(x, w)",
    ],
)
def test_a_rarer_form_keeps_its_values(text):
    assert agreement(text) > 110


@pytest.mark.parametrize("fill", ["-3.4e38", "-2.0"])
def test_left_padding_gives_the_same_rows_in_half_precision(fill, tmp_path):
    model, feeds = example(
        "x[1,4,8] int32 m=[[0,0,1,1]] | y = com.microsoft.MultiHeadAttention"
        f'<num_heads=2, unidirectional=1, mask_filter_value={fill}>(x, x, x, "", m)'
    )
    assert opfit.fit(model, "snpe-htp", tmp_path / "out", precision="fp16").fits
    expected = Session(model.SerializeToString()).run(feeds)
    for quantized, floor in ((False, 110), (True, 50)):
        actual = opfit.run(tmp_path / "out", feeds, quantized=quantized)
        assert worst_decibels(expected, dict(actual)) > floor


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("x[2,3,2,3,4] | y = com.microsoft.MultiHeadAttention<num_heads=2>(x)", "packed"),
        (
            "x[1,3,4] #w[4,24] #c[24] | y = "
            "com.microsoft.Attention<num_heads=2, do_rotary=1>(x, w, c)",
            "rotates",
        ),
        (
            "x[2,32] uint8 #w[3,2,8] #s[6] int32 #g[32] | y = "
            'com.microsoft.MatMulNBits<K=32, N=3, block_size=16>(x, w, s, "", g)',
            "reordered",
        ),
        (decoder_step("first token", options=", smooth_softmax=1"), "sink"),
        (decoder_step("first token", options=", causal=0"), "causal is not handled"),
    ],
)
def test_a_form_that_is_not_handled_is_declined(text, reason):
    with pytest.raises(Declined, match=reason):
        opened(text)
