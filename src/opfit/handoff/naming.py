"""Names that no script, list or config file can read as anything but a name."""

from __future__ import annotations

import re

from opfit.ir.builder import clone
from opfit.ir.graph import Graph, Namer, Origin, Value
from opfit.ir.serialize import node_names
from opfit.quantize.qdq.stage import QuantizedStage

# Vendors' files give a meaning to blanks, quotes, "$", "#", "%", "@", "*", ";", ",", "=" and "...".
_UNSAFE = re.compile(r"[^A-Za-z0-9_/.:-]|\.(?=\.)|^[-.:]|:$|^(?=INPUTS$)")


def plain(name: str) -> str:
    return _UNSAFE.sub("_", name)


def has_plain_names(graph: Graph) -> bool:
    """Of its inputs, outputs and nodes, which are all that the files for a float stage mention."""
    names = (*graph.inputs, *graph.outputs, *(node.name for node in graph.nodes))
    return not any(map(_UNSAFE.search, names))


def with_plain_names(stage: QuantizedStage, tensors: bool = True) -> QuantizedStage:
    """A copy with nodes, inputs and outputs in the same order. Plain names stay as they are."""
    graph = stage.graph
    if not stage.encodings and has_plain_names(graph):
        return stage
    given = dict.fromkeys([*graph.inputs, *graph.outputs, *graph.names.values()])
    kept = {name for name in given if not tensors or plain(name) == name}
    unique = Namer(kept)
    names = {name: name if name in kept else unique(plain(name)) for name in given}
    written = node_names(graph)
    new, nodes = clone(
        graph,
        lambda x: Value(x.dtype, x.dims, names[graph.names[x]], x.constant, x.opaque_type),
        lambda node: Origin((plain(written[node]),)),
    )
    return QuantizedStage(
        Graph(
            {names[name]: new[value] for name, value in graph.inputs.items()},
            {names[name]: new.get(value, value) for name, value in graph.outputs.items()},
            graph.domains,
        ),
        {new[value]: encoding for value, encoding in stage.encodings.items()},
        {(nodes[node], new[value]): to for (node, value), to in stage.conversions.items()},
        {nodes[node]: precision for node, precision in stage.precisions.items() if node in nodes},
    )
