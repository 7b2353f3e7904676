"""Mending what is known to break in low precision, before the graph is legalized and cut."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT32, FLOATS, Graph, Node, Value
from opfit.ir.schemas import RESHAPES
from opfit.quantize.accuracy import split_samples
from opfit.quantize.masks import HUGE_FILL, TAME_MASKS, find_masks, tame_masks
from opfit.quantize.simulate.network import Feeds
from opfit.quantize.simulate.precision_levels import PrecisionLevel, scheme_of
from opfit.results.fit import Exactness
from opfit.runtime.runner import Runner
from opfit.session import RunError
from opfit.targets.legality import LegalityChecker

PRESCALE_NORMS, SPLIT_OUTPUTS = "prescale-norm", "split-unlike-outputs"
CONDITIONING: Mapping[str, tuple[str, Exactness, str | None]] = {
    TAME_MASKS: (
        "A huge mask constant becomes one just large enough for the logits.",
        "conditional",
        "no row is fully masked, and the logits stay near the range that the samples gave",
    ),
    PRESCALE_NORMS: (
        "A normalization's input is scaled down, so that its squares fit float16.",
        "rounding",
        None,
    ),
    SPLIT_OUTPUTS: ("The host joins the parts of an output that differ in range.", "exact", None),
}

_SAMPLES = 32
_UNLIKE_RANGES = 16
_SAFE_TO_SQUARE = 64  # Deviations reach twice this, and float16 holds squares up to 255.


@dataclass(frozen=True, slots=True)
class Conditioned:
    graph: Graph
    host: dict[str, str]
    """The user's nodes that should stay on the host, and why."""


def condition(
    graph: Graph,
    checker: LegalityChecker,
    samples: Sequence[Feeds] | None,
    skip: Collection[str] = (),
) -> Conditioned:
    """Without samples, only masks are mended, and only for a float precision."""
    scheme = scheme_of(checker)
    if scheme is None or (scheme.needs_calibration and not samples):
        return Conditioned(graph, {})
    masks = [] if TAME_MASKS in skip else find_masks(graph)
    joins = [*_output_joins(graph)] if scheme.needs_calibration else []
    joins = [] if SPLIT_OUTPUTS in skip else joins
    norms = []
    if scheme.activations.type == "float16" and PRESCALE_NORMS not in skip:
        norms = [
            n for n in graph.nodes if _is_norm(n) and not PrecisionLevel(checker, scheme).takes(n)
        ]

    watched = [value for mask in masks for value in mask.logits] + [node.x for node in norms]
    watched += [value for chain in joins for value in chain[-1].activations]
    fitting, held_out = split_samples(samples or (), scheme)
    peaks = _peaks(graph, watched, (fitting or held_out)[:_SAMPLES])

    why = "It joins parts of unlike range, which one scale cannot hold."
    host = {node.name: why for chain in joins if _clashes(chain[-1], peaks) for node in chain}
    fills = {mask: _fill([peaks.get(value) for value in mask.logits]) for mask in masks}
    large = {node for node in norms if peaks.get(node.x, 0) > _SAFE_TO_SQUARE}
    builder, tame = Builder(), partial(tame_masks, {mask.node: mask for mask in masks}, fills)

    def replace(old: Node, node: Node) -> Sequence[Value] | None:
        return _prescaled(builder, node, peaks[old.x]) if old in large else tame(old, node)

    return Conditioned(rebuild(graph, replace) if masks or large else graph, host)


def _peaks(graph: Graph, values: list[Value], samples: Sequence[Feeds]) -> dict[Value, float]:
    """The greatest magnitudes, mask fills aside. Empty if there is nothing to run, or no way to."""
    watched = {f"watched {index}": value for index, value in enumerate(dict.fromkeys(values))}
    peaks: dict[Value, float] = {}
    if not watched or not samples:
        return peaks
    probe = graph.with_outputs(watched)
    try:
        with Runner(probe).session(probe) as session:
            for feeds in samples:
                for name, x in session.run(feeds).items():
                    peak = float(np.abs(x).max(initial=0, where=np.isfinite(x) & (x > -HUGE_FILL)))
                    peaks[watched[name]] = max(peaks.get(watched[name], 0), peak)
    except RunError:  # Verification and calibration run the same model, and say what is wrong.
        return {}
    return peaks


def _fill(peaks: Sequence[float | None]) -> float:
    """Beyond the widest gap between two logits by half, and then e**-20 smaller still."""
    if not peaks or None in peaks:
        return HUGE_FILL
    return min(math.ceil(3 * max(filter(None, peaks), default=0) + 20), HUGE_FILL)


def _output_joins(graph: Graph) -> Iterator[list[Node]]:
    """The nodes from an output back to each Concat that is only rearranged on its way there."""
    pending = [[value.producer] for value in graph.output_values if value.dtype in FLOATS]
    seen = set()
    while pending:
        chain = pending.pop()
        node = chain[-1]
        if node and node not in seen and node.op in (*RESHAPES, "Transpose", "Concat"):
            seen.add(node)
            if node.op == "Concat":
                yield [each for each in chain if each]
            pending += [[*chain, value.producer] for value in node.activations]


def _clashes(concat: Node, peaks: Mapping[Value, float]) -> bool:
    sizes = [peak for value in concat.activations if (peak := peaks.get(value))]
    return bool(sizes) and max(sizes) > _UNLIKE_RANGES * min(sizes)


def _is_norm(node: Node) -> bool:
    is_plain = len(node.outputs) == 1 and node.x.dtype == FLOAT32 if node.inputs else False
    kinds = ("Layer", "RMS", "Instance", "Group")
    return node.op in [f"{kind}Normalization" for kind in kinds] and is_plain


def _prescaled(builder: Builder, node: Node, peak: float) -> Sequence[Value]:
    factor = 2.0 ** -math.ceil(math.log2(peak / _SAFE_TO_SQUARE))
    builder.origin = node.origin.through(PRESCALE_NORMS)
    x = builder.mul(node.x, factor)
    return builder.like(node, x, *node.inputs[1:], epsilon=node["epsilon"] * factor**2)
