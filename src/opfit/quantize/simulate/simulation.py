"""Running the network with each layer at a precision of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from opfit.ir.graph import FLOAT16, FLOAT32, Array, Value
from opfit.ir.types import code_of
from opfit.quantize.calibrate.calibration import Calibration, Stored
from opfit.quantize.qdq.encoding import Encoding
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.precision_levels import PrecisionLevel

Levels: TypeAlias = Mapping[Layer, int]
"""The layers that are promoted, each with its place among the precision levels."""


class Simulation:
    """A layer's weights, inputs and outputs all have its precision. Where it reads a layer of
    another precision, the tensor is converted in between."""

    def __init__(
        self, calibration: Calibration, precisions: Sequence[PrecisionLevel], levels: Levels
    ) -> None:
        self.calibration, self.precisions = calibration, precisions
        self.network = calibration.network
        self.promoted, self._levels = levels, dict(levels)

        for value, (source, _) in self.network.sources.items():
            if value in self.network.tied:
                self._levels[source] = levels.get(self.network.tied[value][0], 0)
            elif not source.nodes and source.outputs[0] not in self.network.tied:
                # An input comes in as fine as any of its readers wants it.
                wanted = [levels.get(reader, 0) for reader in self.network.readers.get(value, ())]
                self._levels[source] = max([self._levels.get(source, 0), *wanted])

    def with_levels(self, levels: Levels) -> Simulation:
        return Simulation(self.calibration, self.precisions, levels)

    def narrow_shares(self) -> tuple[float, float]:
        """The shares of the multiply-adds with weights of at most 8 bits, and activations too."""
        weights = both = total = 0
        for layer in self.network.layers:
            precision = self.precision(layer)
            total += layer.macs
            weights += layer.macs * (precision.factor_bits(layer) <= 8)
            both += layer.macs * (precision.activation_bits == 8)
        if not total:
            return (float(self.precisions[0].activation_bits == 8),) * 2
        return weights / total, both / total

    def level(self, layer: Layer) -> int:
        return self._levels.get(self.network.owner(layer), 0)

    def precision(self, layer: Layer) -> PrecisionLevel:
        return self.precisions[self.level(layer)]

    def encoding(self, layer: Layer, value: Value) -> Encoding | None:
        """How a layer holds one of its inputs or outputs."""
        return self.calibration.encoding(value, self.precision(layer).scheme)

    def conversion(self, layer: Layer, value: Value) -> Encoding | None:
        """The encoding that a layer converts an input to, where it arrives in another."""
        if not layer.nodes or value not in self.network.sources:
            return None
        scheme, form = self.precision(layer).scheme, layer.linear
        if scheme and scheme.per_token_inputs and form and not form.is_channel_scale:
            return _per_token(form.channel_axis)
        wanted = self.encoding(layer, value)
        return None if wanted is self.encoding(self.network.sources[value][0], value) else wanted

    def stored(self, layer: Layer) -> dict[Value, Stored]:
        return self.calibration.stored(layer, self.precision(layer))

    def rounded(self, x: Array, encoding: Encoding | None) -> Array:
        if encoding and encoding.dtype == FLOAT16:  # numpy takes ten times as long.
            for dtype in (FLOAT16, FLOAT32):
                (x,) = self.network.interpreter.apply("Cast", [x], {"to": code_of(dtype)}, [dtype])
            return x
        return encoding.rounded(x) if encoding else x

    def compute(self, layer: Layer, inputs: list[Array]) -> list[Array]:
        inputs = [self.rounded(x, self.conversion(layer, v)) for v, x in zip(layer.inputs, inputs)]
        constants = {value: stored.data for value, stored in self.stored(layer).items()}
        outputs = self.network.exact(layer, inputs, constants)
        if layer.keeps_scale:
            return outputs
        return [self.rounded(y, self.encoding(layer, v)) for v, y in zip(layer.outputs, outputs)]

    def alone(self, layer: Layer, exact_inputs: list[Array]) -> list[Array]:
        """A layer's outputs, as if nothing before it had been rounded."""
        inputs = [
            self.rounded(x, self.encoding(layer, v)) for v, x in zip(layer.inputs, exact_inputs)
        ]
        return self.compute(layer, inputs)


@cache
def _per_token(axis: int) -> Encoding:
    return Encoding(np.dtype("int8"), token_axis=axis)
