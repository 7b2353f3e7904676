"""From samples to the encoding of every tensor and the rounded form of every constant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from opfit.ir import params
from opfit.ir.graph import FLOAT32, Array, Value
from opfit.quantize.calibrate.observers import Hessian
from opfit.quantize.calibrate.ranges import Ranges, Roles
from opfit.quantize.config import CORRECT_BIAS, GPTQ, QuantizationConfig
from opfit.quantize.qdq.encoding import Encoding, dtype_for, encode_constant, encode_range
from opfit.quantize.qdq.imported import encoding_of, imported_encoding
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.network import Network
from opfit.quantize.simulate.precision_levels import PrecisionLevel
from opfit.quantize.weights.gptq import gptq, mean_shift, with_shift
from opfit.targets.schemes import Format, Scheme

_WORTH_TELLING = 0.1  # Of the weights' norm: filters that carry nothing lose nothing.
_COARSE = ("int4", "uint8", "int8", "bfloat16")


@dataclass(frozen=True, slots=True)
class Stored:
    """A constant as the device holds it."""

    data: Array
    encoding: Encoding | None
    """None for float32."""


class Calibration:
    """Watches float runs, then answers for any scheme. No answer depends on another layer's."""

    def __init__(
        self,
        network: Network,
        config: QuantizationConfig,
        roles: Roles,
    ) -> None:
        self.network = network
        self.widened: set[tuple[Layer, str]] = set()
        """The layers, with their precisions, whose weight scale had to grow for the bias to fit."""
        self._skip = config.skip
        self.ranges = Ranges(network, config, roles)

        self._hessians: dict[Layer, Hessian] = {}
        self._first_readers: dict[Hashable, Layer] = {}
        self._compensated: dict[tuple[Layer, Format, bytes], Array] = {}
        self._encodings: dict[Value, dict[Format, Encoding]] = defaultdict(dict)
        self._stored: dict[Layer, dict[str, dict[Value, Stored]]] = defaultdict(dict)

    def observe(self, layer: Layer, tensors: Mapping[Value, Array]) -> None:
        self.ranges.add(layer, tensors)
        if (form := layer.linear) and form.has_patches and not form.weight.producer:
            if layer not in self._hessians:  # Queries, keys and values all read the same rows.
                window = params.window(form.node) if form.node.op == "Conv" else None
                first = self._first_readers.setdefault((form.x, form.groups, window), layer)
                self._hessians[layer] = self._hessians.get(first) or Hessian(form)
            if self._hessians[layer].layer is form:
                self._hessians[layer].add(tensors[form.x])

    def encoding(self, value: Value, scheme: Scheme | None) -> Encoding | None:
        """How a tensor that is computed at run time is rounded, if at all."""
        if value not in self.network.sources:
            return None
        source = self.network.sources[value][1]
        source = self.network.tied[source][1] if source in self.network.tied else source
        if scheme is None:
            return self.network.imported.get(source)
        known, form = self._encodings[source], scheme.activations
        if form not in known:
            known[form] = self._encode(source, scheme)
        return known[form]

    def _encode(self, source: Value, scheme: Scheme) -> Encoding:
        form = scheme.activations
        if source in self.network.imported or form.is_float:
            return self.network.imported.get(source) or Encoding(dtype_for(form))
        if fixed := scheme.output_ranges.get(self.network.sources[source][0].op):
            return encode_range(form, *fixed)
        return encode_range(form, *self.ranges.choose(source, form.bits))

    def stored(self, layer: Layer, precision: PrecisionLevel) -> dict[Value, Stored]:
        """The layer's constants, rounded."""
        known, scheme = self._stored[layer], precision.scheme
        if scheme is None:
            return {}
        if precision.name not in known:
            found = self._weights_and_bias(layer, precision.name, scheme)
            for value in layer.constants:
                if value not in found:
                    data = self.network.interpreter.data(value)
                    if scheme.needs_calibration:
                        data = self.ranges.with_least_fill(layer, data)
                    encoding = imported_encoding(value, scheme.activations) or encode_constant(
                        scheme.activations, data
                    )
                    found[value] = Stored(encoding.rounded(data), encoding)
            known[precision.name] = found
        return known[precision.name]

    def _weights_and_bias(
        self, layer: Layer, precision: str, scheme: Scheme
    ) -> dict[Value, Stored]:
        data, form = self.network.interpreter.data, layer.linear
        if form is None:
            return {}
        if form.is_norm and scheme.float_norm_parameters:
            return {value: Stored(data(value), None) for value in layer.constants}
        weights = data(form.weight)
        format_ = scheme.activations if form.is_channel_scale else scheme.weights
        if form.node.op == "LayerNormalization" and scheme.norm_weights:
            format_ = scheme.norm_weights
        x = self.encoding(form.x, scheme)
        assert x
        imported = imported_encoding(form.weight, format_)
        encoding = imported or encode_constant(format_, weights, form.weight_axis)
        if form.bias and scheme.bias.startswith("int") and not imported:
            # Half of the accumulator is left for the sum of products.
            least = np.abs(data(form.bias)).ravel() / (
                float(x.scale) * np.iinfo(scheme.bias).max / 2
            )
            least = least.reshape(-1, encoding.scale.size).max(axis=0)
            if (least > encoding.scale).any():
                coarsened = np.where(
                    encoding.spread(least > encoding.scale, weights.ndim), weights, 0
                )
                if np.linalg.norm(coarsened) > _WORTH_TELLING * np.linalg.norm(weights):
                    self.widened.add((layer, precision))
                encoding = encode_constant(format_, weights, form.weight_axis, least)

        y = self.encoding(layer.outputs[0], scheme)
        if scheme.requantizes_by_shift and y and not (imported or form.is_channel_scale):
            encoding = _for_a_shift(encoding, x, y)

        hessian = self._hessians.get(layer) if not imported else None
        if hessian and not hessian.finish():
            hessian = None
        corrects = bool(form.bias) and CORRECT_BIAS not in self._skip
        if hessian and format_.type in _COARSE and GPTQ not in self._skip:
            key = (layer, format_, encoding.scale.tobytes())  # Two precisions may share weights.
            if key not in self._compensated:
                centred = corrects and not encoding.is_float
                wanted = weights
                if form.bias and corrects and encoding.is_float:  # The bias is as coarse.
                    lost = data(form.bias) - encoding.rounded(data(form.bias))
                    wanted = with_shift(form, weights, lost, hessian)
                self._compensated[key] = gptq(form, wanted, encoding, hessian, centred)
            rounded = self._compensated[key]
        else:
            rounded = encoding.rounded(weights)
        found = {form.weight: Stored(rounded, encoding)}
        if form.bias:
            bias = data(form.bias)
            if hessian and corrects:
                bias = bias - mean_shift(form, rounded - weights, hessian).astype(FLOAT32)
            bias_encoding = encoding_of(form.bias.producer) or _encode_bias(
                bias, x, encoding, scheme
            )
            found[form.bias] = Stored(
                bias_encoding.rounded(bias) if bias_encoding else bias, bias_encoding
            )
        return found


def _for_a_shift(weights: Encoding, x: Encoding, y: Encoding) -> Encoding:
    """With the next wider scales that make requantizing a shift. Others would be rounded again."""
    ratio = x.scale.astype(np.float64) / y.scale
    scale = 2 ** np.ceil(np.log2(weights.scale * ratio)) / ratio
    return replace(weights, scale=np.asarray(scale, FLOAT32))


def _encode_bias(bias: Array, x: Encoding, weights: Encoding, scheme: Scheme) -> Encoding | None:
    if scheme.bias == "float32":
        return None
    if scheme.bias == "weights":
        return encode_constant(scheme.weights, bias)
    scale = np.asarray(x.scale * weights.scale)
    if weights.axis is not None:
        scale = np.resize(scale, bias.size)  # A ConvTranspose's groups share their scales.
    axis = None if weights.axis is None else bias.ndim - 1
    return Encoding(np.dtype(scheme.bias), scale, np.zeros(scale.shape, np.int64), axis)
