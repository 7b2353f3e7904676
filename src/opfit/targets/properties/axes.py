"""Properties of nodes that work along axes or move data."""

from __future__ import annotations

import math

from opfit.ir import params
from opfit.ir.graph import Node
from opfit.ir.opsets import FLATTENS
from opfit.ir.schemas import REDUCTIONS
from opfit.targets.properties.reading import Open, attribute, rank, reads, size, sizes_or_open

_TO_THE_END = ("LayerNormalization", "RMSNormalization")


@reads
def axes(node: Node) -> tuple[int, ...]:
    """Counted from the front."""
    if node.op in REDUCTIONS:
        attribute(node, "axes")
        rank(node.x)
        return params.reduced_axes(node)
    given = attribute(node, "axis")
    if given is None:
        return ()
    first = given + rank(node.x) if given < 0 else given
    if node.op in _TO_THE_END or FLATTENS in node.attrs:
        return tuple(range(first, rank(node.x)))
    return (first,)


def _long_axes(node: Node) -> list[int]:
    return [axis for axis in axes(node) if size(node.x, axis) != 1]


@reads
def axis_size(node: Node) -> tuple[int, ...]:
    return tuple(size(node.x, axis) for axis in axes(node) if axis < rank(node.x))


@reads
def axis_is_minus_rank(node: Node) -> bool:
    given = attribute(node, "axis")
    return given is not None and given < 0 and -given == rank(node.x)


@reads
def long_axes(node: Node) -> int:
    return 1 if len(axes(node)) == 1 else len(_long_axes(node))


@reads
def reduces(node: Node) -> str | None:
    """Axes of size 1 do not count, unless there is no other."""
    given = axes(node)
    if not given:
        return None
    if min(given) < 2 and len(given) > 1:
        given = tuple(_long_axes(node)) or given
    if min(given) >= 2:
        return "space"
    return "several" if len(given) > 1 else ("batch", "channel")[given[0]]


@reads
def spatial_coverage(node: Node) -> str | None:
    if node.op not in REDUCTIONS:
        return None
    kept = set(range(2, rank(node.x))).difference(axes(node))
    if not kept:
        return "all"
    return "all long ones" if all(size(node.x, axis) == 1 for axis in kept) else "not all"


@reads
def reduced_spatial_sizes(node: Node) -> tuple[int | str, ...]:
    return tuple(sizes_or_open(node.x)[axis] for axis in axes(node) if axis >= 2)


@reads
def spatial_sizes(node: Node) -> tuple[int | str, ...]:
    return sizes_or_open(node.x)[2:]


@reads
def takes_whole_axis(node: Node) -> bool:
    return (attribute(node, "k"),) == axis_size(node)


@reads
def perm(node: Node) -> tuple[int, ...]:
    if node.op != "Transpose":
        return ()
    return node.get("perm") or tuple(reversed(range(rank(node.x))))


@reads
def moves_batch(node: Node) -> bool:
    return any(perm(node)[:1])


@reads
def steps(node: Node) -> tuple[int, ...]:
    return attribute(node, "steps") or (1,)


@reads
def pads(node: Node) -> tuple[int, ...]:
    return attribute(node, "pads") or ()


@reads
def padded_axes(node: Node) -> int:
    widths = pads(node)
    return sum(map(any, zip(widths, widths[len(widths) // 2 :])))


@reads
def scales(node: Node) -> tuple[float, ...]:
    if node.op != "Resize":
        return ()
    count = rank(node.x)
    if attribute(node, "scales"):
        return params.resize_scales(node)
    attribute(node, "sizes")
    if not node.x.static:
        raise Open
    return params.resize_scales(node) if node.x.size else (1.0,) * count


@reads
def scaling(node: Node) -> str:
    factors = scales(node)
    if all(math.frexp(factor)[0] == 0.5 for factor in factors):
        return "by powers of two"
    if len(set(factors[2:])) == 1 and factors[2] % 2 == 0 and scales_space_only(node):
        return "by one even integer"
    return "by other factors"


@reads
def whole_scales(node: Node) -> bool:
    return all(factor % 1 == 0 for factor in scales(node))


@reads
def exact_scales(node: Node) -> bool:
    """Otherwise the sizes alone do not tell which coordinates are sampled."""
    fractions = [(axis, factor) for axis, factor in enumerate(scales(node)) if factor % 1]
    return all(
        math.isclose(size(node.x, axis) * factor, size(node.y, axis), rel_tol=1e-6)
        for axis, factor in fractions
    )


@reads
def scales_space_only(node: Node) -> bool:
    return all(factor == 1 for factor in scales(node)[:2])
