"""Qualcomm SNPE: quantization overrides, raw inputs and their lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opfit.handoff.package import Feeds, Instructions, Package, command
from opfit.ir.graph import FLOAT32, Graph
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.stage import QuantizedStage

_TEXT = """Convert and quantize with the tools of the Qualcomm AI Runtime SDK.
Set SOC to your chip. Without --preserve_io the converter would make inputs and outputs NHWC, which
the raw files here are not."""


def write(package: Package) -> Instructions:
    commands = [': "${SOC:=sm8650}"']
    for index in package.accelerated:
        commands += ["", *_write_stage(package, index)]
    return Instructions(_TEXT, commands)


def _write_stage(package: Package, index: int) -> list[str]:
    stage, here = package.stage(index), f"stage-{index}"
    container = f"{here}/model.dlc"
    convert = ["snpe-onnx-to-dlc", "-i", package.model(index, stage.graph), "-o", container]
    quantize = []
    if any(not encoding.is_float for encoding in stage.encodings.values()):
        convert += ["--quantization_overrides"]
        convert += [package.write_json(f"{here}/overrides.json", overrides(stage))]
        inputs = _input_list(package, index, stage.graph, "calibration", package.calibration)
        quantize = ["snpe-dlc-quantize", "--input_dlc", container, "--input_list", inputs]
        quantize += ["--output_dlc", container := f"{here}/quantized.dlc", "--override_params"]
        quantize += ["--use_per_channel_quantization", "--bias_bitwidth", "32"]
        quantize += ["--act_bitwidth", "16"] * (package.checker.precision == "a16")
    prepare = [
        "snpe-dlc-graph-prepare",
        "--input_dlc",
        container,
        "--output_dlc",
        f"{here}/htp.dlc",
    ]
    prepare += [f"--set_output_tensors={','.join(stage.graph.outputs)}"]
    commands = [
        command("mkdir", "-p", here),
        command(*convert, "--preserve_io", "layout"),
        *([command(*quantize)] if quantize else []),
        command(*prepare) + ' --htp_socs "$SOC"',
    ]
    if package.reference is not None:
        inputs = _input_list(package, index, stage.graph, "reference", [package.reference])
        run = [
            "snpe-net-run",
            "--container",
            f"{here}/htp.dlc",
            "--input_list",
            inputs,
            "--use_dsp",
        ]
        commands += ["# Then, on the device:", f"# {command(*run)}"]
    return commands


def _input_list(
    package: Package, index: int, graph: Graph, kind: str, samples: Sequence[Feeds]
) -> str:
    lines = ["%" + " ".join(graph.outputs)]
    for number, arrays in enumerate(package.stage_inputs(index, samples)):
        entries = []
        for position, (name, array) in enumerate(zip(graph.inputs, arrays)):
            file = f"stage-{index}/{kind}/{number:03}-{position}.raw"
            array.astype(FLOAT32).tofile(package.path(file))  # The tools read integers so too.
            entries.append(f"{name}:={file}" if len(arrays) > 1 else file)
        lines.append(" ".join(entries))
    return package.write_lines(
        f"stage-{index}/{kind}.txt", lines if kind == "reference" else lines[1:]
    )


def overrides(stage: QuantizedStage) -> dict[str, Any]:
    """Every rounded tensor, since the tools would calibrate any other one afresh."""
    found: dict[str, Any] = {"activation_encodings": {}, "param_encodings": {}}
    for value, encoding in stage.encodings.items():
        section = "param_encodings" if value.constant else "activation_encodings"
        found[section][stage.graph.names[value]] = _records(encoding)
    return found


def _records(encoding: Encoding) -> list[dict[str, Any]]:
    bits = 8 * encoding.dtype.itemsize
    if encoding.is_float:
        return [{"bitwidth": bits, "dtype": "float"}]
    is_symmetric = encoding.dtype.kind == "i" and not encoding.zero_point.any()
    columns = (np.ravel(column).tolist() for column in (encoding.scale, *encoding.steps))
    return [
        {
            "bitwidth": bits,
            "dtype": "int",
            "is_symmetric": str(is_symmetric),
            "min": low * scale,
            "max": high * scale,
            "scale": scale,
            "offset": low,
        }
        for scale, low, high in zip(*columns)
    ]
