"""SiMa.ai: a compile script, and for each stage a QDQ model with its precisions marked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opfit.handoff.forms import integers_only
from opfit.handoff.package import Instructions, Package, command
from opfit.ir.builder import rebuild
from opfit.ir.graph import Graph, Node, Origin, Value
from opfit.quantize.qdq.stage import QuantizedStage

_TEXT = "Compile in the environment of the SiMa.ai Model SDK."
_MARKS = {"int8": "int8", "bf16": "bfloat16"}
_SCRIPT = '''"""Compiles one stage for Modalix: python3 compile.py stage-1"""

import json
import sys
from pathlib import Path

import numpy as np
from afe.apis import defines
from afe.apis.loaded_net import load_model
from afe.ir.tensor_type import ScalarType
from afe.load.importers.general_importer import onnx_source

here = Path(__file__).parent
folder = here / sys.argv[1]
config = json.loads((folder / "stage.json").read_text())
shapes = {x["name"]: tuple(x["shape"]) for x in config["inputs"]}
types = {x["name"]: getattr(ScalarType, x["type"]) for x in config["inputs"]}
source = onnx_source(str(here / config["model"]), shapes, types)
net = load_model(source, target=defines.gen2_target)


def channels_last(x):
    """The SDK imports NCHW models, but takes their data as NHWC."""
    return np.moveaxis(x, 1, -1) if x.ndim >= 4 else x


if config["precision"] == "bf16":
    samples = None
    parameters = defines.QuantizationParams(
        calibration_method=defines.SkipCalibration(),
        activation_quantization_scheme=defines.bfloat16_scheme(),
        weight_quantization_scheme=defines.bfloat16_scheme(),
    )
else:
    # The scales in the model are kept, but the SDK wants samples all the same.
    files = sorted(folder.glob("calibration/*.npz"))
    if not files:
        sys.exit("There are no samples to quantize with. Run opfit fit again with --calibration.")
    samples = [dict(zip(shapes, map(channels_last, np.load(file).values()))) for file in files]
    parameters = defines.default_quantization

quantized = net.quantize(samples, parameters, model_name=folder.name)
quantized.compile(output_path=str(folder / "out"))'''


def write(package: Package) -> Instructions:
    script, precision = package.write_lines("compile.py", [_SCRIPT]), package.checker.precision
    commands = []
    for index in package.accelerated:
        stage, here = package.stage(index), f"stage-{index}"
        for number, arrays in enumerate(package.stage_inputs(index, package.calibration)):
            np.savez(package.path(f"{here}/calibration/{number:03}.npz"), *arrays)
        graph = _annotated(stage, precision) if stage.encodings else stage.graph
        inputs = [
            {"name": name, "shape": x.shape, "type": x.dtype.name}
            for name, x in graph.inputs.items()
        ]
        config = {"model": package.model(index, graph), "precision": precision, "inputs": inputs}
        package.write_json(f"{here}/stage.json", config)
        commands.append(command("python3", script, here))
    return Instructions(_TEXT, commands)


def _annotated(stage: QuantizedStage, base: str) -> Graph:
    """A mark holds for what follows it too, so the first layers after raised ones get one back."""
    integers = integers_only(stage)
    # The SDK derives a bias's scale itself.
    narrow = {value: e for value, e in integers.encodings.items() if e.dtype.itemsize == 1}
    graph, precisions = replace(integers, encodings=narrow).with_rounding()
    marks, follows_raised = {}, set[Value]()
    for node, rounded in zip(stage.graph.nodes, precisions):
        is_raised = precisions[rounded] != base
        if is_raised or follows_raised.intersection(node.inputs):
            ends_layer = node.y in stage.encodings
            if ends_layer:
                marks[rounded] = _MARKS.get(precisions[rounded], precisions[rounded])
            if is_raised or not ends_layer:
                follows_raised.update(node.outputs)

    def annotate(old: Node, node: Node) -> Sequence[Value] | None:
        if old not in marks:
            return None
        copy, origin = node.with_inputs(node.inputs), Origin((f"{node.name}/AnnotatePrecision",))
        marked = [y.twin() for y in copy.outputs]
        for y, result in zip(copy.outputs, marked):
            y.name += "/unannotated"
            Node("ai.sima::AnnotatePrecision", [y], {"precision": marks[old]}, [result], origin)
        return marked

    return rebuild(graph, annotate)
