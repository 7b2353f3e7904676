"""Choosing the range that a tensor's codes span."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opfit.analysis.bounds import bounds
from opfit.analysis.masks import LEAST_FILL, fill_holders
from opfit.evaluation.outputs import light_tail
from opfit.ir import params
from opfit.ir.graph import FLOAT32, Array, Graph, Node, Value
from opfit.ir.schemas import ELEMENTWISE, MOVERS, RESHAPES
from opfit.quantize.calibrate.clipping import Curve, least_error_range, tail_allowance
from opfit.quantize.calibrate.observers import Channels, Histogram, Importance
from opfit.quantize.config import QuantizationConfig
from opfit.quantize.equalize.channel_scales import gate_floors
from opfit.quantize.equalize.regions import equalized_tensors
from opfit.quantize.heuristics import HEURISTICS
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.network import Gradients, Network
from opfit.runtime.gradients import Tape

_PERCENTILE_TAIL = 1e-5
_HEADROOM, _EQUALIZED_HEADROOM = 4.0, 12.0
"""With 16 bits, rounding costs far less than one unforeseen value that is clipped."""
_MAX_CURVE_NODES = 24
_SURE_LOGIT = 5.0
_FILL_GAP = 30  # A logit this far below the largest counts for nothing, even in 16 bits.


class Roles(NamedTuple):
    """The names of the tensors whose use, on either device, says more than the samples do."""

    masks: Collection[str]
    """They bring a fill to a Softmax."""
    score_logits: Collection[str]
    """A Sigmoid turns them into scores. The samples may have held nothing that scores high."""

    @classmethod
    def of(cls, whole: Graph) -> Roles:
        logits = {node.x for node in light_tail(whole.output_values) if node.op == "Sigmoid"}
        for node in reversed(whole.nodes):
            if node.op in MOVERS and not logits.isdisjoint(node.outputs):
                logits.update(node.activations)
        return cls(*({whole.names[x] for x in found} for found in (fill_holders(whole), logits)))


class Ranges:
    """Watches the layers' outputs, then gives each a range."""

    def __init__(
        self,
        network: Network,
        config: QuantizationConfig,
        roles: Roles,
    ) -> None:
        self._network, self._method = network, config.ranges
        equalized = equalized_tensors(network.graphs.values(), config.scheme)
        self._channels = {x: Channels(axis, x.shape[axis]) for x, axis in equalized.items()}
        self.masks = {value for value in network.sources if value.name in roles.masks}
        self._floors = {v: f for g in network.graphs.values() for v, f in gate_floors(g).items()}
        self._score_logits = {x for x in network.sources if x.name in roles.score_logits}
        self._clip_weight = HEURISTICS.peak_weight if roles.score_logits else HEURISTICS.clip_weight
        self._histograms: dict[Value, Histogram] = defaultdict(Histogram)
        self._importances: dict[Value, Importance] = defaultdict(Importance)
        self._least_row_peaks: dict[Node, float] = {}
        self._chosen: dict[tuple[Value, int], tuple[float, float]] = {}

    def add(self, layer: Layer, tensors: Mapping[Value, Array]) -> None:
        for value in layer.outputs:
            if value.dtype == FLOAT32 and not layer.keeps_scale:
                y = tensors[value]
                if (floor := self._floors.get(value)) is not None:
                    y = np.maximum(y, floor)
                if value in self._channels and self._method == "mse":
                    self._channels[value].add(y)
                    continue
                value = self._network.tied[value][1] if value in self._network.tied else value
                self._histograms[value].add(y[abs(y) < LEAST_FILL] if value in self.masks else y)
        if layer.op == "Softmax" and (node := layer.nodes[0]).x.size:
            peaks = tensors[node.x].max(axis=params.axis(node))
            least = float(peaks.min(initial=math.inf, where=peaks > -LEAST_FILL))
            self._least_row_peaks[node] = min(self._least_row_peaks.get(node, least), least)

    def weigh(self, layer: Layer, tape: Tape, gradients: Gradients) -> None:
        for value, gradient in gradients.items():
            if not layer.keeps_scale and value not in self._channels:
                self._importances[value].add(tape[value], gradient)

    def with_least_fill(self, layer: Layer, constant: Array) -> Array:
        """A mask's fill would take the whole range. It only has to outweigh logits in theirs."""
        if self.masks.isdisjoint(layer.outputs):
            return constant
        limited: Array = np.sign(constant) * np.float32(self._fill)
        return np.where(abs(constant) >= LEAST_FILL, limited, constant)

    @cached_property
    def _fill(self) -> float:
        seen = [self._histograms[value] for value in self.masks if value in self._histograms]
        low, high = min([0, *(x.low for x in seen)]), max([0, *(x.high for x in seen)])
        return 1.5 * (high - low) + _FILL_GAP

    def never_varied(self, value: Value) -> bool:
        return (
            value in self._histograms
            and value not in self.masks
            and self._histograms[value].low == self._histograms[value].high
        )

    def choose(self, value: Value, bits: int) -> tuple[float, float]:
        if (value, bits) not in self._chosen:
            if value in self._channels and self._method == "mse":
                room = 1 if bits == 8 else _EQUALIZED_HEADROOM
                below, above = self._channels[value].reach.max(axis=1) * room
                low, high = -float(below), float(above)
            else:
                low, high = self._measured(value, bits)
                low, high = self._with_unseen_tails(value, low, high) if bits == 8 else (low, high)
            if value in self.masks:
                floor = self._softmax_floor(value, bits) if self._method == "mse" else None
                low = min(low, 0) - self._fill if floor is None else floor
            if value in self._score_logits and self._method == "mse":
                high = max(high, _SURE_LOGIT)
            nodes = self._network.sources[value][0].nodes
            if len(nodes) > 1 and nodes[-1].op == "Clip":  # Fused, it is the range that clips.
                limits = bounds(value)
                low, high = max(low, limits.low), min(high, limits.high)
            self._chosen[value, bits] = low, high
        return self._chosen[value, bits]

    def _measured(self, value: Value, bits: int) -> tuple[float, float]:
        histogram = self._histograms[value]
        low, high = histogram.low, histogram.high
        if low > high:
            return 0.0, 0.0
        if self._method == "minmax":
            return low, high
        centres, counts = histogram.bins()
        if self._method == "percentile":
            below = np.cumsum(counts) / counts.sum()
            first, last = np.searchsorted(below, [_PERCENTILE_TAIL, 1 - _PERCENTILE_TAIL])
            return float(centres[first]), float(centres[last])
        if bits > 8:
            low, high = low * _HEADROOM, high * _HEADROOM
        if (floor := self._softmax_floor(value, bits)) is not None:
            return max(low, floor), high
        if bits > 8:
            return low, high
        ends = min(low, 0), max(high, 0)
        curve, importances = self._curve(value), None
        if curve is None and value in self._importances and not self._score_logits:
            importances = self._importances[value].of(centres)
        return least_error_range(centres, counts, *ends, curve, self._clip_weight, importances)

    def _with_unseen_tails(self, value: Value, low: float, high: float) -> tuple[float, float]:
        """Few values understate a range. An end that reaches the last of them is moved out."""
        histogram = self._histograms[value]
        if self._method != "mse" or low >= high:
            return low, high
        centres, counts = histogram.bins()
        limits, span = bounds(value), (high - low) / self._clip_weight
        if low < 0 and low <= centres[0]:
            low = max(low - tail_allowance(-centres, counts, span), limits.low)
        if high > 0 and high >= centres[-1]:
            high = min(high + tail_allowance(centres[::-1], counts[::-1], span), limits.high)
        return low, high

    def as_read(self, value: Value, x: Array) -> Array:
        """A tensor without what its readers ignore, and what its range may therefore leave out."""
        if (floor := self._floors.get(value, self._softmax_floor(value, 8))) is not None:
            return x.clip(min=floor)
        if value in self.masks:
            return x.clip(min=-self._fill)
        return curve(x) if (curve := self._curve(value)) else x

    def _past_views(self, value: Value) -> tuple[Graph, Value]:
        graph = self._network.graphs[self._network.sources[value][0].stage]
        while (reader := graph.sole_consumer(value)) and reader.op in (*RESHAPES, "Transpose"):
            value = reader.y
        return graph, value

    def _softmax_floor(self, value: Value, bits: int) -> float | None:
        """Far enough below a row's largest logit, all count for nothing: masked ones too."""
        graph, logits = self._past_views(value)
        reader = graph.sole_consumer(logits)
        if reader is None or self._least_row_peaks.get(reader, math.inf) == math.inf:
            return None
        margin = math.log(2**bits * logits.shape[params.axis(reader)]) * bits / 8
        return self._least_row_peaks[reader] - margin

    def _curve(self, value: Value) -> Curve | None:
        """The elementwise function through which alone a tensor is read."""
        graph, x = self._past_views(value)
        nodes: list[Node] = []
        known, waiting = {x}, set(graph.consumers[x])
        while waiting and len(nodes) < _MAX_CURVE_NODES and known.isdisjoint(graph.output_values):
            node = min(waiting, key=lambda node: node.serial)
            is_scalar = all(value in known or value.scalar is not None for value in node.operands)
            if node.op not in ELEMENTWISE or not is_scalar or node.y.dtype != FLOAT32 or not x.rank:
                break
            nodes.append(node)
            waiting.remove(node)
            if not waiting:
                shape, run = (1,) * (x.rank - 1) + (-1,), self._network.interpreter.run
                return lambda points: run(nodes, {x: points.reshape(shape)})[nodes[-1].y].ravel()
            known.add(node.y)
            waiting.update(graph.consumers[node.y])
        return None
