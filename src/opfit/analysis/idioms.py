"""Groups of nodes that compute one known function. Targets judge them whole; `fit` fuses them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from opfit.analysis.caching import graph_analysis
from opfit.analysis.curves import recognize_curve
from opfit.ir import params
from opfit.ir.graph import FLOATS, Graph, Node, Value, nodes_between


class Idiom(Struct, frozen=True):
    """`y` is the function `name` of `x`, and nothing else reads the values in between.

    The names: Gelu, GeluTanh, HardSwish, Swish, QuickGelu, Rsqrt, Log2, Log10, LayerNorm, RMSNorm,
    L2Norm, Variance and Stack.
    """

    name: str
    x: Value
    y: Value
    nodes: list[Node]
    details: Mapping[str, Any] = {}


class IdiomRole(NamedTuple):
    """Where a node stands among the idioms of its graph, as a target's rules may ask."""

    member_of: str | None = None
    follows: str | None = None
    """The idiom that its last input comes from."""


NO_ROLE = IdiomRole()


@graph_analysis
def find_idioms(graph: Graph) -> list[Idiom]:
    """Idioms that share no node. Where two overlap, the larger wins."""
    found = [idiom for node in graph.nodes for idiom in _at(graph, node)]
    taken: set[Node] = set()
    chosen = []
    for idiom in sorted(found, key=lambda idiom: -len(idiom.nodes)):
        if taken.isdisjoint(idiom.nodes):
            taken.update(idiom.nodes)
            chosen.append(idiom)
    return chosen


@graph_analysis
def idiom_roles(graph: Graph) -> Mapping[Node, IdiomRole]:
    """The nodes that have a role, in subgraphs too."""
    member_of = {node: idiom.name for idiom in find_idioms(graph) for node in idiom.nodes}
    roles = {node: IdiomRole(name) for node, name in member_of.items()}
    for idiom in find_idioms(graph):
        for reader in graph.consumers[idiom.y]:
            if reader.operands[-1] is idiom.y and member_of.get(reader) != idiom.name:
                roles[reader] = IdiomRole(member_of.get(reader), idiom.name)
    for node in graph.nodes:
        for body in node.bodies:
            roles |= idiom_roles(body.graph)
    return roles


def _at(graph: Graph, node: Node) -> Iterator[Idiom]:
    if node.y.dtype not in FLOATS:
        return
    if curve := recognize_curve(graph, node):
        yield Idiom(*curve)
    if node.op in ("Div", "Mul") and node.x.dims is not None:
        yield from _normalization(graph, node)
    elif node.op == "ReduceMean" and (x := _centred(_square_root_of(node.x), node)):
        yield from _closed(graph, "Variance", x, node.y, axes=params.reduced_axes(node))
    elif node.op == "Concat":
        parts = [value.made_by("Unsqueeze") for value in node.operands]
        if all(part and part["axes"] == (node["axis"],) for part in parts):
            yield Idiom("Stack", node.x, node.y, [*dict.fromkeys(filter(None, parts)), node])


def _closed(graph: Graph, name: str, x: Value, y: Value, **details: Any) -> Iterator[Idiom]:
    nodes = [node for node in nodes_between([x], [y]) if node.activations]
    inner = [node.y for node in nodes if node.y is not y]
    if not graph.output_values.intersection(inner) and all(
        reader in nodes for value in inner for reader in graph.consumers[value]
    ):
        yield Idiom(name, x, y, nodes, details)


def _normalization(graph: Graph, node: Node) -> Iterator[Idiom]:
    """x / |x|, x / sqrt(mean(x²) + epsilon), or the latter on x - mean(x)."""
    norm = node.operands[1].made_by("ReduceL2") if node.op == "Div" else None
    if norm and norm.x is node.x and _keeps_axes(norm):
        yield from _closed(graph, "L2Norm", node.x, node.y, axes=params.reduced_axes(norm))
    for numerator, radicand in _over_square_root(node):
        mean_square, epsilon = _plus_scalar(radicand)
        mean = mean_square.made_by("ReduceMean")
        if not mean or not _keeps_axes(mean) or not (deviation := _square_root_of(mean.x)):
            continue
        details = {"axes": params.reduced_axes(mean), "epsilon": epsilon}
        x = _centred(deviation, mean)
        if x and x is _centred(numerator, mean):
            yield from _closed(graph, "LayerNorm", x, node.y, **details)
        elif deviation is numerator:
            yield from _closed(graph, "RMSNorm", numerator, node.y, **details)


def _over_square_root(node: Node) -> Iterator[tuple[Value, Value]]:
    """The pairs (a, b) for which the node computes a / sqrt(b)."""
    first, second = node.operands
    if node.op == "Div":
        if radicand := _base(second, 0.5):
            yield first, radicand
        return
    for numerator, factor in ((first, second), (second, first)):
        inverted = factor.made_by("Reciprocal", "Div")
        if inverted and (inverted.op == "Reciprocal" or inverted.x.scalar == 1):
            radicand = _base(inverted.operands[-1], 0.5)
        else:
            radicand = _base(factor, -0.5)
        if radicand:
            yield numerator, radicand


def _base(value: Value, exponent: float) -> Value | None:
    """What `value` is this power of."""
    node = value.producer
    if node is None:
        return None
    if node.op == "Pow" and node.operands[1].scalar == exponent:
        return node.x
    if (node.op, exponent) == ("Sqrt", 0.5):
        return node.x
    return node.x if (node.op, exponent) == ("Mul", 2) and node.x is node.inputs[1] else None


def _square_root_of(value: Value) -> Value | None:
    return _base(value, 2)


def _plus_scalar(value: Value) -> tuple[Value, float]:
    if node := value.made_by("Add"):
        for term, other in (node.operands, node.operands[::-1]):
            if other.scalar is not None:
                return term, other.scalar
    return value, 0.0


def _keeps_axes(reduction: Node) -> bool:
    return reduction["keepdims"] and reduction.x.dims is not None and len(reduction.inputs) == 1


def _centred(value: Value | None, over: Node) -> Value | None:
    """The x for which `value` is x - mean(x), over the same axes as the reduction `over`."""
    difference = value.made_by("Sub") if value else None
    mean = difference.operands[1].made_by("ReduceMean") if difference else None
    if difference and mean and mean.x is difference.x and _keeps_axes(mean):
        same_axes = over.x.dims and params.reduced_axes(mean) == params.reduced_axes(over)
        return mean.x if same_axes and len(over.inputs) == 1 else None
    return None
