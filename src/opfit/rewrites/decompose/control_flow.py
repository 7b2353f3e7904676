"""Loops and sequences whose length is fixed."""

from __future__ import annotations

from collections.abc import Sequence

from opfit.analysis.work import macs
from opfit.formats.onnx.unrolling import LOOPS, SEQUENCE_READERS, NotFixed, Unroller
from opfit.ir.graph import FLOATS, Node, Value, nodes_between
from opfit.ir.schemas import RANDOM, schema
from opfit.ir.views import view_of
from opfit.rewrites.base import Declined, Replacement, Rewriter, require, rewrite


@rewrite(
    LOOPS,
    phase="open",
    exactness="exact",
    dynamic=True,
    examples=[
        "x[3,1,4] h[1,4] #w[4,4] #n=3 | last, y = Loop<body = step "
        "(int64 i, bool go, float[1,4] s) => (bool on, float[1,4] t, float[1,4] k) { "
        "on = Identity(go) f = Gather(x, i) a = Add(f, s) p = MatMul(a, w) t = Tanh(p) "
        "k = Neg(t) }>(n, , h)",
        "x[2,3] h[2] | last, y = Scan<num_scan_inputs=1, scan_input_axes=[-1], "
        "scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1], body = step "
        "(float[2] s, float[2] f) => (float[2] t, float[2] k) { t = Add(s, f) k = Neg(t) }>(h, x)",
    ],
)
def unroll_loop(b: Rewriter, node: Node) -> Replacement:
    """A Loop or Scan of fixed length is a copy of its body for each pass."""
    for inner in node["body"].graph.walk():
        is_known = schema(inner.op) or inner.op.startswith("com.microsoft::")
        require(is_known and inner.op not in RANDOM, "its body is random, or has a custom operator")
    outputs = _unrolled(b, node)
    for inner in _between_layers(nodes_between(node.operands, outputs)):
        is_placed = view_of(inner) or b.can_lower(inner)
        require(is_placed, f"its {inner.op} would cut a stage on every pass")
    return outputs


@rewrite(
    SEQUENCE_READERS,
    phase="open",
    exactness="exact",
    dynamic=True,
    examples=[
        "x[2,7] #n=3 #i=-1 | s = SplitToSequence<axis=1>(x, n) y = SequenceAt(s, i)",
        "x[2,3] z[3] #i=1 | s = SplitToSequence<keepdims=0>(x) t = SequenceInsert(s, z, i) "
        "u = SequenceErase(t) y = ConcatFromSequence<axis=-1, new_axis=1>(u)",
    ],
)
def sequence_as_tensors(b: Rewriter, node: Node) -> Replacement:
    """A sequence of fixed length is its tensors, which are Slices or go into a Concat."""
    return _unrolled(b, node)


def _unrolled(b: Rewriter, node: Node) -> Sequence[Value]:
    try:
        return Unroller(b).outputs(node)
    except NotFixed as reason:
        raise Declined(str(reason)) from None


def _between_layers(nodes: list[Node]) -> list[Node]:
    """The nodes on floats that come after one layer and before another."""
    after: set[Value] = set()
    for node in nodes:
        if macs(node) or not after.isdisjoint(node.operands):
            after.update(node.outputs)
    before: set[Value] = set()
    for node in reversed(nodes):
        if macs(node) or not before.isdisjoint(node.outputs):
            before.update(after.intersection(node.operands))
    return [n for n in nodes if n.y in before and not macs(n) and n.x.dtype in FLOATS]
