"""All the stages as one sequence of steps, which can be run with or without rounding."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from opfit.ir.graph import FLOAT32, Array, Graph, Value
from opfit.ir.schemas import schema
from opfit.quantize.config import Tensors
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.simulate.layers import Layer, find_layers
from opfit.runtime.gradients import Tape, add_gradients, backpropagate, of_a_black_box
from opfit.runtime.interpreter import Interpreter
from opfit.runtime.runner import session_of
from opfit.session import Session
from opfit.targets.schemes import Scheme

Compute: TypeAlias = Callable[[Layer, list[Array]], list[Array]]
"""A layer's outputs from its inputs."""


Watcher: TypeAlias = Callable[[Layer, Mapping[Value, Array]], object]
Gradients: TypeAlias = dict[Value, Array]


@dataclass(frozen=True, eq=False)
class Host:
    graph: Graph

    @cached_property
    def session(self) -> Session:
        return session_of(self.graph)

    @cached_property
    def is_plain(self) -> bool:
        """Whether its nodes can be run one at a time."""
        return all(node.static and schema(node.op) and not node.bodies for node in self.graph.nodes)


@dataclass(frozen=True, eq=False)
class HostStage:
    host: Host
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def run(self, inputs: list[Array]) -> list[Array]:
        return list(self.host.session.run(dict(zip(self.host.graph.inputs, inputs))).values())

    def backpropagate(self, tape: Tape, gradients: Gradients) -> Gradients:
        graph = self.host.graph
        floats = [x for x in self.inputs if getattr(tape[x], "dtype", None) == FLOAT32]
        if not self.host.is_plain:
            outputs = [(tape[y], g) for y, g in gradients.items()]
            return {x: of_a_black_box(tape[x], outputs) for x in floats}
        own = dict(
            zip((*self.inputs, *self.outputs), (*graph.inputs.values(), *graph.outputs.values()))
        )
        tensors = tape.interpreter.run(graph.nodes, {own[x]: tape[x] for x in self.inputs})
        inner = {own[y]: g for y, g in gradients.items()}
        found = backpropagate(Tape(tape.interpreter, tensors), graph.nodes, inner)
        return {x: found[own[x]] for x in floats if own[x] in found}


class Network:
    """Host stages run whole. Accelerator stages, given as graphs, run layer by layer."""

    def __init__(
        self,
        stages: Mapping[int, Graph | Host],
        scheme: Scheme,
        imported: Mapping[Value, Encoding],
        states: Mapping[str, str],
    ) -> None:
        """No two of the graphs may share a value that is computed at run time. `states` has the
        outputs that come back as inputs."""
        self.graphs = {index: part for index, part in stages.items() if isinstance(part, Graph)}
        self.imported = imported
        """The encodings that the model came with."""
        self.interpreter = Interpreter()
        self.steps: list[Layer | HostStage] = []
        self.borders: dict[str, Value] = {}
        """The model's inputs and the stages' outputs."""
        self._inputs: list[str] = []
        for index, stage in stages.items():
            if isinstance(stage, Host):
                self._add_host(stage)
            else:
                self._add_accelerator(index, stage, scheme)
        self.layers = [step for step in self.steps if isinstance(step, Layer)]
        self.readers: dict[Value, list[Layer]] = {}
        self.sources: dict[Value, tuple[Layer, Value]] = {}
        """For each rounded tensor, the layer that sets its precision and the tensor that sets its
        scale: its own, unless it was only moved."""
        for layer in self.layers:
            for value in layer.inputs:
                self.readers.setdefault(value, []).append(layer)
            for value in layer.outputs:
                if value.dtype == FLOAT32:
                    moved = self.sources[layer.inputs[0]] if layer.keeps_scale else None
                    self.sources[value] = moved or (layer, value)
        self.named = {value.name: value for value in self.sources} | self.borders
        self.tied = dict(self._ties(states))
        """For a state's input, the layer and the tensor that give it: both have one encoding."""
        self._last_reader = {value: step for step in self.steps for value in step.inputs}

    def _ties(self, states: Mapping[str, str]) -> Iterator[tuple[Value, tuple[Layer, Value]]]:
        """The application hands a state's codes back as they are."""
        for output, name in states.items():
            for graph in self.graphs.values():
                x, y = graph.inputs.get(name), graph.outputs.get(output)
                if x in self.sources and y in self.sources and self.sources[y][0].nodes:
                    yield x, self.sources[y]

    def _border(self, name: str) -> Value:
        if name not in self.borders:
            self._inputs.append(name)
            self.borders[name] = Value(FLOAT32, None, name)
        return self.borders[name]

    def _add_host(self, host: Host) -> None:
        inputs = tuple(map(self._border, host.graph.inputs))
        outputs = {name: Value(FLOAT32, None, name) for name in host.graph.outputs}
        self.steps.append(HostStage(host, inputs, tuple(outputs.values())))
        self.borders.update(outputs)

    def _add_accelerator(self, index: int, graph: Graph, scheme: Scheme) -> None:
        for name, value in graph.inputs.items():
            self.steps.append(Layer(index, (), (self._border(name),), (value,)))
        self.steps += find_layers(graph, index, scheme, self.imported)
        self.borders.update(graph.outputs)

    def graph_of(self, layer: Layer) -> Graph:
        return self.graphs[layer.stage]

    def owner(self, layer: Layer) -> Layer:
        """The layer whose precision this one has."""
        moved = self.sources.get(layer.inputs[0]) if layer.keeps_scale else None
        return moved[0] if moved else layer

    def channel_axis(self, x: Value) -> int:
        """That of the nearest product, or else the usual one for the rank."""
        near = (*self.sources.get(x, ())[:1], *self.readers.get(x, ()))
        forms = (layer.linear for layer in near if x in (*layer.inputs, *layer.outputs))
        usual = 1 if x.rank > 3 else max(x.rank - 1, 0)
        return next((form.channel_axis for form in forms if form), usual)

    def exact(
        self, layer: Layer, inputs: list[Array], constants: Mapping[Value, Array] | None = None
    ) -> list[Array]:
        """A layer's outputs in float32, with stand-ins for any of its constants."""
        given = {**dict(zip(layer.inputs, inputs)), **(constants or {})}
        tensors = self.interpreter.run(layer.nodes, given) if layer.nodes else {}
        outputs = [tensors[value] for value in layer.outputs] if layer.nodes else inputs
        return [
            self.imported[value].rounded(array) if value in self.imported else array
            for value, array in zip(layer.outputs, outputs)
        ]

    def run(
        self, feeds: Tensors, compute: Compute, keep: Collection[Value] = ()
    ) -> dict[Value, Array]:
        """The tensors in `keep`. The others are dropped as soon as they have been read."""
        tensors = self.inputs(feeds)
        for step in self.steps:
            self.advance(step, tensors, compute, keep)
        return {value: tensors[value] for value in keep}

    def inputs(self, feeds: Tensors) -> dict[Value, Array]:
        """The tensors that a run starts from."""
        constants = {value: value.data for value in self.borders.values() if value.constant}
        return constants | {self.borders[name]: feeds[name] for name in self._inputs}

    def advance(
        self,
        step: Layer | HostStage,
        tensors: dict[Value, Array],
        compute: Compute,
        keep: Collection[Value] = (),
    ) -> None:
        inputs = [tensors[value] for value in step.inputs]
        outputs = compute(step, inputs) if isinstance(step, Layer) else step.run(inputs)
        tensors.update(zip(step.outputs, outputs))
        for value in step.inputs:
            if self._last_reader[value] is step and value not in keep:
                del tensors[value]

    def record(self, feeds: Tensors) -> Tape:
        """Every tensor of a run without any rounding, those inside a layer included."""
        tensors: dict[Value, Array] = {}
        borders = self.watch(feeds, lambda _, own: tensors.update(own), {*self.borders.values()})
        return Tape(self.interpreter, tensors | borders)

    def watch(
        self, feeds: Tensors, watcher: Watcher, keep: Collection[Value] = ()
    ) -> dict[Value, Array]:
        """A run without any rounding, which shows each layer's tensors to the watcher."""

        def compute(layer: Layer, inputs: list[Array]) -> list[Array]:
            tensors = self.interpreter.run(layer.nodes, dict(zip(layer.inputs, inputs)))
            tensors.update(() if layer.nodes else zip(layer.outputs, inputs))
            watcher(layer, tensors)
            return [tensors[y] for y in layer.outputs]

        return self.run(feeds, compute, keep)

    def backward(
        self, tape: Tape, seeds: Gradients
    ) -> Iterator[tuple[Layer, Gradients, Gradients]]:
        """Each layer that matters, from the last: the gradients of its outputs, and what it passes
        on to its inputs."""
        waiting = dict(seeds)
        for step in reversed(self.steps[self.steps.index(self.layers[0]) :]):
            if not (given := {y: waiting.pop(y) for y in step.outputs if y in waiting}):
                continue
            with np.errstate(all="ignore"):
                if isinstance(step, HostStage):
                    passed = step.backpropagate(tape, given)
                elif step.nodes:
                    passed = backpropagate(tape, step.nodes, given)
                else:
                    passed = {step.inputs[0]: given[step.outputs[0]]}
                add_gradients(waiting, passed)
            if isinstance(step, Layer):
                yield step, given, passed
