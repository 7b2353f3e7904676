"""Models in ONNX's text notation, with arrays as their weights."""

import numpy as np
import onnx


def model(text, opset=17, **weights):
    """`text` is a graph from its signature on, and any functions after it."""
    imports = f'"": {opset}, "acme": 1, "local": 1, "com.microsoft": 1'
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    for name, data in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), name))
    return proto


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
