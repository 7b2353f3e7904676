"""Qualcomm SNPE: quantization overrides, raw inputs and their lists."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opfit.handoff.forms import unbatched, with_batch, with_batches
from opfit.handoff.package import Feeds, Instructions, Package, command
from opfit.ir.graph import FLOAT32, Graph
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.stage import QuantizedStage

_TEXT = """Convert and quantize with the tools of the Qualcomm AI Runtime SDK: `next.sh` calls the
snpe- ones, and `qairt.sh` the newer qairt- ones. Either keeps the model's layout for inputs and
outputs, as the raw files here have it."""
_CHECKING = """Afterwards `snpe-dlc-info -i stage-N/quantized.dlc` lists the encodings. They should
be those of overrides.json."""


class _Files(NamedTuple):
    """Of one stage. The last two are None if it is not quantized."""

    here: str
    model: str
    outputs: Sequence[str]
    reference: str | None
    overrides: str | None = None
    calibration: str | None = None
    has_rows: bool = False
    """Some matrix has a scale for each row."""


def write(package: Package) -> Instructions:
    stages = [_write_stage(package, index) for index in package.accelerated]
    head = [f': "${{SOC:={(package.checker.device or "sm8650").lower()}}}"'] * _is_for_htp(package)
    classic, newer = (
        [*head, *(line for files in stages for line in ("", *_commands(package, files, is_qairt)))]
        for is_qairt in (False, True)
    )
    package.write_script("qairt.sh", newer)
    text = [_TEXT + " Set SOC to your chip." * bool(head), *[_CHECKING] * bool(stages[0].overrides)]
    return Instructions("\n\n".join(text), classic)


def _is_for_htp(package: Package) -> bool:
    return "htp" in package.checker.target.handoff_features


def _write_stage(package: Package, index: int) -> _Files:
    stage, here = package.stage(index), f"stage-{index}"
    graph, reference = stage.graph, None
    if package.reference is not None:
        reference = _input_list(package, index, graph, "reference", [package.reference])
    if all(encoding.is_float for encoding in stage.encodings.values()):
        return _Files(here, package.model(index, graph), [*graph.outputs], reference)
    products = (node for node in graph.nodes if node.op in ("Gemm", "MatMul"))
    weights = (stage.encodings.get(node.operands[1]) for node in products)
    return _Files(
        here=here,
        model=package.model(index, with_batches(graph)),  # The quantizers want a batch of 1.
        outputs=[*graph.outputs],
        reference=reference,
        overrides=package.write_json(f"{here}/overrides.json", overrides(stage)),
        calibration=_input_list(package, index, graph, "calibration", package.calibration),
        has_rows=any(each and each.axis is not None for each in weights),
    )


def _commands(package: Package, files: _Files, is_qairt: bool) -> Iterator[str]:
    here, precision = files.here, package.checker.precision
    container = f"{here}/model.dlc"
    overriding = ["--quantization_overrides", files.overrides] if files.overrides else []
    yield command("mkdir", "-p", here)
    if is_qairt:
        paths = "--input_network", files.model, "--output_path", container
        yield command("qairt-converter", *paths, *overriding)
    else:
        paths = "-i", files.model, "-o", container
        yield command("snpe-onnx-to-dlc", *paths, *overriding, "--preserve_io", "layout")
    if files.calibration:
        words = ["qairt-quantizer" if is_qairt else "snpe-dlc-quantize", "--input_dlc", container]
        words += ["--input_list", files.calibration]
        words += ["--output_dlc", container := f"{here}/quantized.dlc"]
        words += ["--override_params"] * (not is_qairt)
        words += ["--use_per_channel_quantization", "--bias_bitwidth", "32"]
        words += ["--use_per_row_quantization", "--enable_per_row_quantized_bias"] * files.has_rows
        yield command(*words, *["--act_bitwidth", "16"] * (precision == "a16"))
    if _is_for_htp(package):
        words = ["snpe-dlc-graph-prepare", "--input_dlc", container]
        words += ["--output_dlc", container := f"{here}/htp.dlc"]
        yield (
            command(*words, f"--set_output_tensors={','.join(files.outputs)}")
            + ' --htp_socs "$SOC"'
        )
    if files.reference:
        words = ["snpe-net-run", "--container", container, "--input_list", files.reference]
        yield "# Then, on the device:"
        yield f"# {command(*words, *_runtime(package))}"


def _runtime(package: Package) -> list[str]:
    if _is_for_htp(package):
        return ["--use_dsp"]
    if package.checker.precision == "fp32":
        return []  # The CPU, which alone computes in float32.
    # The converter takes operators that the NPU does not.
    return ["--use_dsp", "--enable_cpu_fallback"]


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
    graph, activations, parameters = stage.graph, dict[str, Any](), dict[str, Any]()
    for value, encoding in stage.encodings.items():
        name, records, maker = graph.names[value], _records(encoding), value.producer
        (parameters if value.constant else activations)[name] = records
        if name in graph.inputs and with_batch(value.shape) != value.shape:
            activations[unbatched(name)] = records
        if maker and maker.op in ("Relu", "Clip") and maker.x not in stage.encodings:
            # A tool that does not fuse the two would give the inner tensor its default width.
            activations[graph.names[maker.x]] = records
    return {"version": "0.6.1", "activation_encodings": activations, "param_encodings": parameters}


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
