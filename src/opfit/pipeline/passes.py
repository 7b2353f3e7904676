"""The passes of `fit`, in the order that they run. The lists are at the end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from opfit.analysis.idioms import Idiom, IdiomRole
from opfit.analysis.own_scales import reads_an_input
from opfit.ir.builder import Builder
from opfit.ir.graph import BOOL, FLOAT32, FLOATS, Graph, Node, Value
from opfit.ir.views import view_of
from opfit.legalize.expansion import EXPANDING_PHASES
from opfit.legalize.greedy import GreedyRewriter
from opfit.legalize.opset_ceiling import OpsetCeiling
from opfit.legalize.trace import Trace
from opfit.legalize.transaction import Application
from opfit.partition.stages import Stage, joined
from opfit.pipeline.pass_manager import Context, Pass, PassResult, graph_pass
from opfit.pipeline.placement import place
from opfit.results.check import OBSTACLES
from opfit.rewrites.base import Rewrite
from opfit.rewrites.decompose.matmul import product_as_sum
from opfit.rewrites.decompose.recurrent import unroll_recurrence
from opfit.rewrites.layout.slice_hoisting import product_for_each_head
from opfit.rewrites.passes import (
    angles,
    code_types,
    float_types,
    guards,
    idioms,
    masks,
    norms,
    oversized,
    preprocessing,
    split_layers,
)
from opfit.runtime.threads import one_blas_thread

if TYPE_CHECKING:
    from opfit.quantize.config import QuantizationConfig

_MODEST_LOGITS = "attention logits stay under 5,000"


@graph_pass("decompose")
def decompose(graph: Graph, context: Context, trace: Trace) -> PassResult:
    """No-ops and duplicates go, and composite nodes that the target refuses are decomposed."""
    rewrites = context.of_phase("canonicalize", "open")
    if context.scheme and context.scheme.unrolls and unroll_recurrence.name not in context.skip:
        rewrites.append(unroll_recurrence)
    edited, applications = _greedily(rewrites, context, trace, graph)
    return PassResult(edited, applications=applications)


@graph_pass("approximate", "approximate")
def approximate(graph: Graph, context: Context, trace: Trace) -> PassResult:
    """Approximate rewrites apply where the target needs them."""
    usable = (
        r for r in context.rewrites if r.exactness == "approximate" and r.name not in context.skip
    )
    edited, applications = _greedily(usable, context, trace, graph)
    return PassResult(edited if applications else graph, applications=applications)


@graph_pass(float_types.WIDEN_FLOATS)
def widen_floats(graph: Graph, context: Context, _: Trace) -> PassResult:
    """A model that mixes 16-bit floats with float32 computes in float32 throughout."""
    target, narrow_types = context.target, float_types.NARROW_FLOATS
    narrow = [n for n in graph.nodes if any(x.dtype in narrow_types for x in n.activations)]
    cast = (
        Builder().cast(Value(narrow_types[0], (1, 2, 3, 4)), FLOAT32).producer if narrow else None
    )
    # The search can mend single nodes only where the target converts between floats.
    is_stuck = cast and not target.quote(cast, is_new=True) and not all(map(target.quote, narrow))
    if is_stuck or (narrow and _calibrates(context)):
        return PassResult(float_types.widen_floats(graph, context.pinned(graph)))
    return PassResult(graph)


@graph_pass(code_types.MATCH_CODE_TYPES, "exact")
def match_code_types(graph: Graph, context: Context, _: Trace) -> PassResult:
    """A quantized model's codes and zero points move to the integer types that the target pairs."""
    target = context.target

    def objections(node: Node) -> int:
        broken = (each.verdict in OBSTACLES for each in target.checker.assess(node).violations)
        return 0 if target.quote(node) else max(sum(broken), 1)

    return PassResult(code_types.match_code_types(graph, objections, context.pinned(graph)))


@graph_pass(idioms.FUSE_IDIOMS)
def fuse_idioms(graph: Graph, context: Context, _: Trace) -> PassResult:
    """Decomposed LayerNorm, RMSNorm, L2 norm, GELU and HardSwish become one node."""
    # In a quantized model, the least change of rounding tips codes, and that cascades.
    is_quantized = any(node.op.endswith("QuantizeLinear") for node in graph.nodes)

    def worth_fusing(idiom: Idiom, fused: Node) -> bool:
        """Nodes that are taken well stay, unless the single node is taken in their place."""
        if any(map(context.is_pinned, idiom.nodes)) or not fused.static:
            return False
        target = context.target
        are_taken = all(target.quote(member, IdiomRole(idiom.name)) for member in idiom.nodes)
        slowdown = max(target.checker.assess(member).slowdown for member in idiom.nodes)
        if are_taken and idiom.name in idioms.NORMS and slowdown > 1 and not is_quantized:
            return context.lowering.can_lower(fused)  # One pass on a slow engine, and not six.
        if idioms.last_axes_order(idiom):
            return False
        if are_taken:
            return not is_quantized and target.quote(fused, is_new=True) is not None
        return context.lowering.can_lower(fused)

    return PassResult(idioms.fuse_idioms(graph, worth_fusing))


@graph_pass("canonicalize")
def canonicalize(graph: Graph, context: Context, trace: Trace) -> PassResult:
    """Scales, shifts and padding go into the layers beside them."""
    edited, applications = _greedily(
        context.of_phase("canonicalize", "fuse"), context, trace, graph
    )
    return PassResult(edited, applications=applications)


@graph_pass(preprocessing.FOLD_PREPROCESSING)
def fold_preprocessing(graph: Graph, context: Context, _: Trace) -> PassResult:
    """What a model does to a raw frame goes into its first convolution and its input's scale."""
    accepts = context.target.accepts
    return PassResult(preprocessing.fold_preprocessing(graph, accepts, context.pinned(graph)))


@graph_pass(masks.TAME_MASKS, condition=_MODEST_LOGITS)
def tame_masks(graph: Graph, context: Context, _: Trace) -> PassResult:
    """An attention mask gets a fill that the device's numbers can hold."""
    found = masks.find_attentions(graph) if context.scheme else []
    huge = [each for each in found if each.largest_fill > 2 * masks.TAME_FILL]
    free = [each for each in huge if not context.is_pinned(each.softmax)]
    selects = bool(free) and _selects_faster(context, free[0].softmax.x)
    return PassResult(*masks.limit_fills(graph, free, masks.TAME_FILL, masks.TAME_MASKS, selects))


@graph_pass(masks.FINITE_MASKS)
def finite_masks(graph: Graph, context: Context, _: Trace) -> PassResult:
    """A mask of -inf ahead of a Softmax becomes finite, and its guard against NaN a product."""

    def is_in_the_way(attention: masks.Attention) -> bool:
        test = attention.guard and attention.guard.x.producer
        nodes = [attention.guard, test]
        if attention.has_infinity:
            readers = graph.consumers[attention.softmax.y]
            nodes += [*attention.masking, *(node for node in readers if node.op == "Where")]
        return not all(context.target.accepts(node) for node in nodes if node)

    found = [each for each in masks.find_attentions(graph) if not context.is_pinned(each.softmax)]
    refused = list(filter(is_in_the_way, found))
    return PassResult(*masks.limit_fills(graph, refused, masks.WIDE_FILL, masks.FINITE_MASKS))


@graph_pass(guards.GUARDS_AS_ARITHMETIC)
def guards_as_arithmetic(graph: Graph, context: Context, _: Trace) -> PassResult:
    """A Where that guards a function, or fills in an infinity, becomes finite arithmetic."""

    def is_taken(node: Node) -> bool:
        return context.target.quote(node) is not None

    kept = context.pinned(graph)
    return PassResult(guards.guards_as_arithmetic(graph, is_taken, _calibrates(context), kept))


@graph_pass(norms.PRESCALE_NORMS)
def prescale_norms(graph: Graph, context: Context, _: Trace) -> PassResult:
    """A decomposed normalization first divides by its largest input, so its squares fit fp16."""
    is_half = context.arithmetic.is_half
    return PassResult(norms.prescale_norms(graph, context.pinned(graph)) if is_half else graph)


@graph_pass("angles-on-host", "exact")
def host_angles(graph: Graph, context: Context, _: Trace) -> PassResult:
    """The host turns positions into sines and cosines, since a rounded angle loses its phase."""
    return PassResult(graph, angles.position_angles(graph) if context.scheme else {})


@graph_pass("split-unlike-outputs")
def split_outputs(graph: Graph, context: Context, _: Trace) -> PassResult:
    """The host adds an output's fill or offset, scales its units and joins its unlike parts."""
    if context.quantization is None or context.quantization.lacks_samples:
        return PassResult(graph)
    from opfit.quantize import output_ranges  # Late: a float run never loads the quantizer.

    return PassResult(*output_ranges.split_outputs(graph, context.quantization))


@graph_pass("split-heads")
def split_heads(graph: Graph, context: Context, _: Trace) -> PassResult:
    """Attention is split by head, from its projections on, for lack of a batched MatMul."""
    lowering, by_head = context.lowering, (product_for_each_head, product_as_sum)
    whole = replace(lowering, rewrites=[r for r in lowering.rewrites if r not in by_head])

    def needs_matrices(node: Node) -> bool:
        is_batched = node.static and node.y.rank >= 3 and node.operands[1].rank >= 3
        return is_batched and not context.target.accepts(node) and not whole.can_lower(node)

    if product_for_each_head not in lowering.rewrites:
        return PassResult(graph)
    return PassResult(split_layers.split_heads(graph, needs_matrices, context.pinned(graph)))


@graph_pass(split_layers.SPLIT_PROJECTIONS)
def split_projections(graph: Graph, context: Context, _: Trace) -> PassResult:
    """A layer whose output is only cut up becomes one layer for each part."""
    accepts = context.target.accepts
    return PassResult(split_layers.split_projections(graph, accepts, context.pinned(graph)))


@graph_pass("legalize")
def legalize(graph: Graph, context: Context, trace: Trace) -> PassResult:
    """Each node that the target does not take well is lowered by the cheapest chain of rewrites."""
    rewrites = context.of_phase("canonicalize", "fuse")
    clean_up = partial(_greedily, rewrites, context, trace, keep_legal=True)
    lowered = context.lowering.run(graph, clean_up, context.host, trace, context.relaxed_budget)
    return PassResult(lowered.graph, {}, lowered.applications, lowered.went_over_budget)


@graph_pass(oversized.SPLIT_OVERSIZED)
def split_oversized(graph: Graph, context: Context, trace: Trace) -> PassResult:
    """A node that is refused for its size becomes the same operator on tiles."""
    target, kept = context.target, context.pinned(graph)

    def can_place(node: Node) -> bool:
        return bool(target.quote(node)) or (not view_of(node) and context.lowering.can_lower(node))

    refused = {node for node, quote in target.quote_graph(graph).items() if not quote} - kept
    tiled = oversized.split_oversized(graph, refused, can_place) if refused else graph
    return PassResult(graph) if tiled.nodes == graph.nodes else legalize.run(tiled, context, trace)


@graph_pass("limit-opset")
def limit_opset(graph: Graph, context: Context, _: Trace) -> PassResult:
    """An operator that is newer than the board's own runtime is decomposed."""
    opset = context.target.checker.target.host_opset
    if opset is None:
        return PassResult(graph)
    return PassResult(OpsetCeiling(context.of_phase(*EXPANDING_PHASES), opset).run(graph))


@graph_pass("fold-hard-sigmoid")
def fold_hard_sigmoids(graph: Graph, context: Context, _: Trace) -> PassResult:
    """A Conv and its HardSigmoid become a Conv and a Clip, so a nearly shut gate is near zero."""
    from opfit.quantize.equalize import passes

    return _on_accelerator_stages(graph, context, passes.fold_hard_sigmoids)


@graph_pass("rotate-residuals")
def rotate_residuals(graph: Graph, context: Context, _: Trace) -> PassResult:
    """A transformer's residual stream is rotated, which spreads its few huge channels over all."""
    from opfit.quantize.equalize import passes

    return _on_accelerator_stages(graph, context, passes.rotate_residuals)


@graph_pass("add-channel-gains", "exact")
def add_channel_scales(graph: Graph, context: Context, _: Trace) -> PassResult:
    """A Mul for each channel lets equalization reach further."""
    from opfit.quantize.equalize import passes

    return _on_accelerator_stages(graph, context, passes.add_channel_scales)


@graph_pass("equalize-channels")
def equalize_channels(graph: Graph, context: Context, _: Trace) -> PassResult:
    """Channels are scaled or rotated, so that one scale suits them all."""
    from opfit.quantize.equalize import passes

    return _on_accelerator_stages(graph, context, passes.equalize_channels)


def _greedily(
    rewrites: Iterable[Rewrite],
    context: Context,
    trace: Trace,
    graph: Graph,
    keep_legal: bool = False,
) -> tuple[Graph, list[Application]]:
    can_lower = context.lowering.can_lower
    driver = GreedyRewriter(context.target, rewrites, can_lower, context.host, trace, keep_legal)
    return driver.run(graph), driver.applications


def _selects_faster(context: Context, logits: Value) -> bool:
    """Whether a Mul is slow, and one Where is no slower."""
    b, x, y = Builder(), logits.twin(), logits.twin()
    nodes = b.mul(x, y).producer, b.op("Where", Value(BOOL, x.dims), x, y).producer
    product, choice = (node and context.target.quote(node, is_new=True) for node in nodes)
    return bool(product and choice and not product.settled and choice.time < 2 * product.time)


def _calibrates(context: Context) -> bool:
    return context.scheme is not None and context.scheme.needs_calibration


def _on_accelerator_stages(
    graph: Graph,
    context: Context,
    change: Callable[[Sequence[Stage], QuantizationConfig], Mapping[int, Graph]],
) -> PassResult:
    """Scales that a model carries would no longer fit equalized channels, so it is left alone."""
    assert context.quantization
    stages = place(graph, context).stages
    nodes = [node for stage in stages if stage.device == "accelerator" for node in stage.nodes]
    is_quantized = any(n.op == "DequantizeLinear" and not reads_an_input(n) for n in nodes)
    is_mixed = any(y.dtype in FLOATS - {FLOAT32} for n in nodes for y in (*n.operands, *n.outputs))
    if is_quantized or is_mixed or equalize_channels.name in context.skip:
        return PassResult(graph)
    with one_blas_thread():
        changed = change(stages, context.quantization)
    return PassResult(joined(stages, changed)[0] if changed else graph)


NORMALIZATION = (
    decompose,
    approximate,
    widen_floats,
    match_code_types,
    fuse_idioms,
    tame_masks,
    finite_masks,
    guards_as_arithmetic,
    canonicalize,
    fold_preprocessing,
    prescale_norms,
    host_angles,
    split_outputs,
)
LEGALIZATION = (split_heads, split_projections, legalize, split_oversized, limit_opset)
EQUALIZATION = (fold_hard_sigmoids, rotate_residuals, add_channel_scales, equalize_channels)
"""These run only ahead of calibration, and only once it is settled what runs where."""
PASSES = (*NORMALIZATION, *LEGALIZATION, *EQUALIZATION)


def rewrites_and_passes(rewrites: Iterable[Rewrite]) -> dict[str, Rewrite | Pass]:
    """By name: all that the summary can list, and `--skip` can turn off."""
    both: list[Rewrite | Pass] = [*rewrites, *PASSES]
    return {each.name: each for each in both}
