"""Cutting a variant into tiled and untiled parts, if it needs that and the result is the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from opfit.analysis.work import Sizes
from opfit.errors import OpfitError
from opfit.evaluation.evaluator import basis_of, evaluator_for
from opfit.folder.execution import Tensors, in_tiles, tiles_of
from opfit.ir.graph import FLOATS, Array, Graph, Node, Value
from opfit.pipeline.parts import Built, Part, Settings
from opfit.results.fit import Tiling
from opfit.results.plan import PlanDirection
from opfit.results.quantization import OutputAccuracy, Quantization
from opfit.results.verification import Verification
from opfit.runtime.observing import measure_sizes
from opfit.runtime.runner import Runnable, Runner
from opfit.samples.reader import Samples, computed
from opfit.samples.splitting import LEAST_SAMPLES, Split, distinct, split
from opfit.samples.windows import resized
from opfit.session import RunError
from opfit.specialize.tiles import TILES, Piece, Tiled, tile
from opfit.verify.baseline import Baseline
from opfit.verify.verifier import Verifier

_MOST_TILES = 128
_MOST_VERIFIED = 2


class Cut(NamedTuple):
    """A variant in parts."""

    tiled: Tiled
    parts: list[Part]
    verification: Verification | None
    """Of the parts as they were cut, against the original."""
    steering: Sequence[Mapping[str, Array]] = ()
    held_out: Sequence[Mapping[str, Array]] = ()
    """Samples to measure the quantized parts on together. No part has seen the second."""


def cut_into_parts(whole: Part, settings: Settings) -> Cut | None:
    context = settings.context(whole)

    def takes(node: Node) -> bool:
        return context.target.accepts(node) or context.lowering.can_lower(node)

    measure = partial(measure_sizes, samples=whole.verified_on)
    if not (tiled := tile(whole.model.graph, takes, lambda n: not context.is_pinned(n), measure)):
        return None
    if settings.labels or settings.metric or settings.min_agreement is not None:
        raise OpfitError(
            "The model needs tiles, whose accuracy is only measured in dB.",
            "Leave out --labels and --min-agreement, and use opfit evaluate. Or add --skip tiles.",
        )
    settings.progress("Cutting into tiles", 0, 0)
    verification = _verified(whole, tiled) if settings.verify else None
    if verification and not verification.passed:
        return Cut(tiled, [], verification)
    samples = _by_piece(tiled, whole.verified_on, _MOST_VERIFIED)
    given, roles = whole.calibration and distinct(whole.calibration), Split((), (), ())
    if given and len(given) >= 2 * LEAST_SAMPLES:
        roles = split(given)
        assert isinstance(roles.certification, Samples)
        held = set(roles.certification.indices)
        given = given.picked(i for i, index in enumerate(given.indices) if index not in held)
    calibration = _by_piece(tiled, given, _MOST_TILES)
    margin = 10 * math.log10(sum(bool(piece.directions) for piece in tiled.pieces))
    parts = [
        Part(
            _name(whole.name, index, piece),
            structs.replace(whole.model, graph=piece.graph, pinned_values={}, is_derived=True),
            samples[index],
            calibration[index],
            host=_bookkeeping(piece.graph),
            directions=piece.directions,
            margin=margin * bool(piece.directions),
        )
        for index, piece in enumerate(tiled.pieces)
    ]
    return Cut(tiled, parts, verification, roles.steering, roles.certification)


def tilings(tiled: Tiled, sizes: Sizes) -> Iterator[Tiling | None]:
    """For each piece. `sizes` are those of the untiled graph."""
    for piece in tiled.pieces:
        if not piece.directions:
            yield None
            continue
        name = next(iter(piece.graph.outputs))
        whole = sizes.value(tiled.whole.outputs[name])
        joins = [direction.outputs[name] for direction in piece.directions]
        counts = (-(-whole.shape[join.axis] // join.step) for join in joins)
        count = math.prod(counts) if whole.static else None
        yield Tiling(name, tuple(join.step for join in joins), piece.overlap, count)


def measured_together(
    report: Quantization, graph: Graph, parts: Sequence[Built], cut: Cut
) -> Quantization:
    """With the model's own outputs in the place of those that pass from tiles to tiles."""
    if not cut.held_out:
        note = (
            "Each tiled part was measured alone, on exact inputs. To measure them together, give "
            f"at least {2 * LEAST_SAMPLES} samples."
        )
        return structs.replace(report, notes=(*report.notes, note))
    outputs = end_to_end(graph, parts, cut.held_out, report.min_sqnr)
    tiled = {name for part in cut.parts if part.directions for name in part.model.graph.outputs}
    others = [y for y in report.outputs if y.name not in tiled and y.name not in graph.outputs]
    notes = report.notes
    first = parts[0].compiled.quantized and not parts[0].part.directions
    if first and not all(value.static for value in graph.outputs.values()):
        notes += ("The part before the tiles decides a length, so it was measured on its own.",)
    return structs.replace(
        report,
        outputs=(*others, *outputs),
        passed=all(output.passed for output in outputs),
        held_out_samples=len(cut.held_out),
        notes=notes,
    )


def end_to_end(
    graph: Graph, parts: Sequence[Built], samples: Sequence[Mapping[str, Array]], floor: float
) -> list[OutputAccuracy]:
    """The model's outputs from the quantized parts in a row, against the float ones.

    A first part that decides a length stays float: no two outputs of other lengths compare.
    """
    is_static = all(value.static for value in graph.outputs.values())
    sides = []
    for quantized in (False, True):
        chain = []
        for index, (part, _, compiled) in enumerate(parts):
            rounds = quantized and (is_static or index or part.directions)
            twins = compiled.quantized.files if compiled.quantized and rounds else {}
            files = [twins.get(place, file) for place, file in enumerate(compiled.files)]
            chain.append((files, part.model.graph, part.directions))
        with _running(graph, chain) as run:
            sides.append([*map(run, samples)])
    names = [name for name, y in graph.outputs.items() if y.dtype in FLOATS]
    shapes = {k: np.min([each[k].shape for side in sides for each in side], axis=0) for k in names}
    references, results = (
        [{name: resized(each[name], shapes[name]) for name in names} for each in side]
        for side in sides
    )
    watched = {name: Value(y.dtype, y.shape) for name, y in references[0].items() if y.size}
    evaluator = evaluator_for(graph, watched, samples, references, {}, basis=basis_of(len(samples)))
    return evaluator.accuracies(results, floor)


@contextmanager
def _running(
    graph: Graph, parts: Sequence[tuple[Sequence[Runnable], Graph, Sequence[PlanDirection]]]
) -> Iterator[Callable[[Mapping[str, Any]], Tensors]]:
    """A function from a model's inputs to its outputs. A part is its stages, graph and tiles."""
    with ExitStack() as stack:
        runner = Runner(graph)
        runs = [stack.enter_context(runner.chain(stages, g.outputs)) for stages, g, _ in parts]

        def run(feeds: Mapping[str, Any]) -> Tensors:
            tensors = dict(feeds)
            for each, (_, _, directions) in zip(runs, parts):
                tensors |= in_tiles(directions, each, tensors)
            return {name: tensors[name] for name in graph.outputs}

        yield run


def _name(variant: str, index: int, piece: Piece) -> str:
    return "-".join(filter(None, (variant, f"{TILES if piece.directions else 'part'}{index}")))


def _bookkeeping(graph: Graph) -> dict[str, str]:
    names = (node.name for node in graph.nodes if node.name.startswith(f"{TILES}/"))
    return dict.fromkeys(names, "It tells the tiles where a tensor ends.")


def _verified(whole: Part, tiled: Tiled) -> Verification:
    verifier, graph = Verifier(whole.model, whole.verified_on), whole.model.graph
    pieces = [([piece.graph], piece.graph, piece.directions) for piece in tiled.pieces]
    count = len(verifier.feeds) - verifier.samples
    found = Verification(True, verifier.floor, verifier.samples, count, ())
    try:
        with _running(graph, pieces) as run:
            results = [*map(run, verifier.feeds)]
    except RunError as error:
        return structs.replace(found, passed=False, failure=f"The tiles cannot be run: {error}")
    baseline = Baseline(verifier.references, verifier.samples, verifier.floor, lambda _: {})
    checks = tuple(baseline.check(name, results) for name in graph.outputs)
    wrong = (f"Output {c.name!r} differs: {c.detail}." for c in checks if c.outcome == "mismatch")
    failure = next(wrong, None)
    return structs.replace(found, passed=not failure, outputs=checks, failure=failure)


def _by_piece(tiled: Tiled, samples: Samples | None, most: int) -> list[Samples | None]:
    """What each piece gets when the samples run: for a tiled one, some tiles of each sample."""
    if not samples:
        return [None] * len(tiled.pieces)
    found: list[list[Tensors]] = [[] for _ in tiled.pieces]
    share, random = -(-most // len(samples)), np.random.default_rng(0)
    with Runner(tiled.whole).chain([tiled.whole], tiled.whole.outputs) as run:
        for sample in samples:
            tensors = sample | run(sample)
            for piece, kept in zip(tiled.pieces[1:], found[1:]):
                if all(x.static for x in piece.graph.inputs.values()):
                    tiles = list(tiles_of(piece.directions, tensors))
                    for index in sorted(random.permutation(len(tiles))[:share]):
                        kept.append({k: (tensors | tiles[index])[k] for k in piece.graph.inputs})
    first = samples.changed(lambda sample: {k: sample[k] for k in tiled.pieces[0].graph.inputs})
    return [first, *(computed(kept.__getitem__, len(kept)) if kept else None for kept in found[1:])]
