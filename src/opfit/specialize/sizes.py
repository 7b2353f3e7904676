"""A graph's nodes on inputs of other sizes, with shapes inferred and constants folded anew."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from opfit.formats.onnx.custom_types import foreign_outputs
from opfit.formats.onnx.upgrade import Draft, upgrade
from opfit.ir.constant_folding import fold
from opfit.ir.graph import INT64, OPAQUE, Node, Origin, Value
from opfit.ir.opsets import FLATTENS
from opfit.ir.schemas import OPSET
from opfit.ir.shape_inference import infer

_LAST_FLATTENING_OPSET = 12


def specialize(nodes: Iterable[Node], known: dict[Value, Value]) -> dict[Value, Value]:
    """Fills `known`, which starts with the new inputs, with what stands for each value."""
    for node in nodes:
        inputs = [x and known.get(x, x) for x in node.inputs]
        if inputs != list(node.inputs):
            known.update(zip(node.outputs, renewed(node, inputs)))
    return known


def renewed(node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
    """The node's outputs on other inputs. Raises `ShapeError` if it cannot take them."""
    x = inputs[0]
    if x and x.static and node.op in ("Shape", "Size"):
        sizes = x.size if node.op == "Size" else x.shape[node["start"] : node["end"]]
        return [Value.of(np.array(sizes, INT64), node.y.name)]
    if x and node.op == "If" and x.scalar is not None:
        body = node["then_branch" if x.scalar else "else_branch"]
        captured = filter(None, inputs[len(node.explicit_inputs) :])
        inner = specialize(body.graph.nodes, dict(zip(body.captures, captured)))
        return [inner.get(y, y) for y in body.graph.outputs.values()]
    draft = _drafted(node, inputs)
    outputs = infer(draft.op, draft.inputs, draft.attrs, draft.outputs)
    if outputs[0].dtype == OPAQUE and not outputs[0].opaque_type:
        found = foreign_outputs(draft, [None] * draft.outputs)
        outputs = [old if new.dtype == OPAQUE else new for old, new in zip(node.outputs, found)]
    named = [new.twin(old.name) for old, new in zip(node.outputs, outputs)]
    made = Node(draft.op, draft.inputs, draft.attrs, named, node.origin, node.written_as)
    return fold(made) or made.outputs


def restated(
    node: Node, inputs: Sequence[Value | None], outputs: Sequence[Value], origin: Origin
) -> Node:
    """The node on other inputs, where the caller knows its outputs better than inference does."""
    draft = _drafted(node, inputs)
    return Node(draft.op, draft.inputs, draft.attrs, outputs, origin)


def _drafted(node: Node, inputs: Sequence[Value | None]) -> Draft:
    """Parameters that have become constant turn into attributes."""
    draft = Draft(node.op, list(inputs), dict(node.attrs), len(node.outputs))
    upgrade(draft, _LAST_FLATTENING_OPSET if draft.attrs.pop(FLATTENS, None) else OPSET)
    return draft
