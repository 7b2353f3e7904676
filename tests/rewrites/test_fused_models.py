"""Small models made of onnxruntime's fused operators, through `fit`."""

import numpy as np
import onnx
import pytest
from graphs import example, worst_decibels

import opfit
from opfit.formats.onnx.load import load
from opfit.session import Session

TARGETS = ["sima", "spacemit", "synap", "snpe-htp", "rml-directml"]
ENCODER = """
    int32 ids[1,8] int32 kinds=[[0,0,0,1,1,1,0,0]] int32 mask=[[1,1,1,1,1,1,0,0]]
    #words[100,32] #places[16,32] #segments[2,32] #g[32] #c[32]
    #qkv[32,96] #qkv_bias[96] #mix[32,32] #up[32,64] #up_bias[64] #down[64,32] |
    x, lengths = @EmbedLayerNormalization(ids, kinds, words, places, segments, g, c, mask)
    heads = @Attention<num_heads=2, scale=0.01>(x, qkv, qkv_bias, lengths)
    mixed = @FusedMatMul<alpha=0.1>(heads, mix)
    normal = @SkipLayerNormalization(mixed, x, g, c, c)
    wide = MatMul(normal, up)
    active = @BiasGelu(wide, up_bias)
    narrow = MatMul(active, down)
    y = @SkipLayerNormalization(narrow, normal, g, c, c)
"""
# As in exported language models, both lengths come from the attention mask.
DECODER = """
    x[1,1,64] pk[1,2,7,16] pv[1,2,7,16] int64 mask=[[1,1,1,1,1,1,0,0]] #g[64] int64 #one=[1]
    int64 #axis=1 uint8 #qkv[128,2,16] #qkv_scales[128,2] #cos[16,8] #sin[16,8] #mix[64,64]
    #up[64,64] #down[64,64] |
    count = ReduceSum<keepdims=0>(mask, one)
    last = Sub(count, one)
    lasts = Cast<to=6>(last)
    shape = Shape(mask)
    length = Gather(shape, axis)
    total = Cast<to=6>(length)
    normal = SimplifiedLayerNormalization(x, g)
    packed = @MatMulNBits<K=64, N=128, block_size=32>(normal, qkv, qkv_scales)
    heads, keys, values = @GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1,
        scale=0.0001>(packed, "", "", pk, pv, lasts, total, cos, sin)
    mixed = MatMul(heads, mix)
    again, "", "", sum = @SkipSimplifiedLayerNormalization(mixed, x, g)
    wide = MatMul(again, up)
    active = @QuickGelu<alpha=1.0>(wide)
    narrow = MatMul(active, down)
    y = Add(narrow, sum)
"""
CROSS_ATTENTION = """
    x[1,6,32] memory[1,10,32] int64 at[1,6] #w[32,32] #c[96] #cos[100,8] #sin[100,8] #d[32] |
    projected = MatMul(x, w)
    query = @RotaryEmbedding(projected, at, cos, sin)
    key = MatMul(memory, w)
    heads = @MultiHeadAttention<num_heads=2, scale=0.01>(query, key, memory, c)
    y = @FastGelu(heads, d)
"""
CLASSIFIER = """
    x[1,4,8,8] #w[4,4,3,3] #c[4] #dense[256,10] #d[10] |
    first = @FusedConv<pads=[1,1,1,1], activation="Relu">(x, w, c)
    second = @FusedConv<pads=[1,1,1,1], activation="Clip", activation_params=[0.0,6.0]>
        (first, w, c, x)
    flat = Flatten(second)
    y = @FusedGemm<activation="Relu">(flat, dense, d)
"""
MODELS = {
    "encoder": ENCODER,
    "decoder": DECODER,
    "cross attention": CROSS_ATTENTION,
    "classifier": CLASSIFIER,
}


def built(name):
    return example(MODELS[name].replace("@", "com.microsoft."), opset=17)


@pytest.mark.parametrize("name", MODELS)
def test_every_shape_is_inferred(name):
    model, feeds = built(name)
    expected = Session(model.SerializeToString()).run(feeds)
    graph = load(model).graph
    assert all(node.static for node in graph.nodes)
    assert {k: y.shape for k, y in graph.outputs.items()} == {
        k: np.shape(y) for k, y in expected.items()
    }


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MODELS)
def test_it_fits(name, target, tmp_path):
    model, feeds = built(name)
    result = opfit.fit(model, target, tmp_path / "out")
    assert (result.failure, result.blamed) == (None, ())
    assert result.fits, (result.host_nodes, result.work_growth)
    assert not result.verification.unproven
    written = onnx.load(tmp_path / "out" / "model.onnx")
    assert {node.domain for node in written.graph.node} == {""}
    expected = Session(model.SerializeToString()).run(feeds)
    assert worst_decibels(expected, dict(opfit.run(tmp_path / "out", feeds))) > 80


@pytest.mark.parametrize("target", TARGETS)
def test_a_dynamically_quantized_layer_fits_once_it_may_compute_in_float(target, tmp_path):
    model, _ = example(
        "x[1,6,16] int8 #w[16,16] +#s[16] #c[16] | "
        'a = com.microsoft.DynamicQuantizeMatMul(x, w, s, "", c) y = Relu(a)',
        opset=17,
    )
    result = opfit.fit(model, target, tmp_path / "out", approximate=True)
    assert result.fits
    assert (result.approximation or result.verification).sqnr > 30


@pytest.mark.parametrize("target", ["sima", "spacemit", "synap", "snpe-htp"])
def test_quantized_operators_fit_and_keep_their_codes(target, tmp_path):
    text = """x[1,4,8,8] #s=0.03125 #t=0.109375 uint8 #z=128 |
        q = @QuantizeLinear(x, s, z)
        leaky = @QLinearLeakyRelu<alpha=0.25>(q, s, z, s, z)
        sum = @QLinearAdd(q, s, z, leaky, s, z, t, z)
        both = @QLinearConcat<axis=1>(t, z, sum, t, z, q, s, z)
        y = @DequantizeLinear(both, t, z)"""
    model, feeds = example(text.replace("@", "com.microsoft."), opset=17)
    assert opfit.fit(model, target, tmp_path / "out").fits
    expected = Session(model.SerializeToString()).run(feeds)
    assert np.array_equal(opfit.run(tmp_path / "out", feeds)["y"], expected["y"])
