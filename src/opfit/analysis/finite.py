"""Which nodes may read an infinity or a NaN although the model works as meant.

A rewrite that multiplies by zeros would spread such a value, so it must keep off these nodes.
Where a value that is not finite would ruin the original's outputs too, no sane input has one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from opfit.analysis.bounds import bounds
from opfit.analysis.caching import graph_analysis
from opfit.analysis.work import has_weights, macs
from opfit.ir.graph import FLOATS, Graph, Node, Value
from opfit.ir.schemas import COMPARISONS, MOVERS, RESHAPES

_MAX_EXPONENT = 88
_MAX_CONSTANT_SIZE, _MAX_TABLE_SIZE = 2**22, 2**16  # Larger ones are weights, and are not read.
_RESTRICTED = ("Acos", "Acosh", "Asin", "Atanh", "Cosh", "Sinh", "Tan", "ReduceLogSum")
_TESTS = ("IsInf", "IsNaN")
_GUARDS = frozenset({"Clip", "Max", "Min", "Where", "ai.onnx.ml::Imputer", *_TESTS})
"""What a model puts behind an input that it expects such values in."""
_PROPAGATING = RESHAPES | {
    *("Abs", "Add", "AveragePool", "Concat", "CumSum", "Expand", "GlobalAveragePool", "LeakyRelu"),
    *("Mul", "Neg", "Pad", "ReduceMean", "ReduceSum", "Resize", "Sub", "Sum", "Tile", "Transpose"),
}
"""One value that is not finite in an input leaves one in the output."""


@graph_analysis
def guarded_inputs(graph: Graph) -> frozenset[Value]:
    """The float inputs that the model cleans up before any layer reads them."""
    guards = (node for node in graph.nodes if node.op in _GUARDS or _tests_itself(node))
    guarded = _upstream((x for node in guards for x in node.activations), _passes_floats)
    masked = (node.x for node in graph.nodes if node.op == "Softmax" and node.x.made_by("Add"))
    guarded |= _upstream(masked, lambda node: node.op in MOVERS or node.op == "Add")
    return frozenset(x for x in graph.inputs.values() if x in guarded and x.dtype in FLOATS)


def non_finite_readers(graph: Graph) -> frozenset[Node]:
    return _non_finite(graph)[0]


def non_finite_values(graph: Graph) -> frozenset[Value]:
    """Of the tensors that are computed at run time."""
    return _non_finite(graph)[1]


@graph_analysis
def _non_finite(graph: Graph) -> tuple[frozenset[Node], frozenset[Value]]:
    """Values start at a guarded input, a constant, a test for them, or an operator that may leave
    its domain. They end at a layer with weights, which spreads one to its whole output."""
    absorbing = (n for n in graph.nodes if n.op not in _PROPAGATING and not has_weights(n))
    absorbed = [*(x for node in absorbing for x in node.operands), *graph.outputs.values()]
    harmless = _upstream(absorbed, lambda node: not macs(node))
    unsafe = set(guarded_inputs(graph))
    unsafe.update(node.x for node in graph.nodes if node.op in _TESTS or _tests_itself(node))
    picked = (x for node in graph.nodes if node.op == "Where" for x in node.operands[1:])
    guarded = _upstream(picked, lambda node: node.op in _PROPAGATING or node.op == "Cast")
    readers = set()
    for node in graph.nodes:
        if has_weights(node) or (node.y not in harmless and node.op in _PROPAGATING):
            continue
        if not unsafe.isdisjoint(node.operands) or _reads_special_constant(node):
            readers.add(node)
        # A row of nothing but -inf makes a Softmax give NaN, which only a guard can make sane.
        cleans = node.y not in guarded if node.op == "Softmax" else _cleans(node)
        if (node in readers and not macs(node) and not cleans) or leaves_domain(node):
            unsafe.update(node.outputs)
    return frozenset(readers), frozenset(unsafe)


def _upstream(values: Iterable[Value], passes: Callable[[Node], bool]) -> set[Value]:
    found = set(values)
    pending = list(found)
    while pending:
        node = pending.pop().producer
        if node and passes(node):
            earlier = set(node.activations) - found
            found |= earlier
            pending += earlier
    return found


def _passes_floats(node: Node) -> bool:
    """A condition counts too: `Where(depth < 4, ...)` guards against what `depth` holds."""
    return not macs(node)


def _tests_itself(node: Node) -> bool:
    return node.op in COMPARISONS and node.inputs[0] is node.inputs[1]


def _reads_special_constant(node: Node) -> bool:
    most = _MAX_TABLE_SIZE if node.op == "Gather" else _MAX_CONSTANT_SIZE
    floats = (x for x in node.operands if x.constant and x.dtype in FLOATS and x.size <= most)
    fill = node.attrs.get("constant_value", 0)
    return not all(np.isfinite(x.data).all() for x in floats) or fill in (-np.inf, np.inf)


def _cleans(node: Node) -> bool:
    """Whether the result is sound whatever was read. An index is not: it may be found anew."""
    if node.y.dtype not in FLOATS:
        return node.op not in ("ArgMax", "ArgMin", *RESHAPES, "Transpose")
    return node.op == "Cast" and node.x.dtype not in FLOATS


def leaves_domain(node: Node) -> bool:
    """Whether a node may make an infinity or a NaN of finite inputs."""
    if node.y.dtype not in FLOATS:
        return False
    match node.op:
        case "Div" | "Reciprocal" | "Mod":
            divisor = node.operands[-1]
            if divisor.constant:
                return not divisor.data.all()
            return bounds(divisor).low <= 0 <= bounds(divisor).high
        case "Log":
            return bounds(node.x).low <= 0
        case "Sqrt":
            return bounds(node.x).low < 0
        case "Exp":
            return bounds(node.x).high >= _MAX_EXPONENT
        case "Pow":
            exponent = node.operands[1].scalar
            is_polynomial = exponent is not None and exponent >= 0 and exponent % 1 == 0
            return not is_polynomial and bounds(node.x).low <= 0
    return node.op in _RESTRICTED
