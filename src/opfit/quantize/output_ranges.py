"""Leaving to the host the last steps of an output that one scale cannot serve.

Those steps add a mask fill or an offset, scale some slices to their units, or join unlike parts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from opfit.analysis.work import macs
from opfit.evaluation.evaluator import Evaluator
from opfit.evaluation.outputs import is_measurable, light_tail, readout_of
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT32, Array, Graph, Node, Origin, Value
from opfit.quantize.config import QuantizationConfig, Tensors
from opfit.quantize.qdq.encoding import encode_constant
from opfit.quantize.weights.linear import Linear, linear
from opfit.runtime.observing import observe

SPLIT_OUTPUTS = "split-unlike-outputs"
_REASON = "One scale cannot serve its result: its ranges, offset or fill lie too far apart."
_SAMPLES = 9
_WELL_SERVED_DB = 26.0
"""Rounding this one tensor must leave room for all the other roundings, at the usual floor."""
_WORTH_RESCALING_DB = 6.0


def split_outputs(graph: Graph, config: QuantizationConfig) -> tuple[Graph, dict[str, str]]:
    """The new graph, and the names of the nodes that the host should run."""
    given = config.split.calibration or config.split.steering
    samples = [given[index] for index in range(0, len(given), max(len(given) // _SAMPLES, 1))]
    if not any(map(macs, graph.nodes)):
        return graph, {}

    def served(value: Value, arrays: Sequence[Array]) -> float:
        return _rounded_sqnr(value, arrays, samples, config)

    outputs = observe(graph, [*filter(is_measurable, graph.output_values)], samples)
    ill_served = [y for y, arrays in outputs.items() if served(y, arrays) < _WELL_SERVED_DB]
    tail = light_tail(ill_served)
    inner = {x: None for node in tail for x in node.activations if is_measurable(x)}
    seen = outputs | observe(graph, inner.keys() - outputs.keys(), samples)
    on_host: set[Node] = set()
    rescaled: dict[Node, tuple[Linear, Array, Array]] = {}
    producers = {value.producer for value in (*ill_served, *inner) if value.producer}
    for node in sorted(producers, key=lambda node: -node.serial):
        if node.y not in seen or not all(
            on_host.issuperset(graph.consumers[y]) for y in node.outputs
        ):
            continue
        if (reached := served(node.y, seen[node.y])) >= _WELL_SERVED_DB:
            continue
        if not macs(node):
            on_host.add(node)
        elif (form := linear(node)) and not form.weight.producer:
            mean, scale = _channel_statistics(form, np.stack(seen[node.y]))
            plain = [(array - mean) / scale for array in seen[node.y]]
            if served(node.y.twin(), plain) > reached + _WORTH_RESCALING_DB:
                rescaled[node] = form, mean, scale
    names = [node.name for node in on_host] + [_host_name(node) for node in rescaled]
    return _rescale(graph, rescaled), dict.fromkeys(sorted(names), _REASON)


def _rounded_sqnr(
    value: Value, arrays: Sequence[Array], samples: Sequence[Tensors], config: QuantizationConfig
) -> float:
    encoding = encode_constant(config.scheme.activations, np.stack(arrays).astype(FLOAT32))
    evaluator = Evaluator(
        {"": readout_of(value, arrays, samples)}, samples, [{"": array} for array in arrays]
    )
    parts = evaluator.estimates([{"": encoding.rounded(array.astype(FLOAT32))} for array in arrays])
    return min((estimate.sqnr for estimate in parts[""].values()), default=np.inf)


def _channel_statistics(form: Linear, stacked: Array) -> tuple[Array, Array]:
    """Each channel's mean, if the layer has a bias to absorb it, and its size as a power of two."""
    others = tuple(axis for axis in range(stacked.ndim) if axis != form.channel_axis + 1)
    mean = stacked.mean(others, keepdims=True)[0] * bool(form.bias)
    size = np.sqrt(np.square(stacked - mean, dtype=np.float64).mean(others, keepdims=True))[0]
    return mean, 2 ** np.round(np.log2(np.where(size > 0, size, 1))).astype(FLOAT32)


def _host_name(node: Node) -> str:
    return f"{node.name}/rescale"


def _rescale(graph: Graph, layers: Mapping[Node, tuple[Linear, Array, Array]]) -> Graph:
    """The layers give plain values, and new nodes after them restore each channel's range."""
    b = Builder()

    def edit(old: Node, node: Node) -> Sequence[Value] | None:
        if old not in layers:
            return None
        form, mean, scale = layers[old]
        matrix = form.matrix(form.weight.data) / scale.reshape(form.groups, -1, 1, 1)
        constants = [form.from_matrix(matrix)]
        if form.bias:
            bias = (form.bias.data.ravel() - mean.ravel()) / scale.ravel()
            constants.append(bias.reshape(form.bias.shape))
        b.origin = node.origin.through(SPLIT_OUTPUTS)
        (y,) = b.like(node, node.x, *constants)
        b.origin = Origin((_host_name(node),), (SPLIT_OUTPUTS,))
        return [b.add(b.mul(y, scale), mean) if form.bias else b.mul(y, scale)]

    return rebuild(graph, edit) if layers else graph
