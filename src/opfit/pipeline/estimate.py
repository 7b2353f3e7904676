"""The time and the memory that stages will take on the chosen device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from opfit.analysis.caching import graph_analysis
from opfit.analysis.work import NO_SIZES, Sizes, elements, is_counted
from opfit.cost.layers import layer_work, node_work
from opfit.cost.model import HOST, MEMORY, CostModel, time_at
from opfit.cost.work import work_of
from opfit.ir.graph import FLOATS, Graph, Node, Value
from opfit.ir.schemas import RESHAPES
from opfit.partition.stages import Stage
from opfit.results.estimate import Estimate, LayerTime
from opfit.targets.legality import LegalityChecker

_MILLISECOND = 1e6


def estimate(
    stages: Sequence[Stage],
    checker: LegalityChecker,
    sizes: Sizes = NO_SIZES,
    records: bool = True,
    promoted: Mapping[str, str] | None = None,
) -> Estimate | None:
    """None without a device, or if some work has open sizes. `promoted` is by output tensor."""
    whole, device = stages[0].whole, checker.target.devices.get(checker.device or "")
    if not checker.device or not device or not _is_counted(whole, sizes):
        return None
    timer = _Timer(whole, checker, sizes, promoted or {})
    parts = [part for stage in stages for part in timer.parts(stage)]
    by_engine = dict.fromkeys([*device.engines, MEMORY, "host", "borders"], 0.0)
    for _, engine, time in parts:
        by_engine[engine] += time / _MILLISECOND
    accelerated = [stage for stage in stages if stage.device == "accelerator"]
    return Estimate(
        device=checker.device,
        milliseconds=sum(by_engine.values()),
        by_engine={engine: time for engine, time in by_engine.items() if time},
        basis=device.basis,
        error=device.error,
        weight_bytes=sum(map(timer.weight_bytes, accelerated)),
        peak_activation_bytes=max(map(timer.peak_bytes, accelerated), default=0),
        layers=_slowest_first(parts, whole) if records else (),
    )


def _is_counted(graph: Graph, sizes: Sizes) -> bool:
    return _is_static(graph) or all(is_counted(sizes.node(node)) for node in graph.nodes)


@graph_analysis
def _is_static(graph: Graph) -> bool:
    return all(map(is_counted, graph.nodes))


def _slowest_first(
    parts: Sequence[tuple[Node | None, str, float]], graph: Graph
) -> tuple[LayerTime, ...]:
    times: dict[Node, float] = defaultdict(float)
    engines: dict[Node, str] = {}
    for node, engine, time in parts:
        if node and time:
            times[node] += time
            engines.setdefault(node, engine)
    ordered = sorted(times, key=times.__getitem__, reverse=True)
    return tuple(
        LayerTime(n.name, n.op, engines[n], times[n] / _MILLISECOND, graph.names[n.y])
        for n in ordered
    )


class _Timer:
    def __init__(
        self, graph: Graph, checker: LegalityChecker, sizes: Sizes, promoted: Mapping[str, str]
    ) -> None:
        self._graph, self._sizes, self._promoted = graph, sizes, promoted
        self._base, self._device = checker.precision, checker.target.devices[checker.device or ""]
        self._checkers = {name: checker.at(name) for name in {*promoted.values()}}
        self._checkers[self._base] = checker
        self._costs = {
            name: CostModel(checker.target, name, self._device) for name in self._checkers
        }
        self._bits = {
            name: (c.scheme.activations.bits, c.scheme.weights.bits) if c.scheme else (32, 32)
            for name, c in self._checkers.items()
        }
        self._work = layer_work(graph, checker.scheme, self._device)

    def parts(self, stage: Stage) -> Iterator[tuple[Node | None, str, float]]:
        is_host, is_bound = stage.device == "host", self._device.basis == "bound"
        known = node_work(self._graph) if is_host else self._work
        assessments = {name: c.assess_graph(self._graph) for name, c in self._checkers.items()}
        for node in stage.nodes:
            if (work := known.get(node)) is None or (is_host and is_bound):
                continue
            work = work if node.static else work_of(self._sizes.node(node))
            if is_host:
                yield node, "host", time_at(HOST, work)
            else:
                precision = self._precision(node.y)
                for part in self._costs[precision].parts(work, assessments[precision][node].engine):
                    yield node, *part
        if not is_host:
            yield from self._conversions(stage)
            crossing = sum(map(self._held_bytes, (*stage.inputs, *stage.outputs)))
            yield None, "borders", self._device.stage + crossing * self._device.border_byte

    def _conversions(self, stage: Stage) -> Iterator[tuple[Node, str, float]]:
        """Each counts once, at the wider of its two precisions, for the first node to need it."""
        readers: dict[tuple[Value, str], Node] = {}
        for node in stage.nodes if self._promoted else ():
            for x in node.activations:
                if x.dtype in FLOATS and x not in stage.inputs:
                    readers.setdefault((x, self._precision(node.y)), node)
        for (x, wanted), node in readers.items():
            if (made := self._precision(x)) != wanted:
                wider = self._costs[max(made, wanted, key=self._bits.__getitem__)]
                for part in wider.conversion_parts(elements(self._sizes.value(x))):
                    yield node, *part

    def weight_bytes(self, stage: Stage) -> int:
        stored = {
            x: elements(x) * (self._bits[self._precision(node.y)][1] if x.dtype in FLOATS else 8)
            for node in stage.nodes
            if not node.y.constant
            for x in node.operands
            if x.constant
        }
        return sum(stored.values()) // 8

    def peak_bytes(self, stage: Stage) -> int:
        """In the order of the file. A Reshape and a fused node need no room of their own."""
        last_reader = {x: node for node in stage.nodes for x in node.operands}
        held = {x: self._held_bytes(x) for x in stage.inputs}
        peak = total = sum(held.values())
        for node in stage.nodes:
            for y in node.outputs if not node.y.constant else ():
                total += held.setdefault(y, self._held_bytes(y))
            if node in self._work and node.op not in RESHAPES and total > peak:
                peak = total
            for x in node.operands:
                if last_reader[x] is node and x not in stage.outputs:
                    total -= held.pop(x, 0)
        return peak

    def _held_bytes(self, x: Value) -> int:
        width = self._bits[self._precision(x)][0] // 8 if x.dtype in FLOATS else x.dtype.itemsize
        return (x.size if x.static else elements(self._sizes.value(x))) * width

    def _precision(self, y: Value) -> str:
        if not self._promoted:
            return self._base
        return self._promoted.get(self._graph.names[y.producer.y if y.producer else y], self._base)
