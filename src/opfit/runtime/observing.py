"""Running a graph to see what its inner tensors come to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from opfit.analysis.work import NO_SIZES, Sizes, is_counted
from opfit.ir.builder import Builder
from opfit.ir.graph import OPAQUE, Array, Graph, Value
from opfit.runtime.runner import Runner
from opfit.session import RunError


def observe(
    graph: Graph,
    values: Collection[Value],
    samples: Sequence[Mapping[str, Array]],
    summary: Callable[[Builder, Value], Value] = lambda _, value: value,
) -> dict[Value, list[Array]]:
    """Each tensor, or a `summary` of it, on each sample. Empty if the graph does not run.

    Verification runs the same model, and says what is wrong with it.
    """
    builder = Builder()
    watched = {f"watched {index}": value for index, value in enumerate(values)}
    probe = graph.with_outputs({name: summary(builder, value) for name, value in watched.items()})
    try:
        results = Runner(probe).run([probe], samples, watched) if watched else []
    except RunError:
        return {}
    return {value: [each[name] for each in results] for name, value in watched.items()}


def measure_sizes(graph: Graph, samples: Sequence[Mapping[str, Array]] | None) -> Sizes:
    """On the first sample, where some work has sizes that depend on the data."""
    if not samples or all(map(is_counted, graph.nodes)):
        return NO_SIZES
    tensors = [y for n in graph.nodes for y in n.outputs if not y.static and y.dtype != OPAQUE]
    shapes = observe(graph, tensors, samples[:1], lambda b, value: b.op("Shape", value))
    return Sizes({value.name: shape.tolist() for value, (shape,) in shapes.items() if value.name})
