"""`--explain`: where a node ended, why, and the rewrites tried for it as a tree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opfit.report.document import Block, Facts, Heading, Outline, Paragraph, Span, Text, Tone, names
from opfit.results.explanation import Attempt, AttemptOutcome, Explanation

_TONES: dict[AttemptOutcome, Tone] = {"chosen": "good", "fault": "bad"}
_MAX_DEPTH = 3


def explanation(found: Explanation | None, target: str, verbose: bool = False) -> Iterator[Block]:
    if found is None:
        return
    place = " and the ".join(found.devices)
    outcome = f"runs on the {place}" if place else "leaves no node of its own"
    yield Heading([Span(found.node, "name"), f" ({found.op}) on {target}: {outcome}"])
    facts: list[tuple[str, Text]] = [("On the host", reason) for reason in found.reasons]
    facts += [("Rewrites", names(found.rewrites))] * bool(found.rewrites)
    if facts:
        yield Facts(facts)
    if found.attempts:
        yield Outline(list(attempt_lines(found.attempts, verbose)))
    elif not found.rewrites:
        needless = "the target takes it as it is" if not found.reasons else "none can change that"
        yield Paragraph(f"No rewrite was tried: {needless}.")


def attempt_lines(
    attempts: Sequence[Attempt], verbose: bool = False, depth: int = 0
) -> Iterator[tuple[int, Text]]:
    """Variants of one rewrite that end alike are one line."""
    alike: dict[tuple[str, ...], list[Attempt]] = {}
    for attempt in attempts:
        alike.setdefault((attempt.rewrite, attempt.op, attempt.outcome, attempt.detail), []).append(
            attempt
        )
    for first, *others in alike.values():
        root = f" for {first.op}" * bool(depth) + f" ({len(others) + 1} times)" * bool(others)
        outcome = Span(first.outcome, _TONES.get(first.outcome, "dim"))
        yield depth, [Span(first.rewrite, "name"), f"{root}: ", outcome, f", {first.detail}"]
        if verbose or depth + 1 < _MAX_DEPTH:
            steps = [step for step in first.attempts if verbose or _tells(step, first)]
            yield from attempt_lines(steps, verbose, depth + 1)


def _tells(step: Attempt, parent: Attempt) -> bool:
    """What a chain is made of, or else why it came to nothing."""
    if parent.outcome in ("chosen", "beaten"):
        return step.outcome == "chosen"
    return parent.outcome != "pruned" and step.outcome != "chosen" and step.op in parent.detail
