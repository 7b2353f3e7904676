"""From the table in operators.toml to a model with inputs."""

from __future__ import annotations

import tomllib
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import onnx

from opfit.formats.onnx.load import load
from opfit.ir.graph import Array
from opfit.ir.schemas import BROADCASTING, GLOBAL_POOLS, REDUCTIONS, UNARY
from opfit.ir.serialize import lowest_opset, to_proto
from opfit.ir.types import value_of_type
from opfit.targets.schema import Target

_TABLE_OPSET = 24
_RUNTIME_DOMAIN = "com.microsoft"
_RANGES = {"p": (0.25, 2), "x": (-8, 8)}
_TENSOR = "float[1,4,8,8]"


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    graph: str = ""
    """Empty where there is nothing to compute."""
    opset: int = 0
    note: str = ""


@cache
def _recipes() -> dict[str, Recipe]:
    graphs = {
        **{op: f"{{ y = {op}(x) }}" for op in UNARY | GLOBAL_POOLS | {"Flatten"}},
        **{op: f"({_TENSOR} a, {_TENSOR} b) {{ y = {op}(a, b) }}" for op in BROADCASTING},
        **{op: f"<int64[2] axes = {{2,3}}> {{ y = {op}(x, axes) }}" for op in REDUCTIONS},
    }
    text = Path(__file__).with_name("operators.toml").read_text(encoding="utf-8")
    entries = graphs | msgspec.convert(tomllib.loads(text), dict[str, str | Recipe])
    return {name: Recipe(e) if isinstance(e, str) else e for name, e in entries.items()}


def recipe_for(target: Target, key: str) -> Recipe:
    """The example for one of a target's operators."""
    operator, ops = target.ops[key], target.onnx_names(key)
    names = [
        *(f"{key} in {rule.equals}" for rule in operator.require if rule.property == "idiom"),
        *([key] if key not in ops else []),
        *(idiom for idiom in operator.idioms if idiom not in ops),
        *ops,
    ]
    found = (_recipes()[name] for name in names if name in _recipes())
    return next(found, Recipe(note="opfit has no example of this operator."))


def build(recipe: Recipe, target: Target) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model, and inputs for it. The same recipe always gives the same numbers."""
    model, random = _parse(recipe), np.random.default_rng(0)
    graph = model.graph
    feeds = {entry.name: _random(entry, random) for entry in graph.input}
    for entry in graph.value_info:
        graph.initializer.append(onnx.numpy_helper.from_array(_random(entry, random), entry.name))
    graph.ClearField("value_info")
    read = {name for node in graph.node for name in node.input}
    for name in (name for node in graph.node for name in node.output):
        if name not in read or name.startswith("out_"):
            graph.output.add(name=name)
    if recipe.opset:
        return onnx.shape_inference.infer_shapes(model), feeds
    loaded = load(model).graph
    return to_proto(loaded, lowest_opset(loaded, target.opset), target.ir_version), feeds


def _parse(recipe: Recipe) -> onnx.ModelProto:
    text = recipe.graph if recipe.graph.startswith("(") else f"({_TENSOR} x) {recipe.graph}"
    inputs, _, body = text.partition(")")
    imports = [onnx.helper.make_opsetid("", recipe.opset or _TABLE_OPSET)]
    # From IR version 4 on, weights need not be listed as inputs.
    ir_version = max(4, onnx.helper.find_min_ir_version_for(imports))
    if _RUNTIME_DOMAIN in body:
        imports.append(onnx.helper.make_opsetid(_RUNTIME_DOMAIN, 1))
    graph = onnx.parser.parse_graph(f"example {inputs}) => () {body}")
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=ir_version)


def _random(entry: onnx.ValueInfoProto, random: np.random.Generator) -> Array:
    value = value_of_type(entry.type)
    if value.dtype.kind != "f":
        choices = 2 if value.dtype.kind == "b" else 4
        return np.asarray(random.integers(choices, size=value.shape), value.dtype)
    low, high = _RANGES.get(entry.name[0], (-1, 1))
    return np.asarray(random.uniform(low, high, value.shape), value.dtype)
