"""Rotary and sinusoidal embeddings that are computed from positions at run time.

At position 1,000, float16 misses an angle by up to a quarter of a radian.
"""

from __future__ import annotations

from opfit.analysis.work import macs
from opfit.ir.graph import FLOATS, Graph, nodes_between

_REASON = "It turns a position into an angle, whose phase the device's numbers would lose."
_MOST_WORK = 0.005


def position_angles(graph: Graph) -> dict[str, str]:
    """The names of each Sin and Cos of nothing but integer inputs, and of the nodes before it."""
    exact, waves = {x for x in graph.inputs.values() if x.dtype not in FLOATS}, []
    for node in graph.nodes if exact else ():
        if exact.issuperset(node.activations):
            exact.update(node.outputs)
            waves += [node.y] * (node.op in ("Cos", "Sin"))
    nodes = nodes_between((), waves)
    if not nodes or sum(map(macs, nodes)) > _MOST_WORK * sum(map(macs, graph.nodes)):
        return {}
    return dict.fromkeys((node.name for node in nodes), _REASON)
