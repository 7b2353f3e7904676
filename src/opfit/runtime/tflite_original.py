"""The user's TFLite file in LiteRT, with the inputs and outputs of the graph read from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opfit.errors import OpfitError
from opfit.formats.tflite.imported import Imported
from opfit.formats.tflite.operators import detection, mediapipe
from opfit.formats.tflite.source import Tensor
from opfit.formats.tflite.state import Resource
from opfit.ir.graph import FLOAT32, Array
from opfit.runtime import litert
from opfit.runtime.custom_ops import CustomOps, port
from opfit.runtime.litert_edits import Edits, Variable
from opfit.runtime.litert_process import LiteRtProcess


class TfliteSession:
    """As `Session`. The operators that are cut out of the stages are cut out of the file too."""

    def __init__(self, imported: Imported, opened: bool, custom_ops: CustomOps) -> None:
        if not litert.is_installed():
            raise OpfitError(
                "A TFLite model is verified against LiteRT, which is not installed.",
                f"Add --no-verify, or: {litert.INSTALL}",
            )
        self._opened = opened
        self._subgraph = subgraph = imported.subgraph
        self._inputs, self.outputs = ends(imported, custom_ops)
        resources = {s.holder: s for s in imported.states if isinstance(s.holder, Resource)}
        self.input_names = [*self._inputs, *(state.input.name for state in resources.values())]
        self._last_outputs = [state.output_name for state in resources.values()]
        self._wanted = list(dict.fromkeys(self.outputs.values()))
        self._real = {name for s in imported.states for name in (s.input.name, s.output_name)}
        live = {node.name for node in custom_ops.nodes}
        cut = [op for name, op in imported.foreign.items() if op.is_custom or name in live]
        edits = Edits(
            subgraph.index,
            [tensor.index for tensor in self._inputs.values()],
            [tensor.index for tensor in self._wanted],
            {op.index for op in cut if op in subgraph.operators},
            [Variable(*key, _place(imported, state.like)) for key, state in resources.items()],
            opened,
        )
        given, made = ([x.index for x in side] for side in (subgraph.inputs, subgraph.outputs))
        is_unchanged = edits == Edits(0, given, made, set(), [], opened=False)
        xnnpack = any(op.op in mediapipe.LAYERS for op in subgraph.operators)
        self._process = LiteRtProcess(
            imported.path, None if is_unchanged and not xnnpack else edits, xnnpack
        )

    def run(self, tensors: Mapping[str, Any], seconds: float | None = None) -> dict[str, Any]:
        inputs = [
            real(None if name in self._real else self._inputs[name], tensors[name])
            for name in self.input_names
        ]
        results = self._process.run(inputs, seconds)
        made = dict(zip(self._wanted, results))
        made |= self._without_stale_rows(made)
        outputs = {
            name: made[y] if self._opened or name in self._real else _codes(y, made[y])
            for name, y in self.outputs.items()
        }
        return outputs | dict(zip(self._last_outputs, results[len(made) :]))

    def close(self) -> None:
        self._process.close()

    def _without_stale_rows(self, made: Mapping[Tensor, Array]) -> Iterator[tuple[Tensor, Array]]:
        """Past its count of detections, the kernel leaves what its memory held before."""
        for op in self._subgraph.operators:
            if op.op == detection.POST_PROCESS and op.outputs[-1] in made:
                per_box = detection.classes_per_box(op)
                for tensor in filter(made.__contains__, op.outputs[:-1]):
                    rows = made[tensor].copy()
                    rows[:, int(made[op.outputs[-1]].item()) * per_box :] = 0
                    yield tensor, rows


def ends(imported: Imported, custom_ops: CustomOps) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The file's tensor for each input and each output, those of resource variables aside."""
    inputs, outputs = dict(imported.inputs), dict(imported.outputs)
    for node in custom_ops.nodes:
        op = imported.foreign.get(node.name)
        if op is None or op not in imported.subgraph.operators:
            raise OpfitError(
                f"A subgraph has an operator with no ONNX form, at {node.name!r}, so the stages "
                "cannot be compared with LiteRT.",
                "Add --no-verify.",
            )
        inputs |= {port(node, "output", index): y for index, y in enumerate(op.outputs)}
        listed = ((port(node, "input", index), x) for index, x in enumerate(op.inputs) if x)
        outputs |= {name: x for name, x in listed if name in custom_ops.compared}
    for state in imported.states:
        if isinstance(state.holder, Tensor):
            inputs[state.input.name] = outputs[state.output_name] = state.holder
    return inputs, outputs


def real(tensor: Tensor | None, array: Array) -> Array:
    """The numbers that a tensor's codes stand for, if it has codes."""
    if not (tensor and tensor.quantization and tensor.has_codes):
        return np.asarray(array)
    scale, zero_point, _ = tensor.quantization
    return np.asarray((array.astype(FLOAT32) - zero_point) * scale)


def _codes(tensor: Tensor, array: Array) -> Array:
    if not (tensor.quantization and tensor.has_codes):
        return array
    scale, zero_point, _ = tensor.quantization
    return np.asarray(np.rint(array / scale) + zero_point).astype(tensor.dtype)


def _place(imported: Imported, tensor: Tensor) -> tuple[int, int]:
    homes = (g for g in imported.file.subgraphs if any(tensor in op.outputs for op in g.operators))
    return next(homes).index, tensor.index
