"""Properties of any node: its tensors' ranks, sizes and types, and which of them are constant."""

from __future__ import annotations

from opfit.analysis.bounds import bounds
from opfit.ir.graph import INT64, OPAQUE, Node, Value
from opfit.ir.schemas import COMPARISONS, PARAMETERS
from opfit.ir.types import type_name
from opfit.targets.properties.reading import OPEN, Open, is_constant, rank, reads, reads_any, size

_INDEX_INPUTS: dict[str, tuple[int, ...]] = {
    **{op: tuple(range(1, len(names) + 1)) for op, names in PARAMETERS.items() if op != "Clip"},
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"), (1,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (4,)),
    "ConstantOfShape": (0,),
    "MaxUnpool": (1, 2),
    "NonMaxSuppression": (2,),
    "OneHot": (0, 1),
    "RoiAlign": (2,),
    "STFT": (1, 3),
}
INDEX_OUTPUTS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size"), 0),
    **dict.fromkeys(("MaxPool", "TopK"), 1),
}
_PREDICATES = COMPARISONS | {"IsInf", "IsNaN"}
_QUANTIZED_PRODUCTS = ("QLinearConv", "QLinearMatMul")


def data_inputs(node: Node) -> list[Value]:
    """The inputs that are not indices, axes or shapes."""
    skipped = _INDEX_INPUTS.get(node.op, ())
    given = enumerate(node.explicit_inputs if node.op == "If" else node.inputs)
    return [value for index, value in given if value and index not in skipped]


def typed_inputs(node: Node) -> list[Value]:
    """The inputs that a type list is about: not a selector, nor an exponent that is a number."""
    values = data_inputs(node)
    if node.op in ("Where", "If"):
        return values[1:]
    return values[:1] if node.op == "Pow" and values[1].constant else values


def second_input(node: Node) -> Value | None:
    """The weights, slope or indices."""
    return node.input(3 if node.op in _QUANTIZED_PRODUCTS else 1)


def _activations(node: Node) -> list[Value]:
    values = (*data_inputs(node), *node.outputs)
    return [value for value in values if not (value.constant or value.folds_once_pinned)]


@reads_any
def operator(node: Node) -> str:
    """The operator's name in the file."""
    return node.written_as[0] if node.written_as else node.op


@reads_any
def inputs(node: Node) -> int:
    return len(node.operands)


@reads_any
def live_inputs(node: Node) -> bool:
    return not any(value.constant or value.folds_once_pinned for value in node.operands)


@reads_any
def outputs(node: Node) -> int:
    return len(node.outputs)


@reads_any
def types(node: Node) -> tuple[str, ...]:
    values = typed_inputs(node)
    if node.op in _QUANTIZED_PRODUCTS:
        values = values[:1]  # The bias is always int32.
    if node.op not in _PREDICATES:
        values += [y for index, y in enumerate(node.outputs) if index != INDEX_OUTPUTS.get(node.op)]
    return tuple(type_name(value.dtype) for value in values if value.dtype != OPAQUE)


@reads_any
def ranks(node: Node) -> tuple[int | str, ...]:
    return tuple(OPEN if v.dims is None else len(v.dims) for v in _activations(node))


@reads
def input_rank(node: Node) -> int:
    return rank(node.x)


@reads_any
def output_rank(node: Node) -> int:
    return rank(node.y)


@reads_any
def operand_ranks(node: Node) -> tuple[int, ...]:
    return tuple(map(rank, node.operands[:2]))


@reads_any
def batch(node: Node) -> tuple[int | str, ...]:
    """A vector or a scalar has none."""
    firsts = (v.dims[0] if v.dims else None for v in _activations(node) if _has_batch(v))
    return tuple(first if isinstance(first, int) else OPEN for first in firsts)


def _has_batch(value: Value) -> bool:
    return value.dims is None or len(value.dims) > 1


@reads_any
def sizes(node: Node) -> tuple[int | str, ...]:
    dims = (dim for v in _activations(node) for dim in ((None,) if v.dims is None else v.dims))
    return tuple(dim if isinstance(dim, int) else OPEN for dim in dims)


@reads
def channels(node: Node) -> int | None:
    return size(node.y, 1) if rank(node.y) > 3 else None


@reads
def height(node: Node) -> int | None:
    return size(node.x, -2) if rank(node.x) > 3 else None


@reads
def keeps_rank(node: Node) -> bool:
    return rank(node.x) == rank(node.y)


@reads_any
def empty(node: Node) -> bool:
    return any(0 in (value.dims or ()) for value in (*data_inputs(node), *node.outputs))


@reads_any
def equal_types(node: Node) -> bool:
    return len({value.dtype for value in data_inputs(node)}) <= 1


@reads
def equal_ranks(node: Node) -> bool:
    return len(set(map(rank, node.operands))) <= 1


@reads
def equal_shapes(node: Node) -> bool:
    return _same_shape(node.operands)


def _same_shape(values: list[Value]) -> bool:
    if len(set(map(rank, values))) > 1:
        return False
    columns = [set(column) for column in zip(*(value.dims or () for value in values))]
    if any(sum(isinstance(dim, int) for dim in column) > 1 for column in columns):
        return False
    if any(len(column) > 1 or None in column for column in columns):
        raise Open
    return True


@reads
def matching_branches(node: Node) -> bool:
    pairs = list(zip(*(body.graph.outputs.values() for body in node.bodies)))
    return all(len({v.dtype for v in pair}) == 1 and _same_shape(list(pair)) for pair in pairs)


@reads
def constant_parameters(node: Node) -> bool:
    return node.op not in PARAMETERS or is_constant(*node.inputs[1:])


@reads
def constant_first(node: Node) -> bool:
    return is_constant(node.x)


@reads_any
def constant_weights(node: Node) -> bool:
    return is_constant(second_input(node))


@reads_any
def constant_others(node: Node) -> bool:
    return is_constant(*node.inputs[1:])


@reads
def constant_result(node: Node) -> bool:
    return is_constant(*node.outputs)


@reads_any
def weight_rank(node: Node) -> int | None:
    weights = second_input(node)
    return rank(weights) if weights else None


@reads
def weight_axes(node: Node) -> int | None:
    weights = second_input(node)
    return sum(size(weights, axis) != 1 for axis in range(rank(weights))) if weights else None


@reads
def negative_input(node: Node) -> bool:
    return bounds(node.x).low < 0


@reads
def wide_integers(node: Node) -> bool:
    wide = [value for value in node.outputs if value.dtype == INT64]
    return not all(bounds(value).within(-(2**31), 2**31 - 1) for value in wide)
