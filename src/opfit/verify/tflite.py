"""Holding stages against a quantized TFLite file, whose integer kernels round in their own way.

The codes cannot be expected to agree, so the proof has three parts. With every quantizer opened
into a Clip, the graph that was read matches the file in LiteRT. The stages match that graph. And
with rounding on, they are about as near to LiteRT as LiteRT is to its own opened self.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from opfit.evaluation.metrics import sqnr
from opfit.formats.tflite.imported import Imported
from opfit.formats.tflite.source import Tensor
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import Graph, Node, Value
from opfit.results.verification import OutputCheck
from opfit.runtime.runner import Tensors
from opfit.runtime.tflite_original import real
from opfit.verify.unrounded import clip_range, is_within_noise, pooled

NOTE = (
    "LiteRT's integer kernels round in their own way, so the results are not equal. With every "
    "quantizer opened into a Clip, the model as opfit read it matches LiteRT at {:g} dB or more."
)
_LEAST_TELLING_DB = 3


def is_quantized(imported: Imported) -> bool:
    operators = (op for subgraph in imported.file.subgraphs for op in subgraph.operators)
    return any(x.quantization for op in operators for x in (*op.operands, *op.outputs))


def opened(graph: Graph) -> Graph:
    """Unlike `unrounded`, this opens the quantizers of outputs too, which then are floats."""

    def open_node(old: Node, node: Node) -> list[Value] | None:
        if node.op == "QuantizeLinear" and (ends := clip_range(node, node.y)):
            return [Builder().clip(node.x, *ends)]
        return [node.x] if node.op == "DequantizeLinear" and node.x.dtype != old.x.dtype else None

    return rebuild(graph, open_node)


def against_noise(
    check: OutputCheck,
    tensors: Mapping[str, Tensor],
    reference: Sequence[Tensors],
    smooth: Sequence[Tensors],
    got: Sequence[Tensors],
) -> OutputCheck:
    """The last part, for an output that has passed the other two."""
    name = check.name
    tensor = tensors.get(name) if reference[0][name].dtype.kind != "f" else None
    rounded, own = (
        [{name: real(tensor, each[name])} for each in side] for side in (reference, got)
    )
    sides = rounded, smooth, own
    expected, unrounded, result = (pooled(name, side).astype(np.float64) for side in sides)
    check = replace(
        check, sqnr=sqnr(expected, result), max_error=float(abs(expected - result).max())
    )
    if sqnr(expected, unrounded) < _LEAST_TELLING_DB:
        return replace(check, outcome="unproven", detail="LiteRT's is mostly quantization noise")
    if not is_within_noise(name, *sides):
        detail = "it matches without rounding, but differs by more than LiteRT's own noise with it"
        return replace(check, outcome="unproven", detail=detail)
    return replace(
        check, outcome="match", detail="it is within the original's own quantization noise"
    )
