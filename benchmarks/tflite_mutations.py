"""Seeded ways to damage a TFLite file, from flipped bytes to plausible but wrong graphs."""

from __future__ import annotations

import random
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from mutations import FLOATS, NAMES, NUMBERS, damaged_bytes

_INT32S = [number for number in NUMBERS if abs(number) < 2**31] + [2**31 - 1]


def mutated(original: bytes, draw: random.Random) -> bytes:
    """A file's contents after one to three changes."""
    if draw.random() < 0.25:
        return damaged_bytes(original, draw)
    model = schema.ModelT.InitFromPackedBuf(bytearray(original))
    for _ in range(draw.choice((1, 1, 2, 3))):
        if (graph := draw.choice(model.subgraphs)).operators:
            draw.choice((_operator, _option, _tensor, _constant))(model, graph, draw)
    builder = flatbuffers.Builder(len(original))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _changed(given: Any, choices: Any, draw: random.Random) -> list[Any]:
    """A list with one item replaced, dropped or added."""
    items = [] if given is None else list(given)
    start = draw.randint(0, len(items))
    items[start : start + draw.choice((0, 1, 1))] = [draw.choice(choices)] * draw.choice((0, 1, 1))
    return items


def _operator(model: Any, graph: Any, draw: random.Random) -> None:
    op, tensors = draw.choice(graph.operators), range(-1, len(graph.tensors))
    match draw.randrange(6):
        case 0:
            code = model.operatorCodes[op.opcodeIndex]
            code.builtinCode = draw.randrange(162)
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        case 1:
            graph.operators.remove(op)
        case 2:
            op.opcodeIndex = draw.randrange(len(model.operatorCodes))
        case _:
            holder, side = draw.choice((op, op, graph)), draw.choice(("inputs", "outputs"))
            setattr(holder, side, _changed(getattr(holder, side), tensors, draw))


def _option(_: Any, graph: Any, draw: random.Random) -> None:
    op = draw.choice(graph.operators)
    if op.customOptions is not None:
        op.customOptions = _changed(op.customOptions, range(256), draw)
    elif fields := vars(op.builtinOptions) if op.builtinOptions else {}:
        name = draw.choice(sorted(fields))
        is_wide = name.startswith(("stride", "filter", "dilation", "axis", "block", "depth"))
        numbers = {float: FLOATS, bool: (False, True), int: _INT32S if is_wide else range(8)}
        fields[name] = draw.choice(numbers.get(type(fields[name]), [None]))


def _tensor(model: Any, graph: Any, draw: random.Random) -> None:
    tensor = draw.choice(graph.tensors)
    match draw.randrange(6):
        case 0:
            tensor.name = draw.choice([*NAMES, draw.choice(graph.tensors).name])
        case 1:
            tensor.type = draw.randrange(20)
        case 2:
            tensor.buffer = draw.randrange(len(model.buffers))
        case 3 if given := tensor.quantization:
            given.scale = _changed(given.scale, FLOATS, draw)
        case 4 if given := tensor.quantization:
            given.zeroPoint = _changed(given.zeroPoint, _INT32S, draw)
        case _:
            tensor.shape = _changed(tensor.shape, _INT32S, draw)


def _constant(model: Any, graph: Any, draw: random.Random) -> None:
    """Sizes, axes and paddings are small tensors of int32."""
    buffers = (model.buffers[x.buffer] for x in graph.tensors if x.type == schema.TensorType.INT32)
    if small := [b for b in buffers if b.data is not None and len(b.data) in range(4, 65, 4)]:
        numbers = draw.choice(small).data.view(np.int32)
        numbers[draw.randrange(numbers.size)] = draw.choice(_INT32S)
