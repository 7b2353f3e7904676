"""A graph as a sequence of parts, of which some are static tiles that run many times.

A tile computes nothing but true positions of each tensor, so it needs no padding of its own. Where
the original pads, a mask sets what lies beyond the tensor's ends to zero. That makes the first and
last tiles exact, and an input that is shorter than one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opfit.analysis.work import NO_SIZES, Sizes
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import INT64, DType, Graph, Namer, Node, Origin, Value, nodes_between
from opfit.results.plan import PlanDirection, PlanJoin, PlanWindow
from opfit.specialize.layout import Layout, hull, lay_out
from opfit.specialize.regions import Takes, find_regions, without_shape_reads
from opfit.specialize.slides import CONVOLUTIONS, Axes, Slide, Span

TILES = "tiles"


class Piece(NamedTuple):
    graph: Graph
    directions: tuple[PlanDirection, ...] = ()
    """How it is tiled, if it is."""
    overlap: float = 0
    """The share of work that its tiles repeat."""


class Tiled(NamedTuple):
    pieces: list[Piece]
    """In the order that they run, tied by tensor name."""
    whole: Graph
    """Untiled, with every tensor that passes between pieces as an output."""


def tile(
    graph: Graph, takes: Takes, may_tile: Callable[[Node], bool], measure: Callable[[Graph], Sizes]
) -> Tiled | None:
    """None if there is nothing to tile. `measure` gives the sizes of a real run, if any."""
    if any(node.op in CONVOLUTIONS and not node.static for node in graph.nodes):
        graph = without_shape_reads(graph)
    regions = find_regions(graph, takes, may_tile)
    lengths, sizes = _Lengths(), measure(graph) if regions else NO_SIZES
    tiles = [
        _Tile(layout, lengths) for region in regions for layout in lay_out(graph, region, sizes)
    ]
    if not tiles:
        return None
    groups = _in_order(graph, tiles)
    crossing = dict.fromkeys(x for group in groups for x in _reads(group))
    names = {value: name for name, value in (*graph.outputs.items(), *graph.inputs.items())}
    unique = Namer([*graph.inputs, *graph.outputs])
    names |= {x: unique(x.name or graph.names[x]) for x in crossing if x not in names}
    wanted = {names[x]: x for x in crossing if x.producer} | dict(graph.outputs)
    pieces, tiled = [], {y for each in tiles for y in each.layout.outputs}
    for group in groups:
        if isinstance(group, _Tile):
            pieces.append(group.piece(wanted, names))
            continue
        made = {y for node in group for y in node.outputs}
        outputs = {name: y for name, y in wanted.items() if y in made}
        if group is groups[0]:  # Some piece must give what no node makes.
            outputs |= {k: y for k, y in wanted.items() if not y.producer and y not in tiled}
        read = dict.fromkeys((*_reads(group), *(y for y in outputs.values() if y not in made)))
        twins = {x: x.twin(names[x]) for x in read if not x.constant}
        part = Graph({names[x]: x for x in twins}, outputs, graph.domains)
        pieces += [Piece(rebuild(part, lambda *_: None, twins))] * bool(outputs)
    return Tiled(pieces, graph.with_outputs(wanted))


def _reads(group: _Tile | Sequence[Node]) -> list[Value]:
    if isinstance(group, _Tile):
        return [*group.inputs, *(x for each in group.joined.values() for x in each)]
    made = {y for node in group for y in node.outputs}
    return [x for node in group for x in node.activations if x not in made]


def _in_order(graph: Graph, tiles: Sequence[_Tile]) -> list[_Tile | list[Node]]:
    """The tiles, and between them the other nodes, each as early as it can run."""
    levels = {y: 2 * index + 1 for index, each in enumerate(tiles) for y in each.layout.outputs}
    needed = [*graph.outputs.values(), *(x for each in tiles for x in _reads(each))]
    plain: list[list[Node]] = [[] for _ in range(len(tiles) + 1)]
    for node in nodes_between(levels, needed):
        index = max(((levels.get(x, 0) + 1) // 2 for x in node.operands), default=0)
        levels.update(dict.fromkeys(node.outputs, 2 * index))
        plain[index].append(node)
    return [plain[0], *(each for pair in zip(tiles, plain[1:]) for each in pair)]


class _Lengths:
    """Nodes for the host that give the lengths of whole tensors, and masks of those lengths."""

    def __init__(self) -> None:
        self._b = Builder()
        self._known: dict[tuple[Value, int], Value] = {}
        self._made: dict[object, Value] = {}

    def of(self, value: Value, axis: int) -> Value:
        if (value, axis) not in self._known:
            size = (value.dims or ())[axis]
            self._known[value, axis] = self._once(
                size if type(size) is int else (value, axis), lambda: self._read(value, axis)
            )
        return self._known[value, axis]

    def follow(self, x: Value, x_axis: int, slide: Slide, y: Value, y_axis: int) -> None:
        """Work out the length of `y`, which will never be whole before the tiles have run."""
        b, given, padding = self._b, self.of(x, x_axis), slide.before + slide.after
        if slide.is_transposed:
            scale, shift, divisor = slide.stride, slide.span - slide.stride - padding, 1
        else:
            scale, shift, divisor = 1, padding - slide.span + slide.stride, slide.stride
        if not y.static:
            self._known[y, y_axis] = (
                given
                if (scale, shift, divisor) == (1, 0, 1)
                else self._once(
                    (given, scale, shift, divisor),
                    lambda: b.div(b.add(b.mul(given, scale), shift), divisor),
                )
            )

    def mask(self, length: Value, rank: int, axis: int, dtype: DType, step: int) -> Value:
        """Ones for that length. A tile's window of it has zeros beyond the ends."""

        def make() -> Value:
            unit = np.arange(rank) == axis
            shape = self._b.add(self._b.mul(length, unit.astype(INT64)), (~unit).astype(INT64))
            ones = Value(dtype, [None if each else 1 for each in unit])
            one = self._b.constant(1, dtype)
            return Node("Expand", [one, shape], {}, [ones], self._b.origin).y

        return self._once((length, rank, axis, dtype, step), make, "mask")

    def _once(self, key: object, make: Callable[[], Value], kind: str = "length") -> Value:
        if key not in self._made:
            name = f"{TILES}/{kind}_{len(self._made)}"
            self._b.origin = Origin((name,))
            self._made[key] = make()
            self._made[key].name = name
        return self._made[key]

    def _read(self, value: Value, axis: int) -> Value:
        if type(size := (value.dims or ())[axis]) is int:  # A node, so that a stage can give it.
            given = Value.of(np.array(size, INT64))
            return Node("Identity", [given], {}, [given.twin()], self._b.origin).y
        return self._b.op("Gather", self._b.op("Shape", value), np.array(axis, INT64))


class _Tile:
    """One region as a static graph."""

    def __init__(self, layout: Layout, lengths: _Lengths) -> None:
        self.layout, self._axes, self._b = layout, layout.region.axes, Builder()
        motions = layout.region.motions
        made = {y for node in motions for y in node.outputs}
        self._windows = layout.windows
        self._masks: dict[Value, list[tuple[int, Value]]] = {}
        self._cuts: dict[Value, dict[int, tuple[int, Span, int]]] = {}
        """Of the inputs, by direction: the axis, the first window and the step."""
        for node, each in motions.items():
            (x, axes), *_ = each.operands.items()
            for y in node.outputs:
                for x_axis, slide, y_axis in zip(axes, each.slides, each.axes):
                    lengths.follow(x, x_axis, slide, y, y_axis)
            for x in (x for x in each.operands if x not in made):
                self._cuts[x] = dict(enumerate(self._cut(x)))
            if x in made and x not in self._masks and any(s.reads_padding for s in each.slides):
                self._masks[x] = list(self._plan_masks(x, lengths))
        whole = [x for node in motions for x in node.activations if x not in self._axes]
        self.inputs = {x: self._input(x) for x in (*self._cuts, *whole)}
        self.joined = {y: [lengths.of(y, axis) for axis in self._axes[y]] for y in layout.outputs}

    def piece(self, wanted: Mapping[str, Value], names: Mapping[Value, str]) -> Piece:
        layout, new = self.layout, dict(self.inputs)
        masked: dict[Value, Value] = {}
        for node in layout.region.motions:
            self._add(node, new, masked)
        outputs = {name: y for name, y in wanted.items() if y in self.joined}
        results = {}
        for name, y in outputs.items():
            self._b.origin = y.producer.origin if y.producer else Origin()
            results[name] = self._crop(new[y], y, [(0, step) for step in layout.steps(y)])
        directions = tuple(
            PlanDirection(
                dict(self._plan_windows(index, names)),
                {
                    name: PlanJoin(
                        self._axes[y][index], layout.steps(y)[index], names[self.joined[y][index]]
                    )
                    for name, y in outputs.items()
                },
            )
            for index in range(len(layout.units))
        )
        graph = Graph({names[x]: y for x, y in self.inputs.items()}, results, layout.graph.domains)
        return Piece(graph, directions, layout.work[0] / layout.work[1] - 1)

    def _plan_windows(
        self, direction: int, names: Mapping[Value, str]
    ) -> Iterator[tuple[str, PlanWindow]]:
        for x, cuts in self._cuts.items():
            if direction in cuts:
                axis, (start, end), step = cuts[direction]
                yield names[x], PlanWindow(axis, start, step, end - start)

    def _cut(self, x: Value) -> Iterator[tuple[int, Span, int]]:
        return zip(self._axes[x], self._windows[x], self.layout.steps(x))

    def _plan_masks(self, x: Value, lengths: _Lengths) -> Iterator[tuple[int, Value]]:
        """Tensors of one length share a mask, whose window then covers them all."""
        for direction, (axis, span, step) in enumerate(self._cut(x)):
            mask = lengths.mask(lengths.of(x, axis), x.rank, axis, x.dtype, step)
            cuts = self._cuts.setdefault(mask, {direction: (axis, span, step)})
            cuts[direction] = axis, hull([[span], [cuts[direction][1]]])[0], step
            yield direction, mask

    def _input(self, x: Value) -> Value:
        sizes = {axis: end - start for axis, (start, end), _ in self._cuts.get(x, {}).values()}
        return Value(x.dtype, [sizes.get(axis, size) for axis, size in enumerate(x.dims or ())])

    def _add(self, node: Node, new: dict[Value, Value], masked: dict[Value, Value]) -> None:
        b, each, made = self._b, self.layout.region.motions[node], self._windows[node.y]
        needed = [slide.needs(span) for slide, span in zip(each.slides, made)]
        inputs = [x and new.get(x, x) for x in node.inputs]
        b.origin = Origin((f"{node.name}/{TILES}",))
        for index, x in enumerate(node.inputs):
            if x in self._masks and any(slide.reads_padding for slide in each.slides):
                masked[x] = masked.get(x) or self._masked(x, new)
                inputs[index] = self._crop(masked[x], x, needed)
            elif x in each.operands:
                inputs[index] = self._crop(new[x], x, needed)
        b.origin = node.origin
        starts = [slide.first_made(span) for slide, span in zip(each.slides, made)]
        for old, y in zip(node.outputs, b.like(node, *inputs, **each.changes)):
            new[old] = self._slice(y, each.axes, starts, self._windows[old])
            new[old].name = old.name

    def _masked(self, x: Value, new: Mapping[Value, Value]) -> Value:
        result = new[x]
        for direction, mask in self._masks[x]:
            axis, (start, _), _ = self._cuts[mask][direction]
            window = self._slice(new[mask], (axis,), [start], [self._windows[x][direction]])
            result = self._b.mul(result, window)
        return result

    def _crop(self, held: Value, x: Value, wanted: Sequence[Span]) -> Value:
        """`held` is the window of `x`."""
        return self._slice(held, self._axes[x], [start for start, _ in self._windows[x]], wanted)

    def _slice(self, x: Value, axes: Axes, starts: Sequence[int], wanted: Sequence[Span]) -> Value:
        for axis, start, (first, end) in zip(axes, starts, wanted):
            x = self._b.slice(x, axis, first - start, end - start)
        return x
