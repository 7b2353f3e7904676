"""`extract`: one node as a model of its own, small enough to send to a vendor."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Unpack

from opfit.analysis.idioms import find_idioms
from opfit.api.loading import Pinning, load_pinned
from opfit.errors import OpfitError, suggest
from opfit.formats.onnx.pins import require_static
from opfit.formats.onnx.save import save
from opfit.formats.onnx.source import ModelLike
from opfit.ir.graph import Graph, Node
from opfit.ir.schemas import split_op
from opfit.ir.serialize import lowest_opset


def extract(
    model: ModelLike,
    node: str,
    output: str | PathLike[str] | None = None,
    **pinning: Unpack[Pinning],
) -> Path:
    """Write a node with its weights, and with the neighbours that its verdict hangs on."""
    loaded = load_pinned(model, **pinning)
    require_static(loaded.graph.inputs)
    graph, found = _find(loaded.graph, node)
    path = Path(
        output or f"{Path(loaded.source.name).stem}-{Path(split_op(found.written_op)[1]).name}.onnx"
    )
    if path.exists():
        raise OpfitError(f"{str(path)!r} exists already.", "Delete it, or name another with -o.")
    part = _part(graph, _with_context(graph, found), loaded.graph)
    try:
        save(part, path, lowest_opset(part, loaded.opset))
        loaded.require_unchanged()
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path


def _find(top: Graph, name: str) -> tuple[Graph, Node]:
    """The node, and the graph or subgraph that holds it."""
    graphs = [top, *(body.graph for node in top.walk() for body in node.bodies)]
    homes = {node.name: (graph, node) for graph in graphs for node in graph.nodes}
    if name not in homes:
        raise OpfitError(
            f"No node {name!r} is left once constants are folded.", suggest(name, homes)
        )
    return homes[name]


def _with_context(graph: Graph, node: Node) -> set[Node]:
    """The node's idiom, and the quantizers that give a quantized node its real types."""
    own = {each for each in graph.nodes if each.name == node.name}  # A TFLite operator is several.
    core = own.union(*(idiom.nodes for idiom in find_idioms(graph) if node in idiom.nodes))
    before = (value.made_by("DequantizeLinear") for member in core for value in member.operands)
    after = (reader for member in core for reader in graph.consumers[member.y])
    members = {*core, *filter(None, before), *(n for n in after if n.op == "QuantizeLinear")}
    # An operator ends in its codes. What reads them back belongs to the next.
    read = {x for member in members for x in member.operands}
    return {n for n in members if n.op != "DequantizeLinear" or n.y in read or len(own) == 1}


def _part(graph: Graph, members: set[Node], whole: Graph) -> Graph:
    nodes = [node for node in graph.nodes if node in members]
    inputs = [v for node in nodes for v in node.activations if v.producer not in members]
    read = {value for node in nodes for value in node.operands}
    outputs = [value for node in nodes for value in node.outputs if value not in read]
    names = graph.names
    return Graph(
        {names.get(value, value.name): value for value in inputs},
        {names[value]: value for value in outputs},
        whole.domains,
    )
