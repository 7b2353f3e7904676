"""A graph's work as a device meets it, once its compiler has fused what it can."""

from __future__ import annotations

from collections.abc import Mapping

from opfit.analysis.caching import graph_analysis
from opfit.analysis.idioms import find_idioms
from opfit.cost.work import Work, work_of
from opfit.ir.graph import Graph, Node
from opfit.targets.schemes import Scheme

_FREE = ("QuantizeLinear", "DequantizeLinear", "Identity", "Dropout")


@graph_analysis
def node_work(graph: Graph) -> Mapping[Node, Work]:
    """Of the nodes that compute something at run time."""
    return {n: work_of(n) for n in graph.nodes if n.op not in _FREE and not n.y.constant}


def layer_work(graph: Graph, scheme: Scheme | None) -> Mapping[Node, Work]:
    """An idiom is the work of its last node, and a node that is fused into a layer has none."""
    work = dict(node_work(graph))
    if scheme is None:
        return work
    for idiom in find_idioms(graph):
        if idiom.name in scheme.idioms:
            for node in idiom.nodes:
                work.pop(node, None)
            work[idiom.nodes[-1]] = Work("curve", 2 * idiom.y.size if idiom.y.static else 0)
    fusions = {"Add": ("Relu",), **scheme.fusions}  # That costs no time even where it is rounded.
    for node in graph.nodes:
        last = graph.sole_consumer(node.y) if node.op in fusions else None
        if last and last.op in fusions[node.op] and len(last.activations) == 1:
            work.pop(last, None)
    return work
