"""What a model does with an input, and so which values make sense for it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from opfit.ir.graph import BOOL, Graph, Node, Value
from opfit.ir.schemas import COMPARISONS, ELEMENTWISE, MOVERS, PARAMETERS

_EMBEDDING = "com.microsoft::EmbedLayerNormalization"
_MOVES = MOVERS | {"Cast", "Pad"}
_NEEDS_POSITIVE = frozenset({"Log", "Pow", "ReduceLogSum", "Sqrt"})
_TAKES_SIZES = frozenset({"ConstantOfShape", "Loop", "Range", *PARAMETERS})
# The input that holds the table, by operator and the input that indexes its rows.
_TABLES = {
    ("RotaryEmbedding", 3): 1,
    ("com.microsoft::RotaryEmbedding", 1): 2,
    **{(_EMBEDDING, ids): table for ids, table in ((0, 2), (1, 4), (8, 3))},
}
_LEAST_FILL = -1000
_MAX_FOLLOWED = 256
_SEQUENCE_LENGTHS = 4


@dataclass(slots=True)
class Role:
    limit: int | None = None
    """It indexes something, and must be from `least` to just under this."""
    least: int = 0
    is_mask: bool = False
    is_count: bool = False
    """It sets a size or a length, or is an integer divisor: small, and at least 1."""
    is_length: bool = False
    """It says how much of a sequence is not padding."""
    needs_positive: bool = False
    landmarks: tuple[int, ...] = ()
    """Integers that it is compared with, such as a padding token or a sample rate."""


def role_of(graph: Graph, source: Value) -> Role:
    """Follow a value through the nodes that only move it, and an integer through arithmetic too."""
    role = Role(is_mask=source.dtype == BOOL or "mask" in source.name.lower())
    reached = [source]
    for value in reached:
        for node in graph.consumers.get(value, ()):
            for position, operand in enumerate(node.inputs):
                if operand is value:
                    _note_use(role, graph, node, position, is_integer=source.dtype.kind in "iu")
            if len(reached) < _MAX_FOLLOWED and _passes_on(node, value):
                reached += [output for output in node.outputs if output not in reached]
    if "len" in source.name.lower() and source.dtype.kind in "iu" and not role.limit:
        sequences = (value for value in graph.inputs.values() if len(value.dims or ()) > 1)
        if sequence := next((value for value in sequences if value is not source), None):
            steps = _least_size(sequence, slice(1, 2))
            return Role(least=(steps + 1) // 2, limit=steps + 1, is_length=True)
    return role


def _passes_on(node: Node, value: Value) -> bool:
    if node.op in _MOVES or node.op == "Gather":
        return node.x is value or node.op == "Concat"
    return node.op in ELEMENTWISE and value.dtype.kind in "iu" and node.y.dtype.kind in "iu"


def _note_use(role: Role, graph: Graph, node: Node, position: int, *, is_integer: bool) -> None:
    role.needs_positive |= node.op in _NEEDS_POSITIVE and position == 0
    if node.op == "Sub" and position == 1 and node.x.scalar == 1:  # `1 - x` inverts a mask.
        role.is_mask |= is_integer or _becomes_a_fill(graph, node.y)
    if not is_integer:
        return
    if (limit := _index_limit(node, position)) is not None:
        role.limit = min(limit, role.limit or limit)
    elif (node.op, position) == ("com.microsoft::GroupQueryAttention", 5):  # Tokens so far, less 1.
        role.least = _least_size(node.x, slice(1, 2)) - 1
        total = node.input(6)
        role.limit = int((total and total.scalar) or role.least + 1)
    elif (node.op == "Cast" and node.y.dtype == BOOL) or (node.op, position) == (_EMBEDDING, 7):
        role.is_mask = True
    elif node.op in COMPARISONS and (other := node.operands[1 - position].scalar) is not None:
        role.landmarks += (int(other),) if math.isfinite(other) else ()
    elif node.op in ("Div", "Mod"):
        role.is_count |= position == 1
    elif node.op in ("GRU", "LSTM", "RNN") and position == _SEQUENCE_LENGTHS:
        role.limit = _least_size(node.x, slice(1)) + 1
    elif node.op in _TAKES_SIZES:
        role.is_count |= position > 0 or node.op not in PARAMETERS


def _becomes_a_fill(graph: Graph, inverted: Value) -> bool:
    """Whether it is multiplied by a large negative number, or picks where one goes."""
    return any(
        (node.op == "Cast" and node.y.dtype == BOOL)
        or (node.op == "Mul" and any((v.scalar or 0) <= _LEAST_FILL for v in node.operands))
        for node in graph.consumers[inverted]
    )


def _index_limit(node: Node, position: int) -> int | None:
    if node.op in ("Gather", "GatherElements", "ScatterElements") and position == 1:
        return _least_size(node.x, slice(node["axis"], node["axis"] + 1 or None))
    if node.op in ("GatherND", "ScatterND") and position == 1:
        first, depth = node.get("batch_dims") or 0, _least_size(node.operands[1], slice(-1, None))
        return _least_size(node.x, slice(first, first + depth))
    if node.op == "OneHot" and position == 0:
        return int(node.operands[1].scalar or 1)
    if table := _TABLES.get((node.op, position)):
        rows = _least_size(node.inputs[table] or node.x, slice(1))
        if node.op == "com.microsoft::RotaryEmbedding" and node.operands[1].dims == (1,):
            return max(1, rows - _least_size(node.x, slice(-2, -1)) + 1)  # The first of a run.
        return rows
    if node.op == "RoiAlign" and position == 2:
        return _least_size(node.x, slice(1))
    return None


def _least_size(value: Value, axes: slice) -> int:
    """The smallest size on some axes, and at least 1. An open size counts as 1."""
    dims = (value.dims or ())[axes]
    return max(1, min((dim if isinstance(dim, int) else 1 for dim in dims), default=1))
