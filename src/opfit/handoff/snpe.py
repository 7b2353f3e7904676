"""Qualcomm SNPE: quantization overrides, raw inputs and their lists."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opfit.handoff.forms import unbatched, with_batch, with_batches
from opfit.handoff.own_scales import with_own_scales
from opfit.handoff.package import Feeds, Instructions, Package, command
from opfit.handoff.scripts import CMD, SH, Sh, Variable
from opfit.ir.graph import FLOAT32
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.stage import QuantizedStage
from opfit.verify.probes import plain_probes

_TEXT = """Convert and quantize with the tools of the Qualcomm AI Runtime SDK: `next.sh` calls the
snpe- ones, and `qairt.sh` the newer qairt- ones. Either keeps the model's layout for inputs and
outputs, as the raw files here have it."""
_ON_WINDOWS = """On Windows, activate the SDK's Python, run its `envsetup.ps1`, and then
`.\\next.cmd` or `.\\qairt.cmd`."""
_SOC = Variable("SOC")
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
    package.write_script("qairt.sh", _script(package, stages, SH, is_qairt=True))
    package.write_script("qairt.cmd", _script(package, stages, CMD, is_qairt=True), CMD)
    package.write_script("next.cmd", _script(package, stages, CMD, is_qairt=False), CMD)
    text = [_TEXT + " Set SOC to your chip." * _is_for_htp(package), _ON_WINDOWS]
    text += [_CHECKING] * bool(stages[0].overrides)
    return Instructions("\n\n".join(text), _script(package, stages, SH, is_qairt=False))


def _script(package: Package, stages: Sequence[_Files], shell: Sh, is_qairt: bool) -> list[str]:
    chip = (package.checker.device or "sm8650").lower()
    lines = [shell.default(_SOC, chip)] * _is_for_htp(package)
    for files in stages:
        lines += ["", *_commands(package, files, shell, is_qairt)]
    return lines


def _is_for_htp(package: Package) -> bool:
    return "htp" in package.checker.target.handoff_features


def _write_stage(package: Package, index: int) -> _Files:
    stage, here = with_own_scales(package.stage(index)), f"stage-{index}"
    graph, reference = stage.graph, None
    if package.reference is not None:
        reference = _input_list(package, index, stage, "reference", [package.reference])
    if all(encoding.is_float for encoding in stage.encodings.values()):
        return _Files(here, package.model(index, graph), [*graph.outputs], reference)
    # The tools want samples even where, as in a model that came quantized, all is overridden.
    samples = package.calibration or plain_probes(package.stages[index].whole, 1)
    products = (node for node in graph.nodes if node.op in ("Gemm", "MatMul"))
    weights = (stage.encodings.get(node.operands[1]) for node in products)
    return _Files(
        here=here,
        model=package.save(f"{here}/model.onnx", with_batches(graph)),  # The tools want a batch.
        outputs=[*graph.outputs],
        reference=reference,
        overrides=package.write_json(f"{here}/overrides.json", overrides(stage)),
        calibration=_input_list(package, index, stage, "calibration", samples),
        has_rows=any(each and each.axis is not None for each in weights),
    )


def _commands(package: Package, files: _Files, shell: Sh, is_qairt: bool) -> Iterator[str]:
    here, scheme = files.here, package.checker.scheme
    container = f"{here}/model.dlc"
    overriding = ["--quantization_overrides", files.overrides] if files.overrides else []
    yield shell.make_folder(here)
    if is_qairt:
        paths = "--input_network", files.model, "--output_path", container
        yield from shell.run_python("qairt-converter", *paths, *overriding)
    else:
        paths = "-i", files.model, "-o", container
        yield from shell.run_python(
            "snpe-onnx-to-dlc", *paths, *overriding, "--preserve_io", "layout"
        )
    if files.calibration and scheme:
        words = ["--input_dlc", container, "--input_list", files.calibration]
        words += ["--output_dlc", container := f"{here}/quantized.dlc"]
        words += ["--override_params"] * (not is_qairt)
        words += ["--use_per_channel_quantization", "--bias_bitwidth", "32"]
        words += ["--use_per_row_quantization", "--enable_per_row_quantized_bias"] * files.has_rows
        words += ["--act_bitwidth", "16"] * (scheme.activations.bits == 16)
        words += ["--weights_bitwidth", "4"] * (scheme.weights.bits == 4)
        if is_qairt:
            yield from shell.run_python("qairt-quantizer", *words)
        else:  # snpe-dlc-quantize is a shell script around the program that Windows has.
            yield shell.run("snpe-dlc-quant" if shell is CMD else "snpe-dlc-quantize", *words)
    if _is_for_htp(package):
        words = ["--input_dlc", container, "--output_dlc", container := f"{here}/htp.dlc"]
        words += [f"--set_output_tensors={','.join(files.outputs)}"]
        yield shell.run("snpe-dlc-graph-prepare", *words, "--htp_socs", _SOC)
    if files.reference:
        words = ["snpe-net-run", "--container", container, "--input_list", files.reference]
        yield shell.comment("Then, on the device:")
        yield shell.comment(command(*words, *_runtime(package)))


def _runtime(package: Package) -> list[str]:
    if _is_for_htp(package):
        return ["--use_dsp"]
    if package.checker.precision == "fp32":
        return []  # The CPU, which alone computes in float32.
    # The converter takes operators that the NPU does not.
    return ["--use_dsp", "--enable_cpu_fallback"]


def _input_list(
    package: Package, index: int, stage: QuantizedStage, kind: str, samples: Sequence[Feeds]
) -> str:
    graph = stage.graph
    lines = ["%" + " ".join(graph.outputs)]
    for number, arrays in enumerate(package.stage_inputs(index, samples)):
        entries = []
        for position, (name, array) in enumerate(zip(graph.inputs, arrays)):
            file = f"stage-{index}/{kind}/{number:03}-{position}.raw"
            if array.dtype.kind != "f" and (codes := stage.encodings.get(graph.inputs[name])):
                array = (array.astype(np.int64) - codes.zero_point) * codes.scale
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
    if encoding.is_float:
        return [{"bitwidth": encoding.bits, "dtype": "float"}]
    is_symmetric = encoding.is_signed and not encoding.zero_point.any()
    columns = (np.ravel(column).tolist() for column in (encoding.scale, *encoding.steps))
    return [
        {
            "bitwidth": encoding.bits,
            "dtype": "int",
            "is_symmetric": str(is_symmetric),
            "min": low * scale,
            "max": high * scale,
            "scale": scale,
            "offset": low,
        }
        for scale, low, high in zip(*columns)
    ]
