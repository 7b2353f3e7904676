"""Synaptics SyNAP: a conversion metafile and a data set for each stage."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from opfit.handoff.package import Instructions, Package, command
from opfit.ir.serialize import node_names
from opfit.ir.views import view_of
from opfit.quantize.qdq.stage import QuantizedStage

_TEXT = """Convert with the SyNAP toolkit, in a path without blanks. With its Docker image, the
command is `synap convert`. Set SOC to your chip. The toolkit measures its own ranges."""
# By precision: the toolkit's data type and scheme.
_TYPES = {
    "uint8": ("uint8", "asymmetric_affine"),
    "int8": ("int8", "perchannel_symmetric_affine"),
    "int16": ("int16", "dynamic_fixed_point"),
    "fp16": ("float16", "default"),
}


def write(package: Package) -> Instructions:
    commands = [': "${SOC:=SL1680}"']
    for index in package.accelerated:
        stage, here = package.stage(index), f"stage-{index}"
        meta: dict[str, Any] = {
            "delegate": "npu",
            "inputs": [{"name": name, "shape": x.shape} for name, x in stage.graph.inputs.items()],
            "outputs": [{"dequantize": y.dtype.kind == "f"} for y in stage.graph.outputs.values()],
        }
        if any(not encoding.is_float for encoding in stage.encodings.values()):
            meta["quantization"] = _quantization(package, index, stage)
        else:
            commands.append("# With no data set, the toolkit keeps this stage in float16.")
        metafile = package.write_lines(f"{here}/meta.yaml", _yaml(meta))
        commands.append(_convert(package.model(index, stage.graph), metafile, f"{here}/out"))
    if len(package.accelerated) < len(package.stages):
        commands += [
            "",
            "# Or all stages as one bundle, in float16:",
            f"# {_write_joined(package)}",
        ]
    return Instructions(_TEXT, commands)


def _convert(model: str, metafile: str, folder: str) -> str:
    words = ("synap_convert", "--model", model, "--meta", metafile, "--out-dir", folder)
    return command(*words) + ' --target "$SOC"'


def _quantization(package: Package, index: int, stage: QuantizedStage) -> dict[str, Any]:
    for number, arrays in enumerate(package.stage_inputs(index, package.calibration)):
        for position, (value, array) in enumerate(zip(stage.graph.inputs.values(), arrays)):
            encoding = stage.encodings.get(value)
            if (
                encoding and not encoding.is_float
            ):  # Or a mask's fill would set the toolkit's range.
                array = array.clip(*(end * encoding.scale for end in encoding.steps)).astype(
                    array.dtype
                )
            np.save(package.path(f"stage-{index}/dataset/{position}/{number:03}.npy"), array)
    base, names = package.checker.precision, node_names(stage.graph)
    data_type, scheme = _TYPES.get(base, (base, "default"))
    # The toolkit drops or merges views, and stops at a name that it no longer has.
    raised = {
        names[node]: _TYPES.get(precision, (precision,))[0]
        for node, precision in stage.precisions.items()
        if precision != base and not view_of(node)
    }
    return {
        "data_type": {"*": data_type, **raised} if raised else data_type,
        "scheme": scheme,
        "dataset": [f"dataset/{position}/*.npy" for position in range(len(stage.graph.inputs))],
    }


def _write_joined(package: Package) -> str:
    model, on_host = package.joined_model(package.stages[0].whole, package.on_host)
    delegates = dict.fromkeys(on_host, "cpu")
    metafile = package.write_lines("joined.yaml", _yaml({"delegate": {"*": "npu", **delegates}}))
    return _convert(model, metafile, "out")


def _yaml(mapping: dict[str, Any], indent: str = "") -> list[str]:
    """Mappings as blocks. All else is written as JSON, which is YAML and quotes every string."""
    lines = []
    for key, value in mapping.items():
        head = f"{indent}{json.dumps(key) if indent else key}:"
        if isinstance(value, dict):
            lines += [head, *_yaml(value, indent + "  ")]
        else:
            lines.append(f"{head} {json.dumps(value)}")
    return lines
