"""The tensors by which a model is judged, and what its graph tells of each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from opfit.analysis.work import macs
from opfit.evaluation.padding import Padding
from opfit.evaluation.readout import Hints, Readout
from opfit.ir.graph import FLOATS, Array, Graph, Node, Value
from opfit.ir.schemas import RESHAPES

_MAX_TAIL = 32


def is_measurable(value: Value) -> bool:
    return value.dtype in FLOATS and value.static and value.size > 0 and not value.constant


def watched_tensors(graph: Graph, on_host: Collection[Node]) -> dict[str, Value]:
    """The outputs. For indices, or a list of varying length, the last floats that lead there."""
    watched = {name: value for name, value in graph.outputs.items() if is_measurable(value)}
    pending = [value for name, value in graph.outputs.items() if name not in watched]
    seen = set(pending)
    while pending:
        node = pending.pop().producer
        for value in node.activations if node else ():
            is_last = value.producer and (value.producer not in on_host or _is_score(value))
            if is_measurable(value) and is_last:
                watched[graph.names[value]] = value
            elif value not in seen:
                seen.add(value)
                pending.append(value)
    return watched


def light_tail(values: Collection[Value], stop: Callable[[Node], object] = macs) -> list[Node]:
    """The last nodes before some tensors, back to the first layers, readers first."""
    found: dict[Node, None] = {}
    reached = list(values)
    for value in reached:
        node = value.producer
        if node and node not in found and not stop(node) and len(found) < _MAX_TAIL * len(values):
            found[node] = None
            reached += node.activations
    return sorted(found, key=lambda node: -node.serial)


def readout_of(
    value: Value,
    references: Sequence[Array],
    feeds: Sequence[Mapping[str, Array]],
    padding: Padding | None = None,
) -> Readout:
    """How to read a tensor, from its float values on some samples."""
    has_probabilities = any(n.op in ("Sigmoid", "Softmax") for n in light_tail([value]))
    real = np.stack([padding.real(each, value.rank) for each in feeds]) if padding else True
    stacked = np.stack(references).astype(np.result_type(references[0], np.float32), copy=False)
    return Readout.of(stacked, real, Hints(_last_bias(value), has_probabilities, padding))


def _is_score(value: Value) -> bool:
    """Whether the host turns a tensor into the scores that the user's decision rests on."""
    return value.made_by("Sigmoid", "Softmax") is not None


def _last_bias(value: Value) -> Array | None:
    y = value
    while view := y.made_by(*RESHAPES):
        y = view.x
    node = y.made_by("Add", "Conv", "ConvTranspose", "Gemm")
    added = (node.operands if node.op == "Add" else node.operands[2:]) if node else ()
    bias = next((x.data for x in added if x.constant), None)
    if node is None or bias is None or not y.static or not np.isfinite(bias).all():
        return None
    if node.op.startswith("Conv"):
        bias = bias.reshape(-1, *[1] * (y.rank - 2))
    return np.broadcast_to(bias, y.shape).reshape(value.shape)
