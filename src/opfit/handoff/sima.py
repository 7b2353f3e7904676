"""SiMa.ai: a compile script, and for each stage a model in the form that the compiler reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opfit.handoff.forms import integers_only
from opfit.handoff.package import Instructions, Package, command
from opfit.ir.builder import rebuild
from opfit.ir.graph import Graph, Node, Origin, Value
from opfit.quantize.qdq.stage import QuantizedStage

_TEXT = """Compile in the environment of the SiMa.ai Model SDK.

The compiled model takes and gives tensors of rank 4 as NHWC, while the stages and reference/ have
them as NCHW. Transpose by (0, 2, 3, 1) on the way in, a host stage's outputs too, and by
(0, 3, 1, 2) on the way out, where the channels are padded to a multiple of 16."""
_OWN_RANGES = """This compiler measures its own ranges, so check its simulation against reference/.
With -t sima-3.0 the model carries opfit's."""
_ALL_BF16 = (
    "Compiler 2.1 documents no way to promote single layers, so stage {} is compiled wholly in "
    "bf16, which is slower than estimated. With -t sima-3.0 the other layers stay int8."
)
_MARKS = {"int8": "int8", "bf16": "bfloat16"}
_SCRIPT = '''"""Compiles one stage for Modalix: python3 compile.py stage-1"""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
from afe.apis import defines
from afe.apis.loaded_net import load_model
from afe.ir.node import node_is_tuple
from afe.ir.tensor_type import ScalarType
from afe.load.importers.general_importer import onnx_source

here = Path(__file__).parent
folder = here / sys.argv[1]
config = json.loads((folder / "stage.json").read_text("utf-8"))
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
elif config["precision"] == "w8a16":
    samples = None
    parameters = defines.QuantizationParams(
        calibration_method=defines.SkipCalibration(),
        activation_quantization_scheme=defines.bfloat16_scheme(),
        weight_quantization_scheme=defines.quantization_scheme(
            asymmetric=False, per_channel=True, bits=8
        ),
        per_token_quant=True,
    )
else:
    # The SDK wants samples even for a model that has its scales.
    files = sorted(folder.glob("calibration/*.npz"))
    if not files:
        sys.exit("There are no samples to quantize with. Run opfit fit again with --calibration.")
    samples = [dict(zip(shapes, map(channels_last, np.load(file).values()))) for file in files]
    parameters = defines.default_quantization

quantized = net.quantize(samples, parameters, model_name=folder.name)


def direct(layout):
    """Between the MLA and memory with no detour through the EV74, as the vendor advises."""
    return defines.TensorTessellateParameters(
        tile_shape=(0, 0, 0, 0), enable_mla=True, dram_layout=layout
    )


mla = quantized._net.nodes["MLA_0"]
last = mla.ir.nodes[mla.ir.output_node_name]
transfers = dict.fromkeys(mla.input_names, direct(defines.TensorDRAMLayout.HWC))
for result in last.input_node_names if node_is_tuple(last) else [last.name]:
    transfers[f"{result}_output"] = direct(defines.TensorDRAMLayout.HWC16)
quantized.compile(output_path=str(folder / "out"), tessellate_parameters=transfers)

# The compiler succeeds even if it leaves layers to the CPU. Only its archive shows that.
with tarfile.open(folder / "out" / f"{folder.name}_mpk.tar.gz") as archive:
    kinds = [Path(name).suffix for name in archive.getnames()]
if kinds.count(".elf") != 1 or ".so" in kinds:
    sys.exit(
        f"{folder.name} is not wholly on the MLA: its archive has {kinds.count('.elf')} .elf and "
        f"{kinds.count('.so')} .so files. The compiler's log names the nodes that it refused."
    )'''


def write(package: Package) -> Instructions:
    script, commands, warnings = package.write_lines("compile.py", [_SCRIPT]), [], []
    reads_scales = "qdq" in package.checker.target.handoff_features
    for index in package.accelerated:
        stage, here = package.stage(index), f"stage-{index}"
        for number, arrays in enumerate(package.stage_inputs(index, package.calibration)):
            np.savez(package.path(f"{here}/calibration/{number:03}.npz"), *arrays)
        graph, precision = stage.graph, package.checker.precision
        if reads_scales and stage.encodings and precision != "w8a16":
            graph = _annotated(stage, precision)
        elif {*stage.precisions.values()} - {precision}:
            precision = "bf16"
            warnings.append(_ALL_BF16.format(index))
        inputs = [
            {"name": name, "shape": x.shape, "type": x.dtype.name}
            for name, x in graph.inputs.items()
        ]
        config = {"model": package.model(index, graph), "precision": precision, "inputs": inputs}
        package.write_json(f"{here}/stage.json", config)
        commands.append(command("python3", script, here))
    is_int8 = package.checker.precision == "int8" and not warnings
    text = [_TEXT, *[_OWN_RANGES] * (is_int8 and not reads_scales)]
    return Instructions("\n\n".join(text), commands, warnings)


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
