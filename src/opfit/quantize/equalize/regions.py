"""Tensors whose channels can be scaled together without changing what the graph computes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from opfit.analysis.bounds import bounds
from opfit.ir import params
from opfit.ir.graph import Graph, Node, Value
from opfit.ir.schemas import GLOBAL_POOLS, POOLS, RESHAPES
from opfit.quantize.equalize.constants import EQUALIZE
from opfit.quantize.simulate.layers import find_layers
from opfit.quantize.weights.linear import Linear, varying_axis
from opfit.targets.schemes import Scheme

_COMMUTE = {
    *POOLS,
    *GLOBAL_POOLS,
    *("Abs", "LeakyRelu", "Neg", "PRelu", "Relu", "Resize", "Slice"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
}
"""f(s * x) = s * f(x) for a positive s, along any axis that they leave as it is."""
_JOINS = ("Add", "Concat", "Max", "Min", "Sub", "Sum")


@dataclass(eq=False)
class Region:
    """Dividing the tensors by a factor for each channel divides the sources' weights and biases
    and the addends by it, and multiplies the sinks' weights."""

    channels: int
    axes: dict[Value, int] = field(default_factory=dict)
    """The tensors, each with its channel axis."""
    rounded: list[Value] = field(default_factory=list)
    """The tensors that have a scale of their own."""
    sources: list[Linear] = field(default_factory=list)
    sinks: list[Linear] = field(default_factory=list)
    addends: list[tuple[Node, Value]] = field(default_factory=list)
    is_closed: bool = True
    """False if a factor would reach a node that cannot undo it, or leave the graph."""


def find_regions(graph: Graph, scheme: Scheme) -> list[Region]:
    """The closed regions."""
    layers = find_layers(graph, 0, scheme, ())
    linear = {layer.nodes[0]: layer.linear for layer in layers if layer.linear}
    opaque = {node for layer in layers if layer.idiom for node in layer.nodes}
    scaled = {layer.outputs[0] for layer in layers if not layer.keeps_scale}
    seen: set[Value] = set()
    regions = []
    for node, source in linear.items():
        if node.y not in seen:
            region = _grow(graph, linear, opaque, node.y, source.channel_axis)
            for value in region.axes:
                reader = graph.sole_consumer(value)
                if value in scaled:  # What a Relu is about to drop needs no room.
                    region.rounded.append(reader.y if reader and reader.op == "Relu" else value)
            seen.update(region.axes)
            regions.append(region)
    return [region for region in regions if region.is_closed and region.channels > 1]


def _grow(
    graph: Graph, linear: dict[Node, Linear], opaque: set[Node], seed: Value, axis: int
) -> Region:
    region = Region(seed.shape[axis])
    passed: set[Node] = set()
    pending: list[tuple[Value, int | None]] = [(seed, axis)]
    while pending:
        value, wanted = pending.pop()
        if wanted is None or region.axes.get(value, wanted) != wanted:
            region.is_closed = False
            continue
        if value in region.axes:
            continue
        region.axes[value] = wanted
        if value in graph.output_values or not value.producer:
            region.is_closed = False
        for node in filter(None, (value.producer, *graph.consumers[value])):
            is_reader = value is not node.y
            if form := linear.get(node):
                (region.sinks if is_reader else region.sources).append(form)
                region.is_closed &= form.channel_axis == wanted and not (is_reader and form.is_norm)
            elif node in opaque or (is_reader and value not in _carriers(node)):
                region.is_closed = False
            elif node not in passed:
                passed.add(node)
                pending += _cross(region, node, value)
    return region


def _carriers(node: Node) -> list[Value]:
    """The inputs whose factor goes through to the output."""
    if not node.static or len(node.outputs) > 1:
        return []
    if node.op == "Mul":  # One factor carries it: not the gate, as of squeeze-and-excitation.
        ungated = [v for v in node.operands if not (v.constant or _is_gate(v))]
        return ungated if len(ungated) == 1 else []
    if node.op in _JOINS:
        return node.operands
    is_zero_pad = node.op == "Pad" and not node["constant_value"]
    is_plain = node.op in _COMMUTE or node.op in RESHAPES or node.op == "Transpose" or is_zero_pad
    return [node.x] if is_plain and node.activations == [node.x] else []


def is_excited(value: Value) -> bool:
    """Whether a gate has just scaled each of the tensor's channels by an amount of its own."""
    product = value.made_by("Mul")
    return product is not None and any(
        _is_gate(v) and v.size < value.size for v in product.operands
    )


def _is_gate(value: Value) -> bool:
    return bounds(value).within(0, 1)


def _cross(region: Region, node: Node, reached: Value) -> list[tuple[Value, int | None]]:
    """The node's other tensors and their channel axes: None where the channels are lost."""
    carriers = _carriers(node)
    axis: int | None = region.axes[reached]
    if reached is not node.y:
        axis = output_axis(node, reached, region.axes[reached])
    if axis is None or not carriers:
        return [(node.y, None)]
    found: list[tuple[Value, int | None]] = [(node.y, axis)]
    for value in carriers:
        if not value.constant:
            axes = (a for a in range(value.rank) if output_axis(node, value, a) == axis)
            found.append((value, next(axes, None)))
        elif varying_axis(value, node.y) == axis:
            region.addends.append((node, value))
        else:
            region.is_closed = False
    return found


def output_axis(node: Node, x: Value, axis: int) -> int | None:
    """Where an input's axis lies in the output, if it comes through whole and in order."""
    y = node.y
    found: int | None = axis + y.rank - x.rank
    if node.op == "Transpose":
        found = params.permutation(node).index(axis)
    elif node.op in RESHAPES:
        before = math.prod(x.shape[:axis])
        starts = (a for a in range(y.rank) if math.prod(y.shape[:a]) == before and y.shape[a] > 1)
        found = next(starts, None)
    elif node.op.startswith("Reduce"):
        reduced = params.reduced_axes(node)
        gone = 0 if node["keepdims"] else sum(other < axis for other in reduced)
        found = None if axis in reduced else axis - gone
    elif node.op == "Gather":
        indexed = params.axis(node)
        found = None if axis == indexed or x is not node.x else axis if axis < indexed else found
    elif _mixes_along(node, axis):
        return None
    return found if found is not None and y.shape[found] == x.shape[axis] else None


def _mixes_along(node: Node, axis: int) -> bool:
    """Whether elements change places along an axis, though its size may stay the same."""
    if node.op == "Slice":
        return axis in params.slices(node)
    if node.op == "Pad":
        return any(params.pad_widths(node)[axis])
    if node.op == "Resize":
        is_crop = node["coordinate_transformation_mode"] == "tf_crop_and_resize"
        return is_crop or params.resize_scales(node)[axis] != 1
    return node.op in POOLS and axis > 1


def equalized_tensors(graphs: Iterable[Graph], scheme: Scheme) -> dict[Value, int]:
    """Those in which every channel reaches the end of the range, with their channel axes."""
    return {
        x: region.axes[x]
        for graph in graphs
        for region in find_regions(graph, scheme)
        if all(EQUALIZE in form.node.origin.rewrites for form in (*region.sources, *region.sinks))
        for x in region.rounded
    }
