"""The stages of one model, ready to simulate, with their samples and their evaluator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from opfit.analysis.work import macs
from opfit.evaluation.evaluator import Evaluator, basis_of, evaluator_for
from opfit.evaluation.measures import OwnMetric, Task, TopOne
from opfit.evaluation.outputs import watched_tensors
from opfit.evaluation.padding import find_padding
from opfit.evaluation.state import feed_back
from opfit.ir.graph import Array, Graph, Value
from opfit.partition.stages import Stage
from opfit.quantize.calibrate.calibration import Calibration
from opfit.quantize.calibrate.ranges import Roles
from opfit.quantize.config import QuantizationConfig, Tensors
from opfit.quantize.floors import spare_db
from opfit.quantize.heuristics import HEURISTICS
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.imported import strip_pairs
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.network import Compute, Gradients, Host, Network, Watcher
from opfit.quantize.simulate.precision_levels import precision_levels
from opfit.quantize.simulate.simulation import Simulation
from opfit.quantize.simulate.stage_graphs import detach
from opfit.runtime.custom_ops import CustomOps
from opfit.runtime.gradients import Tape, random_signs

GradientWatcher = Callable[[Layer, Tape, Gradients], object]

_READOUT_SAMPLES, _RANKING_SAMPLES = 20, 12
# A drifting state shows only over many steps. A stream is as long as these budgets allow.
_MAX_STEPS, _STREAM_NODES, _STREAM_MACS = 1024, 30_000, 2e10
_RECORDED_STATES, _MORE_REFERENCES = 128, 256


class Simulator:
    def __init__(self, stages: Sequence[Stage], config: QuantizationConfig) -> None:
        self.config, self.precisions = config, precision_levels(config.checker)
        self.whole = stages[0].whole
        self.graphs: dict[int, Graph] = {}
        """The accelerator stages, in which every value has a name of its own."""
        self.imported: dict[Value, Encoding] = {}
        parts: dict[int, Graph | Host] = {}
        self.custom_ops = CustomOps(self.whole)
        for index, stage in enumerate(stages):
            if stage.device == "host":
                parts[index] = Host(self.custom_ops.cut_from(stage.graph))
            else:
                graph, found = strip_pairs(detach(stage.graph), config.scheme.activations)
                parts[index] = self.graphs[index] = graph
                self.imported |= found
        self.network = Network(
            parts, config.scheme, self.imported, {**config.states, **config.caches}
        )
        read = {name: y for name, y in self.whole.outputs.items() if name not in config.caches}
        self.outputs = tuple(read)
        on_host = {node for stage in stages for node in stage.reasons}
        self.watched = watched_tensors(self.whole.with_outputs(read), on_host)
        self.watched |= self.custom_ops.entries(stage.graph for stage in stages)

    def calibrate(self) -> Simulation:
        calibration = Calibration(self.network, self.config, Roles.of(self.whole))

        weighs = self.config.ranges == "mse" and self.config.scheme.activations.bits == 8

        self.observe(
            "Calibrating", calibration.observe, calibration.ranges.weigh if weighs else None
        )
        return Simulation(calibration, self.precisions, {})

    def observe(self, task: str, watch: Watcher, weigh: GradientWatcher | None) -> None:
        """Show every layer's tensors on each sample, and on a few samples their gradients too."""
        taped = _spread(len(self.samples), HEURISTICS.gradient_samples) if weigh else []
        for index, feeds in enumerate(self.samples):
            self.config.progress(task, index, len(self.samples))
            if not (weigh and index in taped):
                self.network.watch(feeds, watch)
                continue
            tape, seeds = self._taped(feeds, index)
            for layer in self.network.layers:
                watch(layer, tape.tensors)
            for layer, given, _ in self.network.backward(tape, seeds):
                weigh(layer, tape, given)
            del tape

    def taped(self, task: str) -> Iterator[tuple[Tape, Gradients]]:
        """Runs of samples that did not calibrate, since only those show what ranges clip."""
        samples = self.evaluator.feeds
        for done, index in enumerate(chosen := _spread(len(samples), _RANKING_SAMPLES)):
            self.config.progress(task, done, len(chosen))
            yield self._taped(samples[index], index)

    def _taped(self, feeds: Tensors, seed: int) -> tuple[Tape, Gradients]:
        """A run, and gradients for its outputs.

        Those have random signs, so that on average the square of an error's product with them is
        its share of the signal. One backward pass then gives that for an error in any tensor.
        """
        evaluator, random = self.evaluator, np.random.default_rng(seed)
        tape, seeds = self.network.record(feeds), {}
        for name in self.watched:
            y = self.network.named[name]
            weights = evaluator.error_weights(name, feeds, tape[y])
            seeds[y] = weights * random_signs(weights.shape, random)
        return tape, seeds

    def spare_db(self, simulation: Simulation) -> float:
        """By how much the held-out samples can be expected to pass, going by those that steer."""
        stream = self.stream(self.config.split.steering)
        steps = feed_back(partial(self.run, simulation.compute), stream, self.config.states)
        results = [outputs for _, outputs in steps]
        return spare_db(self.config, self.evaluator, results, self.task, self.more_references)

    @cached_property
    def task(self) -> Task | None:
        """The one that `min_agreement` applies to, which the user's own metric overrides."""
        if self.config.metric and self.config.min_agreement is not None:
            return OwnMetric(self.outputs, self.config.metric)
        return self.evaluator.task

    @cached_property
    def more_references(self) -> list[Tensors]:
        """Float outputs that show how close the leading classes tend to be."""
        if (
            self.config.min_agreement is None
            or self.config.states
            or not isinstance(self.task, TopOne)
        ):
            return []
        given = self.config.split.calibration
        some = [given[index] for index in _spread(len(given), _MORE_REFERENCES)]
        return self.config.remembered("references", lambda: [y for _, y in self._float_steps(some)])

    def stream(self, samples: Sequence[Tensors]) -> Sequence[Tensors]:
        """The samples in order, and for a model with state again and again, up to many steps."""
        if not self.config.states or not samples:
            return samples
        nodes = self.whole.nodes
        steps = min(
            _STREAM_NODES / len(nodes), _STREAM_MACS / (sum(map(macs, nodes)) + 1), _MAX_STEPS
        )
        held = list(samples)
        return [held[step % len(held)] for step in range(max(int(steps), len(held)))]

    @cached_property
    def samples(self) -> Sequence[Tensors]:
        """Those that calibrate, with the states that the float model reaches on them."""
        given = self.config.split.calibration
        if not self.config.states:
            return given
        recorded = [feeds for feeds, _ in self._float_steps(given)]
        return [*given, *(recorded[index] for index in _spread(len(recorded), _RECORDED_STATES))]

    @cached_property
    def evaluator(self) -> Evaluator:
        """On the samples that steer."""
        return self.config.remembered(("evaluator", *self.watched), self._new_evaluator)

    def _new_evaluator(self) -> Evaluator:
        split, is_stream = self.config.split, bool(self.config.states)
        steering = list(self._float_steps(split.steering))
        more = _spread(len(split.calibration), 0 if is_stream else _READOUT_SAMPLES - len(steering))
        feeds, outputs = zip(*steering, *self._float_steps([split.calibration[i] for i in more]))
        padding = find_padding(self.whole, feeds, partial(self.run, self.network.exact))
        basis = basis_of(len(self.config.samples or ()))
        evaluator = evaluator_for(
            self.whole, self.watched, feeds, outputs, padding, is_stream, basis
        )
        return evaluator.on(feeds[: len(steering)], outputs[: len(steering)])

    def _float_steps(self, samples: Sequence[Tensors]) -> Iterator[tuple[Tensors, Tensors]]:
        run = partial(self.run, self.network.exact)
        return feed_back(run, self.stream(samples), self.config.states)

    def run(self, compute: Compute, feeds: Tensors) -> Mapping[str, Array]:
        names = (*self.watched, *(self.outputs if self.config.metric else self.config.states))
        values = {name: self.network.named[name] for name in names}
        tensors = self.network.run(feeds, compute, set(values.values()))
        return {name: tensors[value] for name, value in values.items()}


def _spread(count: int, most: int) -> list[int]:
    """Evenly spaced places among `count`."""
    most = max(min(most, count), 0)
    return [place * count // most for place in range(most)]
