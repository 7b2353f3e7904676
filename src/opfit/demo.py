"""A small image classifier with convolutions and attention: `python -m opfit.demo demo.onnx`.

Its weights are seeded noise. It is spelled as exporters spell such models, obstacles and all.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx

_TEXT = """
<ir_version: 8, opset_import: ["": 17]>
demo (float[1, 3, 32, 32] image) => (float[1, 10] logits)
<int64[3] flat = {1, 32, 64}, int64[4] by_head = {1, 64, 4, 8}, int64[3] by_token = {1, 64, 32},
 float scale = {0.35355339}, float root_two = {1.41421356}, float one = {1}, float half = {0.5}>
{
    [stem] a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, stem_weight, stem_bias)
    [stem_act] b = HardSwish(a)
    [down] c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(b, down_weight, down_bias)
    [down_act] d = Relu(c)
    [flatten] e = Reshape(d, flat)
    [to_tokens] tokens = Transpose<perm = [0, 2, 1]>(e)
    [norm] normed = LayerNormalization(tokens, norm_scale, norm_bias)
    [query] q = MatMul(normed, query_weight)
    [key] k = MatMul(normed, key_weight)
    [value] v = MatMul(normed, value_weight)
    [query_split] q4 = Reshape(q, by_head)
    [key_split] k4 = Reshape(k, by_head)
    [value_split] v4 = Reshape(v, by_head)
    [query_heads] qh = Transpose<perm = [0, 2, 1, 3]>(q4)
    [key_heads] kh = Transpose<perm = [0, 2, 3, 1]>(k4)
    [value_heads] vh = Transpose<perm = [0, 2, 1, 3]>(v4)
    [scores] s = MatMul(qh, kh)
    [scaling] scaled = Mul(s, scale)
    [softmax] p = Softmax<axis = -1>(scaled)
    [mix] mixed = MatMul(p, vh)
    [join_heads] joined = Transpose<perm = [0, 2, 1, 3]>(mixed)
    [merge_heads] merged = Reshape(joined, by_token)
    [project] projected = MatMul(merged, project_weight)
    [residual] x = Add(tokens, projected)
    [gelu_div] g1 = Div(x, root_two)
    [gelu_erf] g2 = Erf(g1)
    [gelu_add] g3 = Add(g2, one)
    [gelu_gate] g4 = Mul(x, g3)
    [gelu_half] activated = Mul(g4, half)
    [pool] pooled = ReduceMean<axes = [1], keepdims = 0>(activated)
    [head] logits = Gemm(pooled, head_weight, head_bias)
}
"""
_WEIGHTS = {
    "stem_weight": (16, 3, 3, 3),
    "down_weight": (32, 16, 3, 3),
    **dict.fromkeys(("query_weight", "key_weight", "value_weight", "project_weight"), (32, 32)),
    "head_weight": (32, 10),
    "stem_bias": (16,),
    **dict.fromkeys(("down_bias", "norm_scale", "norm_bias"), (32,)),
    "head_bias": (10,),
}


def demo_model() -> onnx.ModelProto:
    model = onnx.parser.parse_model(_TEXT)
    random = np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        fan_in = np.prod(shape[1:]) if len(shape) == 4 else shape[0]
        data = random.normal(name.endswith("scale"), fan_in**-0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    return model


if __name__ == "__main__":
    onnx.save(demo_model(), Path(sys.argv[1] if sys.argv[1:] else "demo.onnx"))
