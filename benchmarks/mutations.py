"""Seeded ways to damage a model, from flipped bytes to plausible but wrong graphs."""

from __future__ import annotations

import random

import numpy as np
import onnx

NUMBERS = (0, 1, 2, 3, 7, -1, -2, -100, 1000, 2**20, 2**31, 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan"))
NAMES = ("", "a b", "../x", "</script>", "\x1b[2J", "naïve:0", "x" * 300, "\0")
_OPERATORS = sorted({s.name for s in onnx.defs.get_all_schemas() if not s.domain})
_MAX_EDITED = 64


def mutated(original: onnx.ModelProto, draw: random.Random) -> bytes:
    """A file's contents after one to three changes."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    if draw.random() < 0.25:
        return damaged_bytes(model.SerializeToString(), draw)
    graphs = [model.graph]
    for graph in graphs:
        graphs += (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    for _ in range(draw.choice((1, 1, 2, 3))):
        if draw.random() < 0.05:
            draw.choice(model.opset_import).version = draw.randint(0, 30)
        elif (graph := draw.choice(graphs)).node:
            draw.choice((_node, _node, _attribute, _attribute, _constant, _declaration))(
                graph, draw
            )
    return model.SerializeToString()


def damaged_bytes(whole: bytes, draw: random.Random) -> bytes:
    data = bytearray(whole)
    for _ in range(draw.randint(1, 3)):
        data[draw.randrange(len(data))] = draw.randrange(256)
    return bytes(data[: draw.randrange(len(data))] if draw.random() < 0.1 else data)


def _node(graph: onnx.GraphProto, draw: random.Random) -> None:
    node = draw.choice(graph.node)
    names = [entry.name for entry in (*graph.input, *graph.initializer)]
    names += (name for other in graph.node for name in other.output)
    ports = draw.choice((node.input, node.input, node.output))
    match draw.randrange(8):
        case 0:
            node.op_type = draw.choice(_OPERATORS)
        case 1:
            node.domain = draw.choice(("acme", "com.microsoft", "ai.onnx.ml"))
        case 2:
            node.name = draw.choice(NAMES)
        case 3:
            graph.node.remove(node)
        case 4:
            ports.append(draw.choice([*names, "new"]))
        case 5 if ports:
            del ports[draw.randrange(len(ports))]
        case _ if ports:
            ports[draw.randrange(len(ports))] = draw.choice([*names, ""])


def _attribute(graph: onnx.GraphProto, draw: random.Random) -> None:
    node = draw.choice([node for node in graph.node if node.attribute] or graph.node)
    if not node.attribute:
        node.attribute.append(onnx.helper.make_attribute("axis", 0))
    attribute = draw.choice(node.attribute)
    match draw.randrange(8):
        case 0:
            node.attribute.remove(attribute)
        case 1:
            attribute.type = draw.choice(onnx.AttributeProto.AttributeType.values())
        case 2:
            attribute.ints[:] = draw.choice(([], attribute.ints[1:], [*attribute.ints, 1]))
        case _ if attribute.ints:
            attribute.ints[draw.randrange(len(attribute.ints))] = draw.choice(NUMBERS)
        case _:
            attribute.i, attribute.f = draw.choice(NUMBERS), draw.choice(FLOATS)
            attribute.s = draw.choice(NAMES).encode()


def _constant(graph: onnx.GraphProto, draw: random.Random) -> None:
    tensors = [
        *graph.initializer,
        *(a.t for n in graph.node for a in n.attribute if a.HasField("t")),
    ]
    if not tensors:
        return
    tensor = draw.choice(tensors)
    match draw.randrange(6):
        case 0:
            tensor.data_type = draw.randrange(30)
        case 1:
            tensor.dims[:] = _resized(list(tensor.dims), draw)
        case _ if tensor.external_data:
            draw.choice(tensor.external_data).value = str(draw.choice(NUMBERS + NAMES))
        case _:
            _change_a_number(tensor, draw)


def _change_a_number(tensor: onnx.TensorProto, draw: random.Random) -> None:
    try:
        data = onnx.numpy_helper.to_array(tensor).copy()
    except (KeyError, TypeError, ValueError):  # An earlier change broke it.
        return
    if 0 < data.size <= _MAX_EDITED and data.dtype.kind in "fi":
        number = np.array(draw.choice(FLOATS if data.dtype.kind == "f" else NUMBERS))
        with np.errstate(all="ignore"):
            data.flat[draw.randrange(data.size)] = number.astype(data.dtype)
        tensor.CopyFrom(onnx.numpy_helper.from_array(data, tensor.name))


def _declaration(graph: onnx.GraphProto, draw: random.Random) -> None:
    entries = draw.choice((graph.input, graph.input, graph.output, graph.value_info))
    if not entries:
        return
    entry = draw.choice(entries)
    match draw.randrange(8):
        case 0:
            entry.ClearField("type")
        case 1:
            entry.type.tensor_type.elem_type = draw.randrange(30)
        case 2:
            entries.append(entry)
        case 3:
            entry.name = draw.choice(NAMES)
        case _:
            shape = entry.type.tensor_type.shape
            sizes = _resized([dim.dim_value for dim in shape.dim], draw)
            del shape.dim[:]
            for size in sizes:
                shape.dim.add(dim_value=size)


def _resized(sizes: list[int], draw: random.Random) -> list[int]:
    place = draw.randint(0, len(sizes))
    inserted = draw.choice(([], [1], [draw.choice(NUMBERS)], [draw.choice(NUMBERS)]))
    return sizes[:place] + inserted + sizes[place + draw.choice((0, 1, 1)) :]
