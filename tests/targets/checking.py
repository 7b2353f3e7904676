"""Small graphs, written in a line, and what a target says of them."""

from __future__ import annotations

import numpy as np
import onnx

from opfit.formats.onnx.load import load
from opfit.ir.graph import Graph
from opfit.ir.types import value_of_type
from opfit.targets.catalog import TargetLike, load_target
from opfit.targets.legality import Assessment, LegalityChecker


def graph_of(text: str, opset: int = 17) -> Graph:
    """`(inputs) <constants> {nodes}` in ONNX's syntax. A constant without a value is all ones.

    The input is `float[1,4,8,8] x` unless given, and the last node's results are the outputs.
    """
    inputs, _, body = (text if text[0] == "(" else f"(float[1,4,8,8] x) {text}").partition(")")
    graph = onnx.parser.parse_graph(f"test {inputs}) => () {body}")
    for entry in graph.value_info:
        value = value_of_type(entry.type)
        ones = np.ones(value.shape, value.dtype)
        graph.initializer.append(onnx.numpy_helper.from_array(ones, entry.name))
    graph.ClearField("value_info")
    for name in graph.node[-1].output:
        graph.output.add(name=name)
    domains = {node.domain: 1 for node in graph.node} | {"": opset}
    imports = [onnx.helper.make_opsetid(*entry) for entry in domains.items()]
    return load(onnx.helper.make_model(graph, opset_imports=imports)).graph


def assess_all(target: TargetLike, text: str, opset: int = 17, **options) -> list[Assessment]:
    checker = LegalityChecker(load_target(target), **options)
    return list(checker.assess_graph(graph_of(text, opset)).values())


def assess(target: TargetLike, text: str, opset: int = 17, **options) -> Assessment:
    """Of the last node."""
    return assess_all(target, text, opset, **options)[-1]
