"""The stages of one model, ready to simulate, with their samples and their evaluator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from opfit.analysis.work import macs
from opfit.evaluate.evaluator import Estimate, Evaluator, basis_of
from opfit.evaluate.outputs import readout_of, watched_tensors
from opfit.evaluate.padding import find_padding
from opfit.evaluate.readout import Readout
from opfit.evaluate.state import feed_back
from opfit.ir.graph import Graph, Value
from opfit.partition.stages import Stage
from opfit.quantize.calibrate.calibration import Calibration
from opfit.quantize.calibrate.ranges import RangeMargin, Roles
from opfit.quantize.config import QuantizationConfig, Tensors
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.qdq.imported import strip_pairs
from opfit.quantize.simulate.network import Compute, Network
from opfit.quantize.simulate.precision_levels import precision_levels
from opfit.quantize.simulate.simulation import Simulation
from opfit.quantize.simulate.stage_graphs import detach
from opfit.runtime.interpreter import Interpreter
from opfit.runtime.runner import session_of
from opfit.session import Session

_READOUT_SAMPLES = 32
# A drifting state shows only over many steps. A stream is as long as these budgets allow.
_MAX_STEPS, _STREAM_NODES, _STREAM_MACS = 1024, 30_000, 2e10
_RECORDED_STATES = 128


class Simulator:
    def __init__(
        self, stages: Sequence[Stage], config: QuantizationConfig, most_samples: int | None = None
    ) -> None:
        """`most_samples` limits the calibration, for a trial that need only be rough."""
        self.config, self.precisions = config, precision_levels(config.checker)
        self.whole, self._most_samples = stages[0].whole, most_samples
        self.graphs: dict[int, Graph] = {}
        """The accelerator stages, in which every value has a name of its own."""
        self.imported: dict[Value, Encoding] = {}
        self._hosts: dict[int, Session] = {}
        self._interpreter = Interpreter()
        for index, stage in enumerate(stages):
            if stage.device == "host":
                self._hosts[index] = session_of(stage.graph)
            else:
                self.graphs[index], found = strip_pairs(
                    detach(stage.graph), config.scheme.activations
                )
                self.imported |= found
        self.watched = watched_tensors(self.whole, {n for stage in stages for n in stage.reasons})

    def network(self, graphs: Mapping[int, Graph]) -> Network:
        stages: dict[int, Graph | Session] = {**self._hosts, **graphs}
        return Network(
            dict(sorted(stages.items())), self.config.scheme, self.imported, self._interpreter
        )

    def calibrate(
        self, graphs: Mapping[int, Graph], margins: Mapping[str, RangeMargin]
    ) -> Simulation:
        self._interpreter.forget_constants()
        calibration = Calibration(self.network(graphs), self.config, margins, Roles.of(self.whole))
        self.each_sample("Calibrating", calibration.observe)
        return Simulation(calibration, self.precisions, {})

    def each_sample(self, task: str, run: Callable[[Tensors], object]) -> None:
        for done, feeds in enumerate(self.samples, start=1):
            run(feeds)
            self.config.progress(task, done, len(self.samples))

    def estimates(self, simulation: Simulation) -> list[Estimate]:
        """Of every part of every output, on the samples that steer."""
        run = partial(self._run, simulation.network, simulation.compute)
        stream = self.stream(self.config.split.steering)
        results = [outputs for _, outputs in feed_back(run, stream, self.config.states)]
        by_output = self.evaluator.estimates(results).values()
        return [estimate for parts in by_output for estimate in parts.values()]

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
        if self.config.states:
            recorded = [feeds for feeds, _ in self._float_steps(given)]
            given = [*given, *_spread(recorded, _RECORDED_STATES)]
        return _spread(given, self._most_samples) if self._most_samples else given

    @cached_property
    def readouts(self) -> dict[str, Readout]:
        split = self.config.split
        steps = self._steering_steps
        if not self.config.states:
            more = _spread(split.calibration, max(_READOUT_SAMPLES - len(steps), 0))
            steps = [*steps, *self._float_steps(more)]
        feeds, outputs = zip(*steps)
        padding = find_padding(self.whole, feeds, self._run_float)
        return {
            name: readout_of(value, [each[name] for each in outputs], feeds, padding.get(name))
            for name, value in self.watched.items()
        }

    @cached_property
    def evaluator(self) -> Evaluator:
        feeds, references = zip(*self._steering_steps)
        return self.evaluator_of(feeds, references)

    def evaluator_of(self, feeds: Sequence[Tensors], references: Sequence[Tensors]) -> Evaluator:
        basis = basis_of(len(self.config.samples or ()))
        return Evaluator(self.readouts, feeds, references, bool(self.config.states), basis)

    @cached_property
    def _steering_steps(self) -> list[tuple[Tensors, Tensors]]:
        return list(self._float_steps(self.config.split.steering))

    @cached_property
    def _run_float(self) -> Callable[[Tensors], Tensors]:
        network = self.network(self.graphs)
        return partial(self._run, network, network.exact)

    def _float_steps(self, samples: Sequence[Tensors]) -> Iterator[tuple[Tensors, Tensors]]:
        return feed_back(self._run_float, self.stream(samples), self.config.states)

    def _run(self, network: Network, compute: Compute, feeds: Tensors) -> Tensors:
        values = {name: network.named[name] for name in (*self.watched, *self.config.states)}
        tensors = network.run(feeds, compute, set(values.values()))
        return {name: tensors[value] for name, value in values.items()}


def _spread(samples: Sequence[Tensors], most: int) -> Sequence[Tensors]:
    if len(samples) <= most:
        return samples
    return [samples[index] for index in np.linspace(0, len(samples) - 1, most, dtype=int).tolist()]
