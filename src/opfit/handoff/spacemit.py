"""SpacemiT: the whole model in one file, in xslim's form, and the provider's options."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opfit.handoff.forms import in_float16, integers_only
from opfit.handoff.package import Instructions, Package, command
from opfit.ir.builder import rebuild
from opfit.ir.graph import Graph, Node, Value
from opfit.partition.stages import joined
from opfit.quantize.qdq.imported import encoding_of
from opfit.quantize.qdq.stage import QuantizedStage

_TEXT = "Copy the whole folder to the board. provider.json names the model and its options."
_ONE_SAMPLE_DB = 7  # How much worse than the rest a single sample may fare.
_FLOAT_DB = 30  # The provider may compute in fp16.
_SCRIPT = '''"""Runs the model on a SpacemiT board, and compares its outputs with opfit's."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import spacemit_ort  # noqa: F401  (registers the provider)

here = Path(__file__).parent
config = json.loads((here / "provider.json").read_text("utf-8"))
session = onnxruntime.InferenceSession(
    str(here / config["model"]),
    providers=["SpaceMITExecutionProvider"],
    provider_options=[config["provider_options"]],
)
# Without the provider, onnxruntime only warns and takes the CPU.
if "SpaceMITExecutionProvider" not in session.get_providers():
    sys.exit("The model fell back to the CPU. Install spacemit-ort on the board, and run again.")
session.disable_fallback()
if config["expected"]:
    expected = np.load(here / config["expected"])
    results = session.run(None, dict(np.load(here / "reference/inputs.npz")))
    for output, result in zip(session.get_outputs(), results):
        reference = expected[output.name].astype(float)
        ratio = np.sum(reference**2) / max(np.sum((result - reference) ** 2), 1e-30)
        print(f"{output.name!r}: {10 * np.log10(ratio):.1f} dB")
        if not ratio >= 10 ** (config["min_sqnr"] / 10) and not np.array_equal(result, reference):
            sys.exit(f"That is under {config['min_sqnr']:g} dB: the board departs from opfit.")'''


def write(package: Package) -> Instructions:
    whole, host_nodes = package.stages[0].whole, package.on_host
    if package.quantized:
        parts = {index: _xslim_form(stage) for index, stage in package.quantized.stages.items()}
        whole, host_nodes = joined(package.stages, parts)
    model, on_host = package.joined_model(whole, host_nodes)
    options = {"SPACEMIT_EP_INTRA_THREAD_NUM": "4"}
    if on_host:  # Left alone, the provider would take some of these and split the graph.
        options["SPACEMIT_EP_DISABLE_OP_NAME_FILTER"] = ";".join(on_host)
    expected = f"reference/outputs{'.q' if package.quantized else ''}.npz"
    config = {
        "model": model,
        "provider_options": options,
        "expected": expected if (package.folder / expected).exists() else None,
        "min_sqnr": _least_agreement(package),
    }
    package.write_json("provider.json", config)
    return Instructions(_TEXT, [command("python3", package.write_lines("run.py", [_SCRIPT]))])


def _least_agreement(package: Package) -> float:
    """Two quantized runs that are equally far from float can be 3 dB further from each other."""
    return (
        package.quantized.report.min_sqnr - 3 - _ONE_SAMPLE_DB if package.quantized else _FLOAT_DB
    )


def _xslim_form(stage: QuantizedStage) -> Graph:
    graph, precisions = integers_only(stage).with_rounding()
    halved = in_float16(graph, {node for node, name in precisions.items() if name == "fp16"})

    def absorb(old: Node, node: Node) -> Sequence[Value] | None:
        """A Relu or Clip after a Conv disappears into the range of its quantizer."""
        quantize = halved.sole_consumer(old.y)
        encoding = encoding_of(halved.sole_consumer(quantize.y)) if quantize else None
        if (
            node.op not in ("Relu", "Clip")
            or not node.x.made_by("Conv")
            or not encoding
            or encoding.axis is not None
        ):
            return None
        low = 0 if node.op == "Relu" else node.attrs.get("min", -math.inf)
        bounds = np.array([low, node.attrs.get("max", math.inf), -math.inf, math.inf])
        codes = encoding.codes(bounds)
        return [node.x] if len(node.inputs) == 1 and (codes[:2] == codes[2:]).all() else None

    return rebuild(halved, absorb)
