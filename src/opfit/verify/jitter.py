"""How far a model's outputs jump when its numbers move by little more than rounding.

A correct rewrite rounds differently, which can tip a near-tie or reshuffle an output that is
nothing but rounding noise. To tell those from a fault, the reference is run on inputs moved by
+d and by -d. In `f(x + d) + f(x - d) - 2 f(x)` the linear response cancels, so that being steep
excuses no error; what is left is the jumps and the noise.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np

from opfit.analysis.work import macs
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import Array, Graph, Namer, Node, Value
from opfit.runtime.runner import Runnable, Runner, Tensors
from opfit.session import RunError
from opfit.verify.outputs import as_array

Jumps: TypeAlias = dict[str, Array | None]
"""For each output, each element's largest jump, or None if its very shape changes."""

_PAIRS = 4
_INNER_POINTS = 2
_BELOW_FLOOR_DB = 20


def jumps(
    runner: Runner,
    model: Runnable,
    graph: Graph,
    feed: Tensors,
    wanted: Collection[str],
    floor: float,
) -> Jumps:
    """Empty if the model does not run on the moved inputs."""
    gains: dict[str, Array] = {}
    if not any(map(_is_movable, feed.values())):  # Token ids, say: move their embeddings.
        model, gains = _with_gains(graph)
    step = 10 ** (-(floor + _BELOW_FLOOR_DB) / 20)
    random = np.random.default_rng(0)
    feeds = [feed | gains]
    for _ in range(_PAIRS):
        up, down = dict(feeds[0]), dict(feeds[0])
        for name, array in feeds[0].items():
            if name in gains or _is_movable(array):
                move = step * random.standard_normal(array.shape)
                up[name], down[name] = (
                    np.array(array * (1 + d), array.dtype) for d in (move, -move)
                )
        feeds += up, down
    # A random operator draws anew on each run of a session.
    batches = [[one] for one in feeds] if runner.is_random else [feeds]
    try:
        results = [result for batch in batches for result in runner.run([model], batch, wanted)]
    except RunError:
        return {}
    return {name: _largest_jump([as_array(result[name]) for result in results]) for name in wanted}


def _largest_jump(results: Sequence[Array]) -> Array | None:
    still, *moved = results
    if any(result.shape != still.shape for result in moved):
        return None
    largest = np.zeros(still.shape)
    for up, down in zip(moved[::2], moved[1::2]):
        if still.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                jump = np.abs(np.add(up, down, dtype=np.float64) - still - still)
        else:
            jump = (up != still) | (down != still)
        largest = np.maximum(largest, np.nan_to_num(jump, posinf=0))
    return np.asarray(largest)


def _is_movable(given: object) -> bool:
    """Floats that are all whole numbers may be masks or counts, which must stay exact."""
    return (
        isinstance(given, np.ndarray) and given.dtype.kind == "f" and (given != given.round()).any()
    )


def _with_gains(graph: Graph) -> tuple[Graph, dict[str, Array]]:
    """The graph with its first computed floats multiplied by new inputs, and ones to feed those."""
    points = set(itertools.islice(filter(_starts_arithmetic, graph.nodes), _INNER_POINTS))
    unique, gains = Namer(graph.inputs), {}

    def amplify(old: Node, node: Node) -> list[Value] | None:
        if old not in points:
            return None
        gain = node.y.twin(unique("gain"))
        gains[gain.name] = gain
        return [Builder().mul(node.y, gain), *node.outputs[1:]]

    outputs = rebuild(graph, amplify).outputs
    ones = {name: np.ones(gain.shape, gain.dtype) for name, gain in gains.items()}
    return Graph({**graph.inputs, **gains}, outputs, graph.domains), ones


def _starts_arithmetic(node: Node) -> bool:
    is_lookup = node.op == "Gather" and node.x.constant is not None
    return node.y.static and node.y.dtype.kind == "f" and (is_lookup or macs(node) > 0)
