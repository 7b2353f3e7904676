"""Float stages on a device that runs them in 16 bits: how accurate they are, and what overflows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from opfit.evaluation.evaluator import basis_of, evaluator_for
from opfit.evaluation.outputs import is_measurable, watched_tensors
from opfit.evaluation.padding import Padding, find_padding
from opfit.formats.onnx.source import Source, open_model
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Value
from opfit.ir.schemas import MOVERS, PARAMETERS
from opfit.ir.types import code_of
from opfit.partition.stages import Stage
from opfit.quantize.config import Tensors
from opfit.quantize.qdq.encoding import dtype_for
from opfit.results.quantization import OutputAccuracy, Quantization
from opfit.runtime.observing import observe
from opfit.runtime.runner import Runner
from opfit.targets.legality import LegalityChecker

_LARGEST_HALF = 65504.0
_REASON = "It computes with numbers beyond 65,504, where the device's float16 ends."
_EXACT = MOVERS | {"Gather", "MaxPool", "ReduceMax", "ReduceMin", "Relu"}
"""Their results are as narrow as their inputs."""


def measure_unquantized(
    stages: Sequence[Stage],
    files: Sequence[Path],
    checker: LegalityChecker,
    floor: float,
    steps: Sequence[tuple[Tensors, Tensors]],
    on_probes: bool,
) -> Quantization:
    """Round every tensor of the accelerator stages. `steps` has inputs and float outputs."""
    assert checker.scheme
    whole, code = stages[0].whole, code_of(dtype_for(checker.scheme.activations))
    watched = watched_tensors(whole, {node for stage in stages for node in stage.reasons})
    feeds, references = (list(side) for side in zip(*steps))
    runner = Runner(whole)
    if watched.keys() - references[0].keys():
        references = list(runner.run(files, feeds, watched))
    rounded = [
        _with_rounding(open_model(file), code) if stage.device == "accelerator" else file
        for stage, file in zip(stages, files)
    ]
    results = runner.run(rounded, feeds, watched)

    def accuracies(padding: Mapping[str, Padding]) -> list[OutputAccuracy]:
        basis = basis_of(0 if on_probes else len(feeds))
        evaluator = evaluator_for(whole, watched, feeds, references, padding, basis=basis)
        return evaluator.accuracies(results, floor)

    outputs = accuracies({})
    if not all(output.passed for output in outputs):  # Finding the padding takes more runs.
        outputs = accuracies(
            find_padding(whole, feeds, lambda x: runner.run(files, [x], watched)[0])
        )
    passed = all(output.passed for output in outputs)
    return Quantization(
        passed, checker.precision, floor, 0, len(feeds), (*outputs,), on_probes=on_probes
    )


def overflowing(stages: Sequence[Stage], samples: Sequence[Tensors]) -> dict[str, str]:
    """The names of the accelerator's nodes that read or make a number too large for float16."""
    nodes = [node for stage in stages if stage.device == "accelerator" for node in stage.nodes]
    tensors = {x: None for node in nodes for x in (*node.operands, *node.outputs)}
    peaks = observe(stages[0].whole, [*filter(is_measurable, tensors)], samples, _peak)
    peaks |= {x: [abs(x.data)] for x in tensors if x.constant and x.dtype == FLOAT32}
    huge = {x for x, found in peaks.items() if any(_overflows(each) for each in found)}
    touching = (node for node in nodes if not huge.isdisjoint((*node.operands, *node.outputs)))
    return {node.name: _REASON for node in touching}


def _peak(b: Builder, value: Value) -> Value:
    return b.op("ReduceMax", b.op("Abs", b.cast(value, FLOAT32)), keepdims=0)


def _overflows(sizes: np.ndarray) -> bool:
    return bool(((sizes > _LARGEST_HALF) & np.isfinite(sizes)).any())


def _with_rounding(source: Source, narrow: int) -> Source:
    """A Cast down and up on each float. In the file's own form, the weights stay where they lie."""
    model = onnx.ModelProto()
    model.CopyFrom(source.proto)
    graph, wide = model.graph, onnx.TensorProto.FLOAT
    entries = (*graph.input, *graph.value_info, *graph.output)
    floats = {entry.name for entry in entries if entry.type.tensor_type.elem_type == wide}
    given = floats.intersection(entry.name for entry in graph.input)
    given.update(tensor.name for tensor in graph.initializer if tensor.data_type == wide)
    nodes, made = list(source.proto.graph.node), set[str]()
    graph.ClearField("node")

    def add_casts(exact: str, rounded: str) -> None:
        between = f"{rounded} (narrow)"
        for x, y, code in ((exact, between, narrow), (between, rounded, wide)):
            cast = graph.node.add(op_type="Cast", input=[x], output=[y])
            cast.attribute.add(name="to", type=onnx.AttributeProto.INT, i=code)

    for original in nodes:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        is_data = 1 if node.op_type in (*PARAMETERS, "DequantizeLinear", "QuantizeLinear") else None
        for index, name in enumerate(node.input[:is_data]):
            if name in given:
                node.input[index] = f"{name} (rounded)"
                if name not in made:
                    add_casts(name, node.input[index])
                    made.add(name)
        results = [] if node.op_type in _EXACT else [y for y in node.output if y in floats]
        node.output[:] = [f"{y} (exact)" if y in results else y for y in node.output]
        graph.node.append(node)
        for name in results:
            add_casts(f"{name} (exact)", name)
    return replace(source, proto=model)
