"""Whether a model takes shorter inputs when they are padded with zeros, and along which axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opfit.analysis.input_roles import role_of
from opfit.formats.onnx.load import Model
from opfit.formats.onnx.source import Source
from opfit.ir.graph import Array, Graph, Value
from opfit.results.plan import PlanPadding
from opfit.runtime.originals import Original
from opfit.runtime.runner import Runner
from opfit.samples.windows import along
from opfit.session import RunError
from opfit.verify.outputs import COARSE_FLOOR, FLOAT_FLOOR, check_output
from opfit.verify.probes import plain_probes


def find_padding(models: Sequence[Model]) -> PlanPadding | None:
    """For one model at several sizes. It needs a mask or a length, and must be seen to heed it."""
    graphs = [model.graph for model in models]
    inputs, outputs = _varying([g.inputs for g in graphs]), _varying([g.outputs for g in graphs])
    if not inputs or outputs is None:
        return None
    lengths = {sizes for axes in (*inputs.values(), *outputs.values()) for sizes in axes.values()}
    if len(lengths) > 1 or not has_mask(graphs[0]):
        return None
    padding = PlanPadding(
        *({k: (*axes,) for k, axes in each.items()} for each in (inputs, outputs))
    )
    return padding if _changes_nothing(models, padding, lengths.pop()) else None


def has_mask(graph: Graph) -> bool:
    roles = (role_of(graph, value) for value in graph.inputs.values())
    return any(role.is_mask or role.is_length for role in roles)


def _varying(
    sides: Sequence[Mapping[str, Value]],
) -> dict[str, dict[int, tuple[int, ...]]] | None:
    """By name and axis, the sizes that differ. None if some are not known."""
    found = {}
    for name in sides[0]:
        values = [side[name] for side in sides]
        if not all(value.static and value.rank == values[0].rank for value in values):
            return None
        by_axis = enumerate(zip(*(value.shape for value in values)))
        if axes := {axis: sizes for axis, sizes in by_axis if len(set(sizes)) > 1}:
            found[name] = axes
    return found


def _changes_nothing(models: Sequence[Model], padding: PlanPadding, sizes: Sequence[int]) -> bool:
    """The original, on an odd and an even length within each size, against itself padded."""
    first = models[0]
    if not isinstance(first.source, Source):  # Only ONNX runs at any length as it is.
        return False
    is_half = any(y.dtype.itemsize == 2 for node in first.graph.nodes for y in node.outputs)
    try:
        with Runner(first.graph).session(Original(first)) as session:
            for model, size in zip(models, sizes):
                lengths = (size // 2 + 1, size // 2 + 2)
                for probe, length in zip(plain_probes(model.graph, 2), lengths):
                    short = along(_unpadded(model.graph, probe, length), padding.inputs, length)
                    expected = session.run(short | model.pinned_values)
                    got = session.run(along(short, padding.inputs, size) | model.pinned_values)
                    for name, array in along(got, padding.outputs, length).items():
                        floor = COARSE_FLOOR if is_half else FLOAT_FLOOR
                        if check_output(name, expected[name], array, floor).outcome != "match":
                            return False
    except RunError:
        return False
    return True


def _unpadded(graph: Graph, probe: Mapping[str, Array], length: int) -> dict[str, Array]:
    """With masks and lengths that say that every position counts."""
    result = dict(probe)
    for name, value in graph.inputs.items():
        role = role_of(graph, value)
        if role.is_length or role.is_mask:
            result[name] = probe[name].copy()
            result[name].fill(length if role.is_length else 1)
    return result
