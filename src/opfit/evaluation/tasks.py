"""The measure that a model's user cares about, chosen by the form of its outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opfit.analysis.input_roles import role_of
from opfit.analysis.work import macs
from opfit.evaluation.detections import Detections
from opfit.evaluation.measures import Decisions, Embedding, Masks, NextToken, Task, Tensors, TopOne
from opfit.evaluation.outputs import light_tail
from opfit.evaluation.padding import Padding
from opfit.ir.graph import Array, Graph, Node, Value
from opfit.ir.schemas import MOVERS

_EMBEDDING_NAME = re.compile(r"embed|feat|hidden|pool|latent|descriptor", re.IGNORECASE)
_CLASS_NAME = re.compile(r"logit|prob|score|class|cls|label|pred|softmax", re.IGNORECASE)
_QUANTITY_NAME = re.compile(
    r"box|coord|landmark|keypoint|regress|depth|heat|flow|pose", re.IGNORECASE
)
_NORMS = ("LayerNormalization", "RMSNormalization", "LpNormalization", "ReduceL2", "Sqrt")
_SCALINGS = {*MOVERS, "Add", "Cast", "DequantizeLinear", "Mul", "QuantizeLinear", "Resize"}
_LEAST_WIDTH, _LEAST_SIDE, _MOST_MASK_CLASSES = 16, 16, 256


def find_task(
    graph: Graph,
    watched: Mapping[str, Value],
    references: Sequence[Tensors],
    padding: Mapping[str, Padding],
) -> Task | None:
    """That of the first output that has one. None where no such measure would mean anything."""
    seen = {name: np.stack([each[name] for each in references]) for name in watched}
    found = (
        task
        for name, y in watched.items()
        for task in _candidates(graph, name, y, seen, padding.get(name))
    )
    return Detections.among(seen) or next(found, None)


def _candidates(
    graph: Graph, name: str, y: Value, seen: Mapping[str, Array], padding: Padding | None
) -> Iterator[Task]:
    tail, x = light_tail([y]), seen[name]
    ops = {node.op for node in tail}
    sizes = [size for size in y.shape[1:] if size > 1]
    is_unit = bool(x.min() >= 0 and x.max() <= 1)
    is_softmax = "LogSoftmax" in ops or ("Softmax" in ops and is_unit)
    is_sigmoid = "Sigmoid" in ops and is_unit and not is_softmax
    if _QUANTITY_NAME.search(name):
        return
    is_vector = y.rank in (2, 3) and max(sizes[-1:], default=0) >= _LEAST_WIDTH
    is_normalized = not ops.isdisjoint(_NORMS) and not _CLASS_NAME.search(name)
    if (
        is_vector
        and not (is_softmax or is_sigmoid)
        and (is_normalized or _EMBEDDING_NAME.search(name))
    ):
        yield Embedding((name,), padding)
    classes = _last_channels(y, tail)
    if y.rank == 4 and sorted(y.shape[1:])[1] >= _LEAST_SIDE:
        axis = 3 if y.shape[3] in (1, classes) and y.shape[1] not in (1, classes) else 1
        is_alone = sum(each.ndim == 5 for each in seen.values()) == 1
        # Three channels are more often a picture, and several maps a detector's raw heads.
        has_logits = is_alone and y.shape[axis] == classes and classes not in (1, 3)
        is_mask = y.shape[axis] == 1 if is_sigmoid else is_softmax or has_logits
        if is_mask and y.shape[axis] <= _MOST_MASK_CLASSES:
            yield Masks((name,), axis)
    elif is_sigmoid and len(sizes) <= 1 and y.size // y.shape[0] in (1, classes):
        yield Decisions((name,))
    elif sizes and (is_softmax or sizes[-1] == classes) and not is_sigmoid:
        if len(sizes) == 1:
            if is_softmax or _CLASS_NAME.search(name) or np.ptp(x.reshape(-1, sizes[0]).argmax(1)):
                yield TopOne((name,), sizes[0])
        elif y.rank == 3 and (tokens := _tokens(graph, y)):
            yield NextToken((name,), tokens, padding)
        elif y.rank == 3 and (is_softmax or padding):
            yield TopOne((name,), sizes[-1], padding)


def _last_channels(y: Value, tail: Sequence[Node]) -> int | None:
    """Of the product that gives the output, if only scalings and scores come after it."""
    if any(
        node.op not in {*_SCALINGS, "LogSoftmax", "Sigmoid", "Softmax", "GlobalAveragePool"}
        for node in tail
    ):
        return None
    ends = (y, *(x for node in tail for x in node.activations))
    products = {x.producer for x in ends if x.producer and macs(x.producer) and x.static and x.rank}
    widths = {node.y.shape[1 if node.op.startswith("Conv") else -1] for node in products}
    return widths.pop() if len(widths) == 1 else None


def _tokens(graph: Graph, y: Value) -> str | None:
    """The input that holds, for each position, one of the tokens that the output scores."""
    for name, x in graph.inputs.items():
        if x.dims == y.shape[:2] and x.dtype.kind == "i" and role_of(graph, x).limit == y.shape[2]:
            return name
    return None
