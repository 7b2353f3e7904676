"""Output types where ONNX's inference has nothing to say: control flow and custom operators."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx

from opfit import shell
from opfit.errors import OpfitError
from opfit.formats.onnx.upgrade import Draft
from opfit.ir.graph import FLOAT32, FLOATS, OPAQUE, Body, Dim, Node, Value
from opfit.ir.params import trip_count
from opfit.ir.schemas import schema
from opfit.ir.serialize import COMMON_OPSET, single_node_model
from opfit.ir.shape_inference import ShapeError
from opfit.ir.types import dtype_of, value_of_type
from opfit.session import RunError, Session

Shapes: TypeAlias = Mapping[str, Sequence[int]]
_RUNTIME_DOMAIN = "com.microsoft::"
_MAX_INLINE = 64
_RECENT = ("Attention", "GroupQueryAttention", "SkipLayerNormalization")
"""Before 1.32, onnxruntime gives these other shapes, or crashes on some of their forms."""


def foreign_outputs(draft: Draft, annotations: Sequence[onnx.TypeProto | None]) -> list[Value]:
    """What the subgraphs or onnxruntime show, and failing that what the file claims."""
    derived = _from_bodies(draft) or _from_runtime(draft) or []
    outputs = []
    for index, annotation in enumerate(annotations):
        claimed = value_of_type(annotation or onnx.TypeProto())
        found = derived[index] if index < len(derived) else claimed
        knows_less = found.dims is None and claimed.dtype != OPAQUE
        outputs.append(claimed if knows_less else found)
    return outputs


def custom_shapes(graph: onnx.GraphProto, shapes: Shapes) -> Shapes:
    """Those of the user's shapes that are for the outputs of custom operators."""
    custom = (node for node in graph.node if shapes and node.domain not in ("", "ai.onnx"))
    return {name: shapes[name] for node in custom for name in node.output if name in shapes}


def with_shape(draft: Draft, name: str, found: Value, shape: Sequence[int]) -> Value:
    """An output with the user's shape. Where the file gives no type, it is that of the floats."""
    claimed = found.dims if found.dims is not None else shape
    agrees = all(type(dim) is not int or dim == size for dim, size in zip(claimed, shape))
    if not agrees or len(claimed) != len(shape):
        cause = f"Tensor {name!r} has the shape {list(claimed)}, which contradicts {list(shape)}."
        raise OpfitError(cause, "Only open dimensions can be given.")
    if not all(isinstance(size, int | np.integer) and 0 <= size < 2**63 for size in shape):
        raise OpfitError(f"{list(shape)} is no size for {name!r}.", "Give whole numbers from 0 up.")
    floats = (x.dtype for x in draft.inputs if x and x.dtype in FLOATS)
    dtype = next(floats, FLOAT32) if found.dtype == OPAQUE else found.dtype
    return Value(dtype, [int(size) for size in shape])


def shape_request(node: Node) -> tuple[str, str] | None:
    """The cause and the next step, if a custom operator is where shapes get lost."""
    is_custom = not schema(node.op) and not node.op.startswith(_RUNTIME_DOMAIN)
    names = [y.name for y in node.outputs if y.name and y.dims is None and not y.opaque_type]
    if not is_custom or not names:
        return None
    flags = " ".join(f"--shape {shell.quote(f'{name}=SIZE,SIZE,...')}" for name in names)
    return (
        f"The file does not give the shape of what node {node.name!r} ({node.op}) makes.",
        f"Add {flags} with its sizes.",
    )


def _from_bodies(draft: Draft) -> list[Value] | None:
    results = [list(v.graph.outputs.values()) for v in draft.attrs.values() if isinstance(v, Body)]
    if draft.op == "If":
        return [_either(first, second) for first, second in zip(*results)]
    if draft.op not in ("Loop", "Scan"):
        return None
    body: Body = draft.attrs["body"]
    if draft.op == "Loop":
        first, made = 2, results[0][1:]
        carried = len(body.graph.inputs) - 2
    else:
        first, made = 0, results[0]
        carried = len(body.graph.inputs) - draft.attrs["num_scan_inputs"]
    steps: Dim = trip_count(draft.inputs, body) if draft.op == "Loop" else None
    scanned = draft.inputs[carried] if draft.op == "Scan" else None
    if scanned and scanned.dims:
        steps = scanned.dims[draft.attrs.get("scan_input_axes", (0,))[0]]
    states = [
        _either(start or end, end) for start, end in zip(draft.inputs[first:], made[:carried])
    ]
    axes = draft.attrs.get("scan_output_axes", (0,) * len(made))
    return states + [_stacked(value, steps, axis) for value, axis in zip(made[carried:], axes)]


def _either(first: Value, second: Value) -> Value:
    if first.dims is None or second.dims is None or first.rank != second.rank:
        return Value(first.dtype, None, opaque_type=first.opaque_type)
    return Value(first.dtype, [a if a == b else None for a, b in zip(first.dims, second.dims)])


def _stacked(value: Value, steps: Dim, axis: int) -> Value:
    if value.dims is None:
        return Value(value.dtype, None)
    axis %= value.rank + 1
    return Value(value.dtype, (*value.dims[:axis], steps, *value.dims[axis:]))


def _from_runtime(draft: Draft) -> list[Value] | None:
    if not draft.op.startswith(_RUNTIME_DOMAIN) and "SimplifiedLayerNorm" not in draft.op:
        return None
    if (name := draft.op.removeprefix(_RUNTIME_DOMAIN)) in _RECENT:
        _require_recent_runtime(name)
    model = single_node_model(
        draft.op,
        draft.inputs,
        draft.attrs,
        draft.outputs,
        inline=lambda value: bool(value.constant) and value.size <= _MAX_INLINE,
        opset=COMMON_OPSET,
    )
    try:
        described = Session(model.SerializeToString()).output_types()
    except RunError as error:
        if "Type Error" in str(error):  # It knows the operator, and these are the wrong inputs.
            raise ShapeError(str(error).rpartition("Type Error: ")[2]) from None
        return None
    outputs = []
    for kind, dims in described:
        name = kind.removeprefix("tensor(").removesuffix(")").upper()
        known = name in onnx.TensorProto.DataType.keys()  # noqa: SIM118 (not a dict)
        dtype = dtype_of(onnx.TensorProto.DataType.Value(name)) if known else OPAQUE
        outputs.append(Value(dtype, dims or None))  # It reports an unknown rank as no dimensions.
    return _completed(draft, outputs)


def _require_recent_runtime(name: str) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime  # Late: it is slow to import, and reads the line above as it does.

    version = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if version < (1, 32):
        raise OpfitError(
            f"The model's {name} needs onnxruntime 1.32 or later.",
            "Install opfit apart from the vendor's SDK, with pipx.",
        )


def _completed(draft: Draft, outputs: list[Value]) -> list[Value]:
    """Add the shapes that onnxruntime's inference leaves open, though its kernels fix them."""
    inputs, attrs = [*draft.inputs, *[None] * 7], draft.attrs
    x, key, value = inputs[:3]
    if not x or not all(given.static for given in draft.inputs if given):
        return outputs
    shapes: dict[int, Sequence[int]] = {}
    match draft.op.removeprefix(_RUNTIME_DOMAIN):
        case "Attention" if key:
            width = attrs.get("qkv_hidden_sizes", [key.shape[1] // 3])[-1]
            shapes[0] = (*x.shape[:2], width)
        case "EmbedLayerNormalization":
            shapes[1] = x.shape[:1]
        case "MultiHeadAttention" if key and value and key.rank == 3 and not inputs[6]:
            heads = attrs["num_heads"]
            for index, new in ((1, key), (2, value)):
                shapes[index] = (x.shape[0], heads, new.shape[1], new.shape[2] // heads)
        case "GroupQueryAttention" if (past := inputs[3]) and inputs[6] and inputs[6].scalar:
            slots = max(past.shape[2], int(inputs[6].scalar))  # The cache grows, or has room.
            shapes[1] = shapes[2] = (*past.shape[:2], slots, past.shape[3])
    return [y if y.static else Value(y.dtype, shapes.get(i, y.dims)) for i, y in enumerate(outputs)]
