"""Finding decomposed normalizations by their root of squares, and making them safe for float16."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from opfit.analysis.bounds import bounds
from opfit.ir import params
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT64, FLOATS, Graph, Node, Value
from opfit.ir.schemas import RESHAPES
from opfit.rewrites.decompose.norm_scaling import ScaledRoot, is_scaled, scaled_root

PRESCALE_NORMS = "prescale-norm"
_LEAST_HALF = 2.0**-24


class _Affine(NamedTuple):
    """`max(factor * source + offset, floor)`."""

    source: Value
    factor: float = 1
    offset: float = 0
    floor: float = 0


class _Sum(NamedTuple):
    """`factor` times the sum of `x` over some axes."""

    x: Value
    axes: tuple[int, ...]
    factor: float


def prescale_norms(graph: Graph, kept: Collection[Node]) -> Graph:
    b = Builder()
    roots: dict[Value, tuple[Value, ScaledRoot]] = {}
    inverses: dict[Value, tuple[Value, ScaledRoot]] = {}
    """The new roots and their reciprocals, each with the tensor that it is of."""

    def edit(old: Node, node: Node) -> Sequence[Value] | None:
        if old in kept or not node.static or node.y.dtype not in FLOATS - {FLOAT64}:
            return None
        b.origin = node.origin.through(PRESCALE_NORMS)
        if (exponent := _exponent(node)) in (0.5, -0.5) and (found := _scaled(b, node.x)):
            root = b.reshape(b.cast(found[1].unscaled(b), node.y.dtype), node.y.shape)
            y = root if exponent == 0.5 else b.div(1, root)
            if y.dims == found[1].root.dims:
                (roots if exponent == 0.5 else inverses)[y] = found
            return [y]
        if exponent == -1 and (divisor := node.activations[0]) in roots:
            inverses[node.y] = roots[divisor]
        elif node.op in ("Div", "Mul"):
            known = roots if node.op == "Div" else inverses
            for x, norm in (node.operands, node.operands[::-1])[: 1 + (node.op == "Mul")]:
                # The root itself may be too small or too large to divide by.
                if norm in known and known[norm][0] is x:
                    return [known[norm][1].normalized(b)]
            if node.op == "Div" and _is_norm_that_may_vanish(node.operands[1]):
                return [b.div(node.x, b.clip(node.operands[1], _LEAST_HALF, None))]
        return None

    has_root = any(_exponent(node) in (0.5, -0.5) or node.op == "ReduceL2" for node in graph.nodes)
    return rebuild(graph, edit) if has_root else graph


def _scaled(b: Builder, radicand: Value) -> tuple[Value, ScaledRoot] | None:
    """The tensor whose squares are summed under a root, and that root in its safe form."""
    outer = _affine(radicand)
    difference = outer.source.made_by("Sub")
    squares = _sum_of_squares(difference.x if difference else outer.source)
    if squares is None or is_scaled(squares.x) or outer.offset < 0:
        return None
    x, axes, factor = squares
    if difference:  # The mean of the squares less the square of the mean.
        base = _base_of_square(difference.operands[1])
        mean = _sum(base) if base else None
        count = math.prod(x.shape[axis] for axis in axes)
        if not mean or mean[:2] != (x, axes):
            return None
        if not all(math.isclose(each * count, 1, rel_tol=1e-6) for each in (factor, mean.factor)):
            return None
        x = b.sub(x, b.op("ReduceMean", x, axes=axes))
    return x, scaled_root(b, x, axes, factor * outer.factor, outer.offset, outer.floor)


def _affine(value: Value) -> _Affine:
    """Back through reshapes, and through arithmetic with scalars that keeps the order of values."""
    factor, offset, floor = 1.0, 0.0, 0.0
    while (node := value.producer) and len(node.activations) == 1:
        x = node.activations[0]
        number = next((v.scalar for v in node.operands if v.constant), node.attrs.get("min"))
        if node.op in ("Mul", "Div") and (number or 0) > 0 and (node.op == "Mul" or x is node.x):
            assert number
            factor *= number if node.op == "Mul" else 1 / number
        elif node.op == "Add" and number is not None:
            offset += factor * number
        elif node.op in ("Clip", "Max") and number is not None and "max" not in node.attrs:
            floor = max(floor, factor * number + offset if number > 0 else 0)
        elif node.op not in (*RESHAPES, "Cast", "Relu") or x.dtype not in FLOATS:
            break
        value = x
    return _Affine(value, factor, offset, floor)


def _sum(value: Value) -> _Sum | None:
    scaled = _affine(value)
    node = scaled.source.made_by("GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceSumSquare")
    if node is None or scaled.offset or scaled.floor or params.has_runtime_parameters(node):
        return None
    is_pool = node.op == "GlobalAveragePool"
    axes = tuple(range(2, node.x.rank)) if is_pool else params.reduced_axes(node)
    count = 1 if "Sum" in node.op else node.x.size // max(node.y.size, 1)
    return _Sum(node.x, axes, scaled.factor / count) if axes and node.x.size else None


def _sum_of_squares(value: Value) -> _Sum | None:
    total = _sum(value)
    if total is None or _affine(value).source.made_by("ReduceSumSquare"):
        return total
    x = _base_of_square(total.x)
    return total._replace(x=x) if x and x.dims == total.x.dims else None


def _base_of_square(value: Value) -> Value | None:
    node = value.producer
    return node.x if node and _exponent(node) == 2 else None


def _exponent(node: Node) -> float | None:
    """Of a node that raises its computed input to a fixed power."""
    match node.op:
        case "Pow" if not node.x.constant:
            return node.operands[1].scalar
        case "Mul":
            return 2 if node.x is node.inputs[1] else None
        case "Div":
            return -1 if node.x.scalar == 1 else None
    return {"Sqrt": 0.5, "Reciprocal": -1}.get(node.op)


def _is_norm_that_may_vanish(divisor: Value) -> bool:
    """Whether an epsilon keeps a norm above zero that float16 would round away."""
    spread = divisor.made_by("Expand")
    source = _affine(spread.x if spread else divisor).source
    factors = product.operands if (product := source.made_by("Mul")) else [source]
    return (
        any(x.made_by("ReduceL2", "Sqrt") for x in factors)
        and 0 < bounds(divisor).low < _LEAST_HALF
    )
