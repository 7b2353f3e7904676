"""A graph's work as a device meets it, once its compiler has fused what it can."""

from __future__ import annotations

from collections.abc import Mapping

from opfit.analysis.caching import graph_analysis
from opfit.analysis.idioms import find_idioms
from opfit.cost.work import Work, work_of
from opfit.ir.graph import Graph, Node
from opfit.targets.devices import Device
from opfit.targets.schemes import Scheme

_FREE = ("QuantizeLinear", "DequantizeLinear", "Identity", "Dropout")
_AFFINE = ("Add", "Mul")
_CURVES = ("Clip", "Erf", "HardSigmoid", "Sigmoid", "Tanh")


@graph_analysis
def node_work(graph: Graph) -> Mapping[Node, Work]:
    """Of the nodes that compute something at run time."""
    return {n: work_of(n) for n in graph.nodes if n.op not in _FREE and not n.y.constant}


def layer_work(graph: Graph, scheme: Scheme | None, device: Device) -> Mapping[Node, Work]:
    """An idiom is the work of one of its nodes, and a node that is fused into a layer has none."""
    work = dict(node_work(graph))
    if scheme is None:
        return work
    in_idioms: dict[Node, Work | None] = {}
    for idiom in find_idioms(graph):
        if idiom.name in scheme.idioms or idiom.name in device.idioms:
            # The curve's node says which engine it is for.
            main = next((node for node in idiom.nodes if node.op in _CURVES), idiom.nodes[-1])
            in_idioms |= dict.fromkeys(idiom.nodes)
            in_idioms[main] = Work("curve", 2 * idiom.y.size if idiom.y.static else 0)
    # A Relu after an Add costs no time, even where it is rounded.
    fusions = {"Add": ("Relu",), **scheme.fusions, **device.fusions}
    for node in (node for node in graph.nodes if node.op in fusions):
        last = graph.sole_consumer(node.y)
        while last and last.op in fusions[node.op] and len(last.activations) == 1:
            work.pop(last, None)
            last = graph.sole_consumer(last.y) if last.op in _AFFINE else None
    return {node: each for node, each in (work | in_idioms).items() if each}
