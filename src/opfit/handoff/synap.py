"""Synaptics SyNAP: for each stage a model, in TFLite if it is quantized, and a metafile."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opfit.formats.onnx.save import PROTOBUF_LIMIT
from opfit.handoff.forms import with_batch, with_batches
from opfit.handoff.own_scales import Normalization, with_own_scales, without_frames
from opfit.handoff.package import Instructions, Package, command
from opfit.ir.graph import Graph, Namer, Node, Value
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.stage import QuantizedStage
from opfit.rewrites.base import Declined, require

_TEXT = """Convert with the SyNAP toolkit, in a path without blanks. With its Docker image, the
command is `synap convert`. Set SOC to your chip."""
_NPU_ONLY = """is model.tflite with its 16-bit convolutions in integers. The NPU runs those far
faster than floats, but LiteRT computes them wrongly: on a CPU, use model.tflite."""
_CHECKED_SAMPLES = 4
_BUNDLE_TYPES = ("float32", "float16", "int32", "int16", "int8", "uint8")


class _Handed(NamedTuple):
    path: str
    inputs: dict[str, tuple[int, ...]]
    channels_last: Sequence[str] = ()
    warning: str | None = None


def write(package: Package) -> Instructions:
    commands, text, warnings = [f': "${{SOC:={package.checker.device or "SL1680"}}}"'], [_TEXT], []
    for index in package.accelerated:
        stage, here = _with_bare_inputs(package.stage(index)), f"stage-{index}"
        stage, frames = with_own_scales(stage), dict[str, Normalization]()
        if any(not encoding.is_float for encoding in stage.encodings.values()):
            handed = _quantized_model(package, index, stage)
        else:
            commands.append("# This stage is not quantized, so the toolkit keeps it in float16.")
            graph, frames = without_frames(stage.graph)
            handed = _onnx_model(package, index, graph)
        inputs = [{"name": name, "shape": shape} for name, shape in handed.inputs.items()]
        given, whole = package.stages[index].graph, package.stages[index].whole
        for entry, name, (bare, x) in zip(inputs, given.inputs, stage.graph.inputs.items()):
            if package.images and name in whole.inputs:
                codes = stage.encodings.get(x) if given.inputs[name].dtype.kind != "f" else None
                warnings.append(_add_preprocessing(entry, package, handed, codes))
            if bare in frames:
                entry |= _preprocessing_layer(frames[bare])
        outputs = [{"dequantize": y.dtype.kind == "f"} for y in given.outputs.values()]
        meta = {"delegate": "npu", "inputs": inputs, "outputs": outputs}
        metafile = package.write_lines(f"{here}/meta.yaml", _yaml(meta))
        commands.append(_convert(handed.path, metafile, f"{here}/out"))
        warnings.append(handed.warning)
        if handed.path.endswith("npu.tflite"):
            text.append(f"{handed.path} {_NPU_ONLY}")
        if turned := ", ".join(f"`{name}`" for name in handed.channels_last):
            text.append(f"In {handed.path} these are NHWC, while the stage has NCHW: {turned}.")
    if _can_be_bundled(package):
        commands += [
            "",
            "# Or all stages as one bundle, in float16:",
            f"# {_write_joined(package)}",
        ]
    return Instructions("\n\n".join(text), commands, [*filter(None, warnings)])


def _convert(model: str, metafile: str, folder: str) -> str:
    words = ("synap_convert", "--model", model, "--meta", metafile, "--out-dir", folder)
    return command(*words) + ' --target "$SOC"'


def _with_bare_inputs(stage: QuantizedStage) -> QuantizedStage:
    """The importer respells other names, and the toolkit then misses those of the metafile."""
    graph = stage.graph
    unique = Namer(name for name in graph.names.values() if _bare(name) == name)
    inputs = {k if _bare(k) == k else unique(_bare(k)): x for k, x in graph.inputs.items()}
    if inputs.keys() == graph.inputs.keys():
        return stage
    return replace(stage, graph=Graph(inputs, graph.outputs, graph.domains))


def _bare(name: str) -> str:
    return re.sub(r"[^\w.]", "_", name.lstrip("/")) or "input"


def _onnx_model(package: Package, index: int, graph: Graph) -> _Handed:
    graph, written = with_batches(graph), package.stages[index].graph.inputs
    shapes = {name: x.shape for name, x in graph.inputs.items()}
    if shapes == {name: x.shape for name, x in written.items()}:
        return _Handed(package.model(index, graph), shapes)
    return _Handed(package.save(f"stage-{index}/model.onnx", graph), shapes)


def _quantized_model(package: Package, index: int, stage: QuantizedStage) -> _Handed:
    try:
        return _tflite_model(package, index, stage)
    except Declined as cause:
        warning = (
            f"Stage {index} goes to SyNAP as ONNX with QDQ pairs, which its manual does not "
            f"promise to read. As TFLite, {cause}."
        )
        whole = _with_bare_inputs(package.stage(index))  # With its own quantizers as they were.
        graph = whole.with_rounding()[0] if package.quantized else whole.graph
        return _onnx_model(package, index, graph)._replace(warning=warning)


def _tflite_model(package: Package, index: int, stage: QuantizedStage) -> _Handed:
    # Late: the schema is slow to import, and a float stage needs none of this.
    from opfit.formats.tflite.model import serialize
    from opfit.handoff.tflite.checking import departure
    from opfit.handoff.tflite.stage import to_tflite
    from opfit.runtime import litert
    from opfit.verify.probes import plain_probes
    from opfit.verify.unrounded import unrounded

    assert package.checker.scheme
    model, channels_last = to_tflite(stage, package.checker.scheme)
    require(model.data_bytes < PROTOBUF_LIMIT, "it would be over 2 GB")
    path, warning = package.path(name := f"stage-{index}/model.tflite"), None
    path.write_bytes(serialize(model))
    if litert.is_installed():
        borders = [*stage.graph.inputs, *stage.graph.outputs]
        turned = [place for place, border in enumerate(borders) if border in channels_last]
        graph, file = package.stages[index].graph, package.files[index]
        # A model that came quantized is its own twin, and has no samples.
        files = (
            (file, package.quantized.files[index])
            if package.quantized
            else (unrounded(graph), file)
        )
        feeds = package.calibration or plain_probes(package.stages[index].whole)
        samples = package.stage_inputs(index, feeds[:_CHECKED_SAMPLES])
        if fault := departure(path, turned, graph, files, samples):
            path.unlink()
            raise Declined(fault)
    else:
        warning = f"vendor/{name} was not checked. {litert.INSTALL}"
    if any(node.op == "Conv" and kind == "int16" for node, kind in stage.precisions.items()):
        faster = to_tflite(stage, package.checker.scheme, npu_only=True).model
        package.path(name := f"stage-{index}/npu.tflite").write_bytes(serialize(faster))
    return _Handed(name, {x.name: x.shape for x in model.inputs}, channels_last, warning)


def _add_preprocessing(
    entry: dict[str, Any], package: Package, handed: _Handed, codes: Encoding | None
) -> str | None:
    """The board's library applies these to an application's pixels. Warns where it cannot."""
    images = package.images
    assert images
    (declared,) = (x for x in package.stages[0].whole.inputs.values() if not x.constant)
    means, scales = [*map(float, images.mean)], set(images.scale_for(declared.dtype))
    # The toolkit looks for the channels where the model's format has them.
    channels = entry["shape"][3 if handed.path.endswith(".tflite") else 1 :][:1]
    is_image = len(entry["shape"]) == 4 and len(means) in (1, *channels)
    entry["format"] = f"{images.channels} keep_proportions={int(images.resize != 'stretch')}"
    if len(scales) > 1 or not all(scales) or not is_image:
        return (
            "SyNAP cannot apply this image mean and scale, as it has one scale for all channels of "
            "an image. Your application must normalize the pixels, and assign floats."
        )
    scale = scales.pop()
    if codes:  # The options give codes. The library wants real numbers, and quantizes them itself.
        means = [mean + codes.zero_point.item() / scale for mean in means]
        scale *= codes.scale.item()
    entry |= {"means": means if len(means) > 1 else means[0], "scale": 1 / scale}
    if images.resize == "crop":
        return "SyNAP pads a picture that it resizes. Your application must crop it first."
    return None


def _preprocessing_layer(frame: Normalization) -> dict[str, Any]:
    """The toolkit has a layer of its own for a raw frame."""
    kind = "rgb" if len(frame.mean) == 3 else "gray"
    return {"means": frame.mean, "scale": 1 / frame.scale, "preprocess": {"type": kind}}


def _can_be_bundled(package: Package) -> bool:
    """The toolkit's splitter has few types, and cannot give a border a batch axis."""
    whole, on_host = package.stages[0].whole, package.on_host
    if not on_host or not all(whole.consumers[x] for x in whole.inputs.values()):
        return False
    crossings = list(_crossings(whole, on_host))
    borders = (*(x for x, _ in crossings), *whole.outputs.values())
    return all(x.static and x.dtype.name in _BUNDLE_TYPES for x in borders) and all(
        reader in on_host or with_batch(x.shape) == x.shape for x, reader in crossings
    )


def _crossings(graph: Graph, on_host: Collection[Node]) -> Iterator[tuple[Value, Node]]:
    """The tensors that enter the splitter's parts, each with its reader.

    It makes parts of its own: each takes every node of its device that can run by then. The first
    is on the device of the starting node whose position, as a string, sorts last.
    """
    starts = {
        str(place): node
        for place, node in enumerate(graph.nodes)
        if not any(x.producer for x in node.operands)
    }
    first, parts = starts[max(starts)] in on_host, dict[Node | None, int]()
    for node in graph.nodes:
        earliest = max((parts[x.producer] for x in node.operands if x.producer), default=0)
        parts[node] = earliest + (earliest + first + (node in on_host)) % 2
        computed = (x for x in node.operands if x.producer or not x.constant)
        yield from ((x, node) for x in computed if parts.get(x.producer) != parts[node])


def _write_joined(package: Package) -> str:
    """The toolkit knows a node by its position in the file, where Identity nodes come last."""
    whole, on_host = package.stages[0].whole, package.on_host
    model, _ = package.joined_model(whole, on_host)
    renamed = [y.producer for name, y in whole.outputs.items() if whole.names[y] != name]
    listed = enumerate([*whole.nodes, *renamed])
    delegates = {str(place): "cpu" for place, node in listed if node is None or node in on_host}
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
