"""Files that onnxruntime runs although they bend ONNX's specification."""

import numpy as np
import onnx
import pytest
from graphs import example, run, worst_decibels

from opfit.formats.onnx.load import load
from opfit.session import Session

IMAGE = "x[1,2,5,6] | y = "
BENT = [
    (17, "x[2,40] #hop=8 #w[16] | y = STFT(x, hop, w)"),
    (17, "x[1,40,1] #hop=[8] #n=[16] | y = STFT(x, hop, , n)"),
    (17, "x[2,16,1] #n=[8] | y = DFT(x, n)"),
    (17, "x[4] #a=[0.0] #z=[4.0] #s=[1.0] | r = Range(a, z, s) y = Add(x, r)"),
    (17, "x[2,8] #n=[8] | w = HannWindow(n) y = Mul(x, w)"),
    (17, "x[1,4] #s[3,4] | y = PRelu(x, s)"),
    (17, "x[4] #w[4,3] | y = Gemm(x, w)"),
    (17, "x[2,4] #e[0,0] | y = Concat<axis=0>(x, e)"),
    (17, "x[2,4] | y = Relu<__note=1>(x)"),
    (17, "x[1,2,3,3] #w[2,2,3,3] | y = ConvTranspose<output_shape=[1,2,6,6], strides=[2,2]>(x, w)"),
    (17, IMAGE + 'MaxPool<kernel_shape=[3,3], auto_pad="VALID", pads=[1,1,1,1]>(x)'),
    (17, IMAGE + 'MaxPool<kernel_shape=[2,3], auto_pad="SAME_LOWER", dilations=[2,2]>(x)'),
    (9, IMAGE + "Affine<alpha=2.0, beta=1.0>(x)"),
    (8, IMAGE + "ImageScaler<scale=2.0, bias=[1.0,2.0]>(x)"),
    (8, IMAGE + "Crop<border=[1,2,0,1]>(x)"),
    (8, IMAGE + "Crop<border=[1,2,0,0], scale=[2,3]>(x)"),
    (9, IMAGE + "ScaledTanh<alpha=2.0, beta=0.5>(x)"),
    (9, IMAGE + "ParametricSoftplus<alpha=2.0, beta=0.5>(x)"),
    (8, IMAGE + "MeanVarianceNormalization<across_channels=1>(x)"),
    (8, IMAGE + "MeanVarianceNormalization<normalize_variance=0>(x)"),
    (9, "x[2,4] #one=[1] #end=[3] | y = DynamicSlice(x, one, end, one)"),
]


def by_kernels(model, feeds):
    """With no rank known, onnxruntime leaves a node to its kernel, as behind a computed shape."""
    hidden = onnx.ModelProto.FromString(model.SerializeToString())
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in hidden.graph.initializer}
    hidden.graph.ClearField("initializer")
    hidden.graph.ClearField("input")
    for name, data in (feeds | constants).items():
        code = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
        hidden.graph.input.append(onnx.helper.make_tensor_value_info(name, code, None))
    return Session(hidden.SerializeToString()).run(feeds | constants)


@pytest.mark.parametrize(("opset", "text"), BENT)
def test_it_is_read_as_onnxruntime_runs_it(opset, text):
    model, feeds = example(text, opset=opset)
    graph, expected = load(model).graph, by_kernels(model, feeds)
    assert graph.outputs["y"].dims == expected["y"].shape
    assert worst_decibels(expected, run(graph, feeds)) > 110


def test_a_dropped_operator_keeps_its_name():
    model, _ = example(IMAGE + "ImageScaler<scale=2.0, bias=[1.0,2.0]>(x)", opset=8)
    assert load(model).graph.nodes[-1].written_op == "ImageScaler"


def test_eye_like_is_a_constant():
    graph = load(example("x[2,3] | e = EyeLike<k=1>(x) y = Add(x, e)")[0]).graph
    assert np.array_equal(graph.nodes[0].operands[1].data, np.eye(2, 3, 1))
