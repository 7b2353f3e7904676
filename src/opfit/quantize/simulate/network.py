"""All the stages as one sequence of steps, which can be run with or without rounding."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from opfit.ir.graph import FLOAT32, Array, Graph, Value
from opfit.quantize.config import Tensors
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.simulate.layers import Layer, find_layers
from opfit.runtime.interpreter import Interpreter
from opfit.session import Session
from opfit.targets.schemes import Scheme

Compute: TypeAlias = Callable[[Layer, list[Array]], list[Array]]
"""A layer's outputs from its inputs."""


@dataclass(frozen=True, eq=False)
class HostStage:
    session: Session
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def run(self, inputs: list[Array]) -> list[Array]:
        return list(self.session.run(dict(zip(self.session.input_names, inputs))).values())


class Network:
    """Host stages run whole. Accelerator stages, given as graphs, run layer by layer."""

    def __init__(
        self,
        stages: Mapping[int, Graph | Session],
        scheme: Scheme,
        imported: Mapping[Value, Encoding],
        interpreter: Interpreter,
    ) -> None:
        """No two of the graphs may share a value that is computed at run time."""
        self.graphs = {index: part for index, part in stages.items() if isinstance(part, Graph)}
        self.imported = imported
        """The encodings that the model came with."""
        self.interpreter = interpreter
        self.steps: list[Layer | HostStage] = []
        self.borders: dict[str, Value] = {}
        """The model's inputs and the stages' outputs."""
        self._inputs: list[str] = []
        for index, stage in stages.items():
            if isinstance(stage, Session):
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
        self._last_reader = {value: step for step in self.steps for value in step.inputs}

    def _border(self, name: str) -> Value:
        if name not in self.borders:
            self._inputs.append(name)
            self.borders[name] = Value(FLOAT32, None, name)
        return self.borders[name]

    def _add_host(self, session: Session) -> None:
        inputs = tuple(map(self._border, session.input_names))
        outputs = {name: Value(FLOAT32, None, name) for name in session.output_names}
        self.steps.append(HostStage(session, inputs, tuple(outputs.values())))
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

    def rerun(
        self, tensors: Mapping[Value, Array], changes: Mapping[Value, Array]
    ) -> dict[Value, Array]:
        """All the tensors of an exact run, after some of them are changed."""
        changed = dict(changes)
        for step in self.steps:
            if not changed.keys().isdisjoint(step.inputs):
                inputs = [changed[v] if v in changed else tensors[v] for v in step.inputs]
                outputs = self.exact(step, inputs) if isinstance(step, Layer) else step.run(inputs)
                changed.update(zip(step.outputs, outputs))
        return {**tensors, **changed}
