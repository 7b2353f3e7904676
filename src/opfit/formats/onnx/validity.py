"""What makes a node meaningless, beyond what ONNX's shape inference notices.

It is checked once, as the node is read, so that no later pass has to doubt a node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import onnx
from msgspec import Struct

from opfit import limits
from opfit.errors import OpfitError
from opfit.ir.graph import SMALL_BYTES, Dim, Graph, Node, Value
from opfit.ir.opsets import FLATTENS
from opfit.ir.schemas import OLDEST_OPSET, PARAMETERS, POOLS, attribute_types, schema
from opfit.ir.shape_inference import ShapeError

_Option = onnx.defs.OpSchema.FormalParameterOption
# Far beyond any real window or count, and small enough that products of a few do not overflow.
_COUNT = range(1, 2**20 + 1)
# ONNX checks an axis only after narrowing it to 32 bits.
_AXIS = range(-limits.MAX_RANK, limits.MAX_RANK + 1)
_RANGES = {
    **dict.fromkeys(("blocksize", "dilations", "group", "hidden_size", "kernel_shape"), _COUNT),
    **dict.fromkeys(("axes", "axis", "perm"), _AXIS),
    "block_size": range(_COUNT.stop),
    "sampling_ratio": range(limits.MAX_UNROLL + 1),
    "strides": _COUNT,
}


class _Form(Struct, frozen=True):
    is_read: bool
    """A model of an older opset is read if none of its operators has changed since."""
    inputs: range
    outputs: range
    optional_inputs: frozenset[int]
    required_attributes: frozenset[str]


@cache
def _form(op: str, opset: int) -> _Form | None:
    defined = schema(op, opset)
    if defined is None:
        return None
    oldest_read = schema(op, max(opset, OLDEST_OPSET))
    return _Form(
        oldest_read is not None and oldest_read.since_version == defined.since_version,
        range(defined.min_input, defined.max_input + 1),
        range(defined.min_output, defined.max_output + 1),
        frozenset(
            i for i, formal in enumerate(defined.inputs) if formal.option == _Option.Optional
        ),
        frozenset(name for name, formal in defined.attributes.items() if formal.required),
    )


def require_form(
    op: str,
    opset: int,
    inputs: Sequence[Value | None],
    attributes: Iterable[onnx.AttributeProto],
    outputs: int,
) -> None:
    """Hold a node as the file has it against its operator's signature, or raise `ShapeError`."""
    _require(bool(op), "it names no operator")
    _require(outputs > 0, "it has no output")
    if (form := _form(op, opset)) is None:
        return
    _require(form.is_read, f"opfit reads its definitions from opset {OLDEST_OPSET} on")
    given, types = {a.name: a.type for a in attributes}, attribute_types(op, opset)
    # As in memory, a parameter may be an attribute at any opset. Examples of rewrites use that.
    lifted = given.keys() & {FLATTENS, *PARAMETERS.get(op, ())} - types.keys()
    _require(len(inputs) in form.inputs or bool(lifted), "that is the wrong number of inputs")
    _require(outputs in form.outputs, "it has the wrong number of outputs")
    if None in inputs:
        omitted = {index for index, value in enumerate(inputs) if value is None}
        # Exporters leave out Resize's `roi` and `scales` at opsets that still require them.
        _require(omitted <= form.optional_inputs or op == "Resize", "a required input is empty")
    for name, kind in given.items():
        if kind != types.get(name) and name not in lifted:
            problem = "has the wrong type" if name in types else f"is unknown at opset {opset}"
            raise ShapeError(f"its attribute {name!r} {problem}")
    if missing := form.required_attributes.difference(given):
        raise ShapeError(f"it lacks the attribute {min(missing)!r}")


def require_sense(node: Node) -> None:
    """Raise `ShapeError` if a node's sizes contradict each other."""
    for output in node.outputs:
        if output.dims and output.rank > limits.MAX_RANK:
            raise ShapeError(f"its result has more than {limits.MAX_RANK} axes")
    if node.attrs and schema(node.op):
        for name in sorted(node.attrs.keys() & _RANGES.keys()):
            given, allowed = node.attrs[name], _RANGES[name]
            numbers = given if isinstance(given, tuple) else (given,)
            is_allowed = all(allowed.start <= number < allowed.stop for number in numbers)
            _require(is_allowed, f"{name} is out of range")
    if (rule := _RULES.get(node.op)) and all(value.dims is not None for value in node.operands):
        rule(node)


def misstates_its_kernel(node: Node) -> bool:
    """Such a convolution cannot run, but it is read, since targets have a rule on it to report."""
    if node.op not in ("Conv", "ConvTranspose") or not node.operands[1].static:
        return False
    return node["kernel_shape"] not in (None, (), node.operands[1].shape[2:])


def require_true_kernels(graph: Graph) -> None:
    for node in filter(misstates_its_kernel, graph.walk()):
        raise OpfitError(
            f"Node {node.name!r} ({node.op}) has the kernel_shape {list(node['kernel_shape'])}, "
            f"but weights of {list(node.operands[1].shape)}.",
            "Remove the attribute, or export the model again.",
        )


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ShapeError(otherwise)


def _size(value: Value, axis: int) -> Dim:
    return (value.dims or ())[axis]


def _agree(first: Dim, second: Dim, factor: int = 1) -> bool:
    """Whether `first` can be `factor` times `second`."""
    return not isinstance(first, int) or not isinstance(second, int) or first == second * factor


def _window(node: Node) -> None:
    _require(node.x.rank > 2, "it needs a batch, a channel and a spatial axis")
    _require(
        node["auto_pad"] in ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID", ""), "bad auto_pad"
    )
    if all(value.static and value.size for value in node.operands):
        _require(node.y.static and node.y.size > 0, "its window is larger than its padded input")


def _convolution(node: Node) -> None:
    _window(node)
    x, weights, group = node.x, node.operands[1], node["group"]
    _require(x.rank == weights.rank, "the weights have another rank than the input")
    factor = group if node.op == "Conv" else 1
    expected = _size(weights, 1 if node.op == "Conv" else 0)
    _require(_agree(_size(x, 1), expected, factor), "the weights are for other input channels")
    if weights.static:
        _require(weights.shape[0] % group == 0, "the groups do not divide the channels")
    if (bias := node.input(2)) and node.y.dims:
        _one_for_each(bias, _size(node.y, 1))


def _one_for_each(value: Value, channels: Dim) -> None:
    fits = value.rank == 1 and _agree(_size(value, 0), channels)
    _require(fits, f"{value.name!r} must have one number for each channel")


def _per_channel(node: Node) -> None:
    for value in node.operands[1:]:
        _one_for_each(value, _size(node.x, 1))


def _spreads(value: Value | None, over: Value) -> None:
    if value and value.dims is not None and over.dims is not None:
        pairs = zip(reversed(value.dims), reversed(over.dims))
        fits = value.rank <= over.rank and all(a == 1 or _agree(a, b) for a, b in pairs)
        _require(fits, f"{value.name!r} does not broadcast to {list(over.dims)}")


def _spread_over_input(node: Node) -> None:
    for value in node.operands[1:]:
        _spreads(value, node.x)


def _gemm(node: Node) -> None:
    inner = _size(node.x, 0 if node["transA"] else 1)
    _require(
        _agree(inner, _size(node.operands[1], 1 if node["transB"] else 0)), "inner sizes differ"
    )
    _spreads(node.input(2), node.y)


def _gather(node: Node) -> None:
    indices, size = node.operands[1], _size(node.x, node["axis"])
    if indices.constant and 0 < indices.nbytes <= SMALL_BYTES and isinstance(size, int):
        low, high = int(indices.data.min()), int(indices.data.max())
        _require(-size <= low and high < size, f"an index lies outside an axis of {size}")


_RULES: dict[str, Callable[[Node], None]] = {
    **dict.fromkeys(POOLS, _window),
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    **dict.fromkeys(("LayerNormalization", "PRelu", "RMSNormalization"), _spread_over_input),
    "Gemm": _gemm,
    "InstanceNormalization": _per_channel,
}
