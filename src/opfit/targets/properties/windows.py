"""Properties of convolutions and pools."""

from __future__ import annotations

from opfit.ir import params
from opfit.ir.graph import Node
from opfit.ir.schemas import GLOBAL_POOLS
from opfit.targets.properties.reading import rank, reads, size
from opfit.targets.properties.tensors import second_input

_CONVOLUTIONS = ("Conv", "ConvInteger", "ConvTranspose", "QLinearConv")


def _weight_size(node: Node, axis: int) -> int:
    weights = second_input(node)
    assert weights
    return size(weights, axis)


def _weight_kernel(node: Node) -> tuple[int, ...]:
    weights = second_input(node)
    if not weights or node.op not in _CONVOLUTIONS:
        return ()
    return tuple(size(weights, axis) for axis in range(2, rank(weights)))


def _spatial_shape(node: Node) -> tuple[int, ...]:
    return tuple(size(node.x, axis) for axis in range(2, rank(node.x)))


@reads
def kernel(node: Node) -> tuple[int, ...]:
    if node.op in GLOBAL_POOLS:
        return _spatial_shape(node)
    return tuple(node.get("kernel_shape") or _weight_kernel(node))


@reads
def spatial_rank(node: Node) -> int:
    return max(rank(node.x) - 2, 0) if node.x.dims else len(kernel(node)) or rank(node.x)


@reads
def strides(node: Node) -> tuple[int, ...]:
    return node.get("strides") or (1,)


@reads
def dilations(node: Node) -> tuple[int, ...]:
    return node.get("dilations") or (1,)


@reads
def dilated(node: Node) -> bool:
    return max(dilations(node)) > 1


@reads
def dilated_kernel(node: Node) -> tuple[int, ...]:
    sizes = kernel(node)
    return params.Window(sizes, (), node.get("dilations") or (1,) * len(sizes), ()).spans


def _pads(node: Node) -> list[tuple[int, int]]:
    """What is added before and after each spatial axis, or nothing if there is no padding."""
    pads = node.get("pads") or ()
    if node.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER"):
        if set(strides(node)) == {1}:  # Then the padding does not hang on the sizes.
            return [((span - 1) // 2, span // 2) for span in dilated_kernel(node)]
        _spatial_shape(node)
        pads = params.window(node).pads
    return list(zip(pads, pads[len(pads) // 2 :]))


@reads
def padded(node: Node) -> bool:
    return any(map(any, _pads(node)))


@reads
def centred_padding(node: Node) -> bool:
    axes = zip(_pads(node), dilated_kernel(node))
    return all(before == after and 2 * before < span for (before, after), span in axes)


@reads
def overhangs(node: Node) -> bool:
    if not node.get("ceil_mode"):
        return False
    sizes, window = _spatial_shape(node), params.window(node)
    axes = zip(sizes, window.pads, window.pads[len(sizes) :], window.spans, window.strides)
    return any((n + before + after - span) % stride for n, before, after, span, stride in axes)


@reads
def global_window(node: Node) -> bool:
    return node.op in GLOBAL_POOLS or (not padded(node) and kernel(node) == _spatial_shape(node))


@reads
def grouping(node: Node) -> str | None:
    """Depthwise means one input channel in each group."""
    if node.op not in _CONVOLUTIONS:
        return None
    groups = node.get("group")
    if groups == 1:
        return "dense"
    if node.op == "ConvTranspose":
        return "depthwise" if _weight_size(node, 0) == groups else "grouped"
    return "depthwise" if _weight_size(node, 1) == 1 else "grouped"


@reads
def kernel_shape_given(node: Node) -> bool:
    return "kernel_shape" in node.attrs


@reads
def kernel_shape_agrees(node: Node) -> bool:
    return node.op not in _CONVOLUTIONS or kernel(node) == _weight_kernel(node)
