"""Choosing the inputs to verify on, by running the original on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from opfit import limits
from opfit.analysis.work import elements, macs
from opfit.errors import OpfitError
from opfit.ir.graph import Array, Graph
from opfit.runtime.originals import Runs
from opfit.runtime.runner import Tensors
from opfit.session import RunError
from opfit.verify.outputs import as_array, has_nan, why_uninformative
from opfit.verify.probes import Prober, Style

MAX_SAMPLES, MAX_PROBES = 16, 8
_HUGE = np.float32(1e30)
_MAX_KEPT_BYTES = 256 * 2**20
# Signed probes run until they have cost about this many multiply-adds; there is always one.
_PROBE_BUDGET = 4 * 10**9
_LOOP_PASSES, _MACS_A_SECOND = 1000, 10**10
_COST_OF_NODE, _COST_OF_ELEMENT = 200_000, 20


@dataclass(slots=True)
class References:
    """Inputs, the user's samples first, and what the original gives for each."""

    feeds: list[Tensors] = field(default_factory=list)
    outputs: list[Tensors] = field(default_factory=list)
    samples: int = 0
    refusals: list[str] = field(default_factory=list)
    """One for each probe that the original failed on."""

    discarded: int = 0
    """Probes that the original's guards turned out not to cover."""

    def add(self, feed: Tensors, outputs: Tensors) -> None:
        self.feeds.append(feed)
        self.outputs.append(outputs)


def gather(
    session: Runs,
    graph: Graph,
    prober: Prober,
    samples: Sequence[Mapping[str, Array]],
    pinned: Mapping[str, Array],
) -> References:
    """Run samples, then signed probes, then milder ones for as long as something is unproven.

    Raises `RunError` if nothing at all runs.
    """
    found = References()
    for index in range(min(len(samples), MAX_SAMPLES)):
        feed = dict(samples[index])
        if any(name not in feed and name not in pinned for name in session.input_names):
            feed = prober.probe(index) | feed  # The stand-ins for unknown operators.
        found.add(feed, _run_sample(session, feed | dict(pinned), index))
        found.samples += 1
        kept = sum(as_array(a).nbytes for a in (*feed.values(), *found.outputs[-1].values()))
        if kept * (found.samples + 1) > _MAX_KEPT_BYTES:
            break

    cost = sum(macs(n) + _COST_OF_NODE + _COST_OF_ELEMENT * elements(n.y) for n in graph.nodes)
    has_loop = any(node.op == "Loop" for node in graph.walk())  # A probe can make it endless.
    seconds = limits.MAX_LOOP_SECONDS + _LOOP_PASSES * cost / _MACS_A_SECOND if has_loop else None

    def attempt(feed: Tensors, only_if_finite: bool = False) -> None:
        try:
            outputs = session.run(feed | dict(pinned), seconds)
        except RunError as error:
            found.refusals.append(str(error))
        else:
            if not only_if_finite or all(map(_is_ordinary, outputs.values())):
                found.add(feed, outputs)
            else:
                found.discarded += 1

    count = _probe_count(graph, cost)
    for index in range(count):
        attempt(prober.probe(index))
    if found.samples and len(found.feeds) == found.samples:
        # Integers are the hard ones to guess: sizes, rates and modes.
        integers = {k: a for k, a in found.feeds[0].items() if as_array(a).dtype.kind in "iu"}
        for index in range(count if integers else 0):
            attempt(prober.probe(index) | integers)
    for index, style in enumerate(list(Style)[1:], start=count):
        if _suffices(found):
            break
        attempt(prober.probe(index, style))
    for feed in prober.guarded_probes() if found.feeds else ():
        attempt(feed, only_if_finite=True)
    if not found.feeds:
        raise RunError(ValueError(found.refusals[0]))
    return found


def _is_ordinary(output: object) -> bool:
    array = as_array(output)
    return array.dtype.kind != "f" or bool((abs(array) < _HUGE).all())


def _run_sample(session: Runs, feed: Tensors, index: int) -> Tensors:
    try:
        return session.run(feed)
    except RunError as error:
        raise OpfitError(
            f"The original model fails on sample {index}: {error}",
            "Check the sample's values against what the model takes.",
        ) from None


def _probe_count(graph: Graph, cost: int) -> int:
    """More for a cheap model, whose few values cover less."""
    is_cost_known = all(node.static and node.op != "Loop" for node in graph.nodes)
    most = MAX_PROBES if is_cost_known else 2
    return max(1, min(_PROBE_BUDGET // max(cost, 1), most))


def _suffices(found: References) -> bool:
    """Whether some probe ran without NaN, and every output tells something."""
    if all(map(has_nan, found.outputs[found.samples :])):
        return False
    by_output = zip(*(outputs.values() for outputs in found.outputs))
    return not any(why_uninformative([as_array(each) for each in all_]) for all_ in by_output)
