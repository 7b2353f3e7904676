"""One step of a decoder as a static graph: tokens, a position and a cache in; new rows out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opfit.analysis.work import macs
from opfit.errors import OpfitError
from opfit.evaluation.state import NEW_ROWS
from opfit.formats.onnx.pins import require_static
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import Graph, Node, Origin, Value
from opfit.ir.schemas import ELEMENTWISE
from opfit.ir.shape_inference import ShapeError
from opfit.results.plan import PlanCache
from opfit.rewrites.base import Declined, Rewriter
from opfit.rewrites.decompose.contrib.attention import open_multi_head_attention
from opfit.rewrites.decompose.contrib.group_query_attention import attend_to_cache
from opfit.rewrites.decompose.onnx_functions import open_attention
from opfit.specialize.decoder import FUSED_PASTS, GROUP_QUERY, Decoder
from opfit.specialize.positions import POSITION, Positions, on_host
from opfit.specialize.sizes import renewed, specialize

_HOST_REASON = "It makes a mask or positions from the count of earlier tokens."
_PRODUCTS = ("Gemm", "MatMul", "com.microsoft::MatMulNBits")


class Step(NamedTuple):
    graph: Graph
    host: dict[str, str]
    """The nodes that make masks and positions, by name, each with the reason."""
    counted: dict[str, Value]
    """What those nodes give, under names that are the same for a step of any length."""


def new_rows(cache: PlanCache) -> PlanCache:
    """A cache as a step has it. The name tells that its output is no longer the whole."""
    return PlanCache(cache.input, cache.output + NEW_ROWS, cache.axis)


def static_step(decoder: Decoder, length: int, context: int, others: Mapping[str, Value]) -> Step:
    """`length` tokens after at most `context - length` others. It gives the logits of them all."""
    require_static({cache.input: decoder.cache_input(cache, 1) for cache in decoder.caches})
    require_static(others)
    try:
        graph = _step(decoder, length, context - length, others)
    except (ShapeError, Declined, OpfitError) as error:
        why = error.cause.rstrip(".") if isinstance(error, OpfitError) else error
        raise OpfitError(
            f"The decoder cannot take {length} of {context} tokens in one step: {why}.",
            "Give a --context that the model was trained for, or try --prefill 1.",
        ) from None
    graph, names, results = on_host(graph)
    return Step(graph, dict.fromkeys(names, _HOST_REASON), results)


def with_last_logits(graph: Graph, logits: str) -> Graph:
    """Only the last token's, and so the head runs on one row."""
    b, y = Builder(), graph.outputs[logits]

    def last_row(value: Value, is_past_head: bool) -> Value:
        node = value.producer
        if node and not is_past_head and _keeps_rows(node):
            row = last_row(node.activations[0], node.op in _PRODUCTS)
            return renewed(node, [x if x is None or x.constant else row for x in node.inputs])[0]
        b.origin = Origin((f"{logits}/last_row",))
        return b.slice(value, 1, value.shape[1] - 1, value.shape[1])

    return graph.with_outputs({**graph.outputs, logits: last_row(y, False)})


def _keeps_rows(node: Node) -> bool:
    if len(node.activations) != 1 or node.activations[0].shape[:2] != node.y.shape[:2]:
        return False
    if node.op in _PRODUCTS:
        return not node.x.constant
    return node.op in ELEMENTWISE and all(x.rank < 2 for x in node.operands if x.constant)


def _step(decoder: Decoder, length: int, past: int, others: Mapping[str, Value]) -> Graph:
    source = decoder.graph
    sized = {n: _sized(decoder, length, n, others) for n in (past, past // 2)}
    full, positions = sized[past], Positions(decoder, length, sized)
    fed = [decoder.tokens, *(cache.input for cache in decoder.caches), *others]
    inputs = {name: full[source.inputs[name]] for name in fed}
    names = [decoder.logits, *(cache.output for cache in decoder.caches)]
    graph = Graph(inputs, {name: full[source.outputs[name]] for name in names}, source.domains)

    # What became a parameter, such as a shape, is no longer read, and stays as it is.
    read = {x for node in graph.nodes for x in _data_operands(node) if x.constant}
    varying = {new: old for old, new in full.items() if new in read and positions.varies(old)}
    swaps = {new: positions.at_run_time(old) for new, old in varying.items()}
    graph = rebuild(graph, lambda old, node: _opened(old, node, positions), swaps)

    caches = {inputs[cache.input] for cache in decoder.caches}
    graph = _with_masks(graph, caches, positions)
    outputs = {decoder.logits: graph.outputs[decoder.logits]}
    for cache in decoder.caches:
        joint = graph.outputs[cache.output].made_by("Concat")
        if joint is None:
            raise Declined(f"{cache.output!r} is not its past and its new rows joined")
        outputs[new_rows(cache).output] = joint.operands[1]
    tokens = {decoder.tokens: inputs.pop(decoder.tokens), POSITION: positions.input}
    return Graph(tokens | inputs, outputs, source.domains)


def _sized(
    decoder: Decoder, length: int, past: int, others: Mapping[str, Value]
) -> dict[Value, Value]:
    inputs = decoder.graph.inputs
    given = {decoder.tokens: Value(inputs[decoder.tokens].dtype, (1, length), decoder.tokens)}
    given |= {cache.input: decoder.cache_input(cache, past) for cache in decoder.caches}
    given |= {name: value.twin(name) for name, value in others.items()}
    given |= {name: Value.of(data, name) for name, data in decoder.counts(past, length).items()}
    return specialize(decoder.graph.nodes, {inputs[name]: x for name, x in given.items()})


def _data_operands(node: Node) -> list[Value]:
    """Less the lengths that GroupQueryAttention takes, which the position replaces."""
    lengths = node.inputs[5:7] if node.op == GROUP_QUERY else ()
    return [x for x in node.operands if x not in lengths]


def _opened(old: Node, node: Node, positions: Positions) -> Sequence[Value] | None:
    """Fused attention as plain nodes, since its cache and mask have to be reached."""
    if old.op not in FUSED_PASTS or not old.input(FUSED_PASTS[old.op]):
        return None
    b = Rewriter()
    b.origin = node.origin
    if node.op != GROUP_QUERY:
        return (open_attention if node.op == "Attention" else open_multi_head_attention).apply(
            b, node
        )
    window = max(node.attrs.get("local_window_size", 0), 0)
    mask = positions.hiding(b.constant(0, node.x.dtype), window)
    return attend_to_cache(b, node, positions.own, mask)


def _with_masks(graph: Graph, caches: set[Value], positions: Positions) -> Graph:
    """Each Softmax over a cache hides its unused slots: in the mask that it has, or else anew."""
    keys, scores, counted = set(caches), set[Value](), {positions.input}
    for node in graph.nodes:
        if node.activations and counted.issuperset(node.activations):
            counted.update(node.outputs)
        elif not keys.isdisjoint(node.operands):
            (scores if macs(node) else keys).update(node.outputs)
        elif not scores.isdisjoint(node.operands) and not macs(node) and node.op != "Softmax":
            scores.update(node.outputs)
    b = Builder()

    def mask(old: Node, node: Node) -> Sequence[Value] | None:
        if old.op != "Softmax" or old.x not in scores:
            return None
        x, own = node.x, b.constant(0, node.x.dtype)
        b.origin = Origin((f"{node.name}/mask",))
        if (add := x.made_by("Add")) and add.operands[1] in counted and add.x.dims == x.dims:
            (x, own), b.origin = add.operands, add.origin
        masked = b.add(x, positions.hiding(own))
        if masked.dims != x.dims:
            raise Declined(f"the scores of {node.name!r} are not of [..., tokens, keys]")
        return node.with_inputs([masked]).outputs

    return rebuild(graph, mask)
