"""Scales that a model already carries, as QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opfit.analysis.own_scales import reads_an_input
from opfit.analysis.qdq import paired_quantizer
from opfit.ir import params
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT32, Graph, Node, Value
from opfit.quantize.qdq.encoding import Encoding, dtype_for
from opfit.targets.schemes import Format


def encoding_of(node: Node | None) -> Encoding | None:
    """What a DequantizeLinear undoes, if that is one fixed scale, or one for each channel."""
    if not node or node.op != "DequantizeLinear" or node["block_size"]:
        return None
    if "int" not in node.x.dtype.name or not all(v.constant for v in node.operands[1:]):
        return None
    scale, zero_point = node.operands[1].data, node.input(2)
    shape = () if scale.size == 1 else scale.shape
    zero = zero_point.data.astype(np.int64) if zero_point else np.zeros(shape, np.int64)
    axis = params.axis(node) if shape else None
    return Encoding(node.x.dtype, scale.astype(FLOAT32).reshape(shape), zero.reshape(shape), axis)


def imported_encoding(weight: Value, form: Format) -> Encoding | None:
    """Codes of 8 bits that 4 can hold are taken as such, where the format has 4."""
    node = weight.producer
    if not node or not (encoding := encoding_of(node)):
        return None
    if form.bits < encoding.bits == 8 and not encoding.zero_point.any():
        narrow = replace(encoding, dtype=dtype_for(form))
        if (
            narrow.steps[0].max() <= node.x.data.min()
            and node.x.data.max() <= narrow.steps[1].min()
        ):
            return narrow
    return _with_sign_of(form, encoding)


def _with_sign_of(form: Format, encoding: Encoding) -> Encoding:
    """The same numbers in the format's type, if that is as wide."""
    is_alike = not form.is_float and form.bits == encoding.bits
    return encoding.shifted_to(dtype_for(form)) if is_alike else encoding


def strip_pairs(graph: Graph, form: Format) -> tuple[Graph, dict[Value, Encoding]]:
    """The graph without its pairs on activations, and the encodings that those gave."""
    imported: dict[Value, Encoding] = {}
    builder = Builder()

    def replace(old: Node, node: Node) -> Sequence[Value] | None:
        encoding, quantize = encoding_of(node), paired_quantizer(node)
        if encoding and encoding.axis is None and reads_an_input(node):
            imported[node.y] = _with_sign_of(form, encoding)  # The input's codes hold it exactly.
        if not encoding or not quantize or quantize.x.constant:
            return None
        encoding = _with_sign_of(form, encoding)
        earlier = old.x.producer
        assert earlier
        readers = graph.consumers[earlier.x]
        value = quantize.x
        is_shared = earlier.x in graph.output_values or any(r.op != quantize.op for r in readers)
        if is_shared or not imported.get(value, encoding).equals(encoding):
            builder.origin = node.origin
            value = builder.op("Identity", value)
        imported[value] = encoding
        return [value]

    return rebuild(graph, replace), imported
