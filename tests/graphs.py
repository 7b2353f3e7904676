"""Small models from the example notation of docs/writing-a-rewrite.md, and ways to compare them."""

import ast
import re

import numpy as np
import onnx

from opfit.formats.onnx.load import load
from opfit.ir.opsets import FLATTENS
from opfit.ir.serialize import lowest_opset, to_proto
from opfit.session import Session

_DECLARATION = re.compile(r"(?:([a-z]+\d*) )?([#+]*)(\w+)(?:\[([\d,]*)\]|=(\S+))")


def random_array(shape, dtype, random, positive=False):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        data = random.standard_normal(shape)
        return np.asarray(np.abs(data) + 0.1 if positive else data, dtype)
    return np.asarray(random.integers(0, 2 if dtype.kind == "b" else 100, shape), dtype)


def example(text, seed=0, opset=23):
    """The model, and inputs for it. Its outputs are the tensors that no node reads."""
    declarations, body = text.split("|")
    random = np.random.default_rng(seed)
    model = onnx.parser.parse_model(
        f'<ir_version: 11, opset_import: ["": {opset}]> g () => () {{{body}}}'
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    feeds = {}
    for kind, marks, name, shape, literal in _DECLARATION.findall(declarations):
        if literal:
            data = np.array(ast.literal_eval(literal.title()))
            data = data.astype(kind or ("float32" if data.dtype.kind == "f" else data.dtype))
        else:
            sizes = [int(size) for size in shape.split(",") if size]
            data = random_array(sizes, kind or "float32", random, "+" in marks)
        if "#" in marks:
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
        else:
            feeds[name] = data
            code = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, data.shape))
    read = {name for node in model.graph.node for name in node.input}
    for node in model.graph.node:
        model.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in node.output if name and name not in read
        )
    return model, feeds


def example_graph(text, seed=0):
    model, feeds = example(text, seed)
    return load(model).graph, feeds


def run(graph, feeds):
    old = any(FLATTENS in node.attrs for node in graph.nodes)
    model = to_proto(graph, lowest_opset(graph, 11 if old else 17))
    return Session(model.SerializeToString()).run(feeds)


def decibels(expected, actual):
    """The signal-to-noise ratio. Integers must be equal, and NaNs in the same places."""
    assert (expected.dtype, expected.shape) == (actual.dtype, actual.shape)
    if np.array_equal(expected, actual, equal_nan=expected.dtype.kind == "f"):
        return np.inf
    if expected.dtype.kind != "f":
        return -np.inf
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    return 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))


def worst_decibels(expected, actual):
    assert expected.keys() == actual.keys()
    return np.min([decibels(expected[name], actual[name]) for name in expected])
