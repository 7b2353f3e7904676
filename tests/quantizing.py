"""Small models put through `fit` with samples, and ways to look at what was written."""

import json

import numpy as np
import onnx
from graphs import decibels, example

import opfit
from opfit.session import Session

CNN = (
    "x[1,4,8,8] #w[8,4,3,3] #b[8] #v[8,8,1,1] #c[8] #m[5,8] #d[5] | "
    "a = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(a) e = Conv(r, v, c) s = Add(r, e) t = Relu(s) "
    "p = GlobalAveragePool(t) f = Flatten(p) y = Gemm<transB=1>(f, m, d)"
)


def named(text, seed=0, **weights):
    """An example model whose nodes are named after their outputs, with some weights replaced."""
    model, feeds = example(text, seed, opset=17)
    for node in model.graph.node:
        node.name = node.output[0]
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            data = np.asarray(weights[tensor.name], onnx.numpy_helper.to_array(tensor).dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(data, tensor.name))
    return onnx.shape_inference.infer_shapes(model), feeds


def like(feeds, count=16, seed=1):
    """Samples of normal noise, stacked."""
    random = np.random.default_rng(seed)
    return {k: random.standard_normal((count, *x.shape)).astype(x.dtype) for k, x in feeds.items()}


class Fitted:
    def __init__(self, model, samples, target, folder, **options):
        self.model, self.samples, self.folder = model, samples, folder
        self.result = opfit.fit(model, target, folder, calibration=samples, **options)
        self.report = self.result.quantization
        self.rewrites = {rewrite.name for rewrite in self.result.rewrites}

    def stage(self):
        (path,) = self.folder.glob("stages/*.q.onnx")
        onnx.checker.check_model(path, full_check=True)
        return onnx.load(path)

    def json(self, name):
        return json.loads((self.folder / "vendor" / name).read_text())

    def outputs(self, samples):
        """The first output for stacked samples: the original's, and the quantized folder's."""
        session = Session(self.model.SerializeToString())
        each = [session.run(dict(zip(samples, one))) for one in zip(*samples.values())]
        name = session.output_names[0]
        return np.stack([one[name] for one in each]), opfit.run(self.folder, samples)[name]

    def sqnr(self, samples):
        return decibels(*self.outputs(samples))


def constants(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def producers(model):
    return {name: node for node in model.graph.node for name in node.output}


def stored(model, node, position):
    """The codes (None if computed at run time), scale and zero point behind a node's input."""
    dequantize = producers(model)[node.input[position]]
    assert dequantize.op_type == "DequantizeLinear"
    return tuple(map(constants(model).get, dequantize.input))


def first(model, op):
    return next(node for node in model.graph.node if node.op_type == op)
