"""Matrix products in each form that an accelerator may want."""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterator
from functools import reduce

import numpy as np

from opfit.ir.builder import Builder
from opfit.ir.graph import Node, Value
from opfit.ir.views import trace
from opfit.rewrites.base import Rewriter, require, require_copies, require_float, rewrite
from opfit.rewrites.layout.contraction import contraction, einsum_labels, extent
from opfit.rewrites.layout.layouts import Layout

PRODUCTS = ("MatMul", "Einsum")
_MAX_PARTIAL_PRODUCTS = 2**24
_LINEAR = (
    "x[2,3,4,5] #w[12,6] | t = Transpose<perm=[0,3,2,1]>(x) r = Reshape<shape=[2,5,12]>(t) "
    "y = MatMul(r, w)"
)
_BATCHED = "a[2,3,4,5] c[3,5,6] | y = MatMul(a, c)"
_EINSUM = 'a[2,3,4,5] c[2,6,3,5] | y = Einsum<equation="bhid,bjhd->bjih">(a, c)'


@rewrite(*PRODUCTS, examples=[_LINEAR, "#w[6,3] x[2,3,4] | y = MatMul(w, x)"])
def product_as_conv(b: Rewriter, node: Node) -> Value:
    """A product with constant weights is a 1x1 convolution."""
    c = contraction(node)
    require(c.right.value.constant, "neither operand is constant")
    require_float(node.y)
    rows = Value(node.y.dtype, (extent(c.rows), extent(c.depth)))
    plain = Builder().op("MatMul", rows, b.reshape(c.right.value, (rows.shape[1], -1))).producer
    # Where matrices are at home, a convolution here would only need Reshapes further on.
    require(c.batch or rows.shape[0] == 1 or not (plain and b.accepts(plain)), "MatMul does well")
    image = ((), (), *c.row_groups)[-2:] if len(c.row_groups) <= 2 else ((), c.rows)
    if len(c.row_groups) == 1 and trace(c.left.value)[0].shape[2:] == (rows.shape[0], 1):
        image = (c.rows, ())
    x = c.left.enter(b, (), c.batch + c.depth, *image)
    weights = c.right.enter(b, c.batch + c.columns, c.depth, (), ())
    groups = extent(c.batch)
    y = b.op("Conv", x, weights, kernel_shape=(1, 1), group=groups if groups > 1 else None)
    return c.result.leave(b, y, (), c.batch + c.columns, *image)


@rewrite(
    *PRODUCTS,
    choices=lambda _: itertools.product((0, 1), repeat=2),
    examples=[_LINEAR, "a[4] c[1,4,3] | y = MatMul(a, c)"],
)
def product_of_matrices(b: Rewriter, node: Node, transposed: tuple[int, int]) -> Value:
    """A product without a shared batch is one of two matrices, either of them stored transposed."""
    c = contraction(node)
    require(not c.batch, "the operands share a batch")
    left = c.left.enter(b, *((c.depth, c.rows) if transposed[0] else (c.rows, c.depth)))
    right = c.right.enter(b, *((c.columns, c.depth) if transposed[1] else (c.depth, c.columns)))
    if any(transposed):
        y = b.op("Gemm", left, right, transA=transposed[0], transB=transposed[1])
    else:
        require(node.op == "Einsum" or node.y.rank != 2, "it is one already")
        y = b.op("MatMul", left, right)
    return c.result.leave(b, y, c.rows, c.columns)


def _stackings(node: Node) -> Iterator[tuple[Layout, bool]]:
    c = contraction(node)
    require(c.batch or not c.right.value.constant, "constant weights have forms of their own")
    for swapped in (False, True):
        yield ((), c.batch), swapped
        yield (c.batch,), swapped


@rewrite(*PRODUCTS, choices=_stackings, examples=[_BATCHED, _EINSUM])
def product_of_stacks(b: Rewriter, node: Node, choice: tuple[Layout, bool]) -> Value:
    """Any product is a MatMul of two stacks of matrices, with all batch axes merged."""
    c, (batch, swapped) = contraction(node), choice
    (first, rows), (second, columns) = [(c.left, c.rows), (c.right, c.columns)][:: 1 - 2 * swapped]
    left, right = first.enter(b, *batch, rows, c.depth), second.enter(b, *batch, c.depth, columns)
    # The swapped product is stored transposed, which pays only if it spares every other move.
    require(not swapped or not any(trace(x)[1].reorders for x in (left, right)), "it moves data")
    with b.terminal():
        return c.result.leave(b, b.op("MatMul", left, right), *batch, rows, columns)


@rewrite(*PRODUCTS, choices=lambda _: (False, True), examples=[_BATCHED, _EINSUM])
def product_as_einsum(b: Rewriter, node: Node, depth_last: bool) -> Value:
    """A batched product is an Einsum that sums over channels, with the batch as the height."""
    c = contraction(node)
    require(c.batch or not c.right.value.constant, "constant weights have forms of their own")
    left = c.left.enter(b, (), c.depth, c.batch, c.rows)
    if depth_last:
        right, equation = c.right.enter(b, (), c.columns, c.batch, c.depth), "nchw,nqhc->nqhw"
    else:
        right, equation = c.right.enter(b, (), c.depth, c.batch, c.columns), "nchw,nchq->nqhw"
    with b.terminal():
        y = b.op("Einsum", left, right, equation=equation)
    return c.result.leave(b, y, (), c.columns, c.batch, c.rows)


@rewrite(
    *PRODUCTS, phase="fallback", examples=[_BATCHED, 'a[3] c[4] | y = Einsum<equation="i,j">(a, c)']
)
def product_as_sum(b: Rewriter, node: Node) -> Value:
    """A product is a broadcast Mul and a sum, which holds every partial product in memory."""
    c = contraction(node)
    layout = (c.batch, c.rows, c.columns, c.depth)
    require(extent(sum(layout, ())) <= _MAX_PARTIAL_PRODUCTS, "they would not fit in memory")
    partial = b.mul(c.left.enter(b, *layout), c.right.enter(b, *layout))
    return c.result.leave(b, b.op("ReduceSum", partial, axes=(3,)) if c.depth else partial, *layout)


@rewrite(
    "Gemm",
    examples=[
        "a[3,2] #w[4,3] #c[4] | y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, w, c)",
        "a[2,3] w[3,4] | y = Gemm<alpha=2.0>(a, w)",
    ],
)
def gemm_as_matmul(b: Rewriter, node: Node) -> Value:
    """Gemm is a MatMul, a scaling and an Add."""
    left, right, bias = _plain_gemm(b, node)
    y = b.op("MatMul", left, right)
    if node["alpha"] != 1 and not right.constant:
        y = b.mul(y, node["alpha"])
    return b.add(y, bias) if bias else y


@rewrite("Gemm", examples=["a[3,2] #w[3,4] #c[1,4] | y = Gemm<transA=1, alpha=0.5>(a, w, c)"])
def gemm_as_dense_layer(b: Rewriter, node: Node) -> Value:
    """A Gemm with constant weights is a dense layer: transB alone, and one bias for each output."""
    left, right, bias = _plain_gemm(b, node)
    require(right.constant, "the weights are not constant")
    columns = node.y.shape[1]
    if bias:
        require(bias.constant and bias.shape[-2:-1] in ((), (1,)), "the bias varies by row")
        bias = b.reshape(b.op("Expand", bias, shape=(1, columns)), [columns])
    with b.terminal():
        return b.op("Gemm", left, b.transpose(right, (1, 0)), bias, transB=1)


def _plain_gemm(b: Rewriter, node: Node) -> tuple[Value, Value, Value | None]:
    """The operands untransposed, with beta applied, and alpha too if the weights are constant."""
    (left, right), bias = node.operands[:2], node.input(2)
    left = b.transpose(left, (1, 0)) if node["transA"] else left
    right = b.transpose(right, (1, 0)) if node["transB"] else right
    if node["alpha"] != 1 and right.constant:
        right = b.mul(right, node["alpha"])
    if bias and node["beta"] != 1:
        bias = b.mul(bias, node["beta"]) if node["beta"] else None
    return left, right, bias


@rewrite(
    "Einsum",
    phase="fallback",
    examples=[
        'a[2,3,4] | y = Einsum<equation="ijk->ki">(a)',
        'a[2,3,3] | y = Einsum<equation="...ii->...i">(a)',
        'a[2,3] c[3] | y = Einsum<equation="jk,k->k">(a, c)',
        'a[2,3] c[3,3] d[3,4] | y = Einsum<equation="ij,jj,jk">(a, c, d)',
    ],
)
def einsum_as_pairs(b: Rewriter, node: Node) -> Value:
    """Any Einsum is diagonals and sums of single operands, then products of two at a time."""
    *given, wanted = einsum_labels(node)
    terms = []
    for index, (x, labels) in enumerate(zip(node.operands, given)):
        elsewhere = set(wanted).union(*given[:index], *given[index + 1 :])
        terms.append(_simple_term(b, x, labels, elsewhere))
    unchanged = all(trace(x)[0] is trace(old)[0] for (x, _), old in zip(terms, node.operands))
    require(len(terms) != 2 or not unchanged, "it is a plain product already")
    y, labels = terms[0]
    for index, (x, others) in enumerate(terms[1:], start=2):
        needed = set(wanted).union(*(later for _, later in terms[index:]))
        kept = [label for label in dict.fromkeys(labels + others) if label in needed]
        letter = dict(zip(dict.fromkeys(labels + others), string.ascii_letters))
        spelled = ["".join(map(letter.__getitem__, term)) for term in (labels, others, kept)]
        y, labels = b.op("Einsum", y, x, equation="{},{}->{}".format(*spelled)), kept
    order = [labels.index(label) for label in wanted if label in labels]
    return b.reshape(b.transpose(y, order), node.y.shape)


def _simple_term(
    b: Rewriter, x: Value, labels: list[int], elsewhere: set[int]
) -> tuple[Value, list[int]]:
    """An operand without axes of size 1, repeated indices or indices of its own."""
    summed = []
    for axis, label in enumerate(labels):
        first = labels.index(label)
        if first != axis and x.shape[axis] > 1:
            require(b.is_finite, "a value off the diagonal may be infinite or NaN")
            shape = [size if index in (first, axis) else 1 for index, size in enumerate(x.shape)]
            x = b.mul(x, np.eye(x.shape[axis], dtype=x.dtype).reshape(shape))
        if x.shape[axis] > 1 and (first != axis or label not in elsewhere):
            summed.append(axis)
    x = b.op("ReduceSum", x, axes=summed) if summed else x
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    return b.reshape(x, [x.shape[axis] for axis in long]), [labels[axis] for axis in long]


@rewrite("Det", finite_only=True, examples=[f"x[4,{n},{n}] | y = Det(x)" for n in (1, 2, 3, 5)])
def determinant_by_reflections(b: Rewriter, node: Node) -> Value:
    """A determinant is a product over Householder reflections, which need no pivots."""
    require_copies(8 * node.x.shape[-1])
    x, factors = b.reshape(node.x, (-1, *node.x.shape[-2:])), []
    while (size := x.shape[1]) > 2:
        column, rest = b.slice(x, 2, 0, 1), b.slice(x, 2, 1, size)
        peak = b.op("ReduceMax", b.op("Abs", column), axes=(1,))
        unit = b.div(column, b.clip(peak, 1 / b.largest(x.dtype), None))  # No square overflows.
        first, length = b.slice(unit, 1, 0, 1), b.op("ReduceL2", unit, axes=(1,))
        sign = b.sub(1, b.mul(b.cast(b.op("Less", first, 0), x.dtype), 2))
        diagonal, tail = b.mul(sign, length), b.slice(unit, 1, 1, size)
        normal = b.concat([b.add(first, diagonal), tail], 1)
        half_square = b.clip(b.mul(diagonal, b.add(first, diagonal)), 1e-4, None)
        along = b.div(b.op("ReduceSum", b.mul(normal, rest), axes=(1,)), half_square)
        x = b.sub(b.slice(rest, 1, 1, size), b.mul(tail, along))
        factors.append(b.mul(diagonal, peak))
    if size == 2:
        cells = [b.slice(b.reshape(x, (-1, 1, 4)), 2, index, index + 1) for index in range(4)]
        x = b.sub(b.mul(cells[0], cells[3]), b.mul(cells[1], cells[2]))
    return b.reshape(reduce(b.mul, factors, x), node.y.shape)
