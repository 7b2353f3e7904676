"""The data that the report's script draws from."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import astuple

from opfit.report.document import plain, spans
from opfit.report.explanation import attempt_lines
from opfit.report.figures import stage_table
from opfit.report.markup import Html, tag
from opfit.report.timing import engines_of
from opfit.results.check import Cause, CheckResult
from opfit.results.fit import FitResult
from opfit.results.placement import NodeRecord
from opfit.results.quantization import LayerError, Quantization
from opfit.results.verification import EXACT_DB

SIDES = ("As given", "After fit")


def embedded(name: str, data: object) -> Html:
    # With no "<" in it, nothing in the data can end the element or open a comment.
    text = msgspec.json.encode(data).decode().replace("<", r"\u003c")
    return tag("script", Html(text), type="application/json", id=name)


def subject(label: str, result: CheckResult | FitResult) -> dict[str, Any]:
    checks = checks_of(result)
    fit = result if isinstance(result, FitResult) else None
    accuracy = fit and (fit.quantization or fit.unquantized)
    tried = [(each.nodes, each.attempts) for each in checks[0].dead_ends]
    if result.explanation and result.explanation.attempts:
        tried.append(((result.explanation.node,), result.explanation.attempts))
    return {
        "views": list(map(_view, SIDES if fit else [label], checks)),
        "engines": engines_of(checks),
        "fits": fit and fit.fits,
        "tried": [
            (nodes, [(depth, spans(text)) for depth, text in attempt_lines(attempts)])
            for nodes, attempts in tried
        ],
        "layers": _layers(accuracy, checks[-1].placement.nodes) if accuracy else [],
        "culprit": accuracy.blamed[0].name if accuracy and accuracy.blamed else None,
        "floor": accuracy.min_sqnr if accuracy and accuracy.min_sqnr > -EXACT_DB else None,
    }


def checks_of(result: CheckResult | FitResult) -> Sequence[CheckResult]:
    return [result.before, result.after] if isinstance(result, FitResult) else [result]


def rewrite_summaries(results: Iterable[CheckResult | FitResult]) -> dict[str, str]:
    """What each rewrite on the page does."""
    known, cures = dict[str, str](), set[str]()
    for result in results:
        if isinstance(result, FitResult):
            known |= {each.name: each.summary for each in result.rewrites}
        cures.update(name for chain in checks_of(result)[0].cures.values() for name in chain)
    if cures - known.keys():
        from opfit.pipeline.passes import rewrites_and_passes  # Late: a check may load no rewrite.
        from opfit.rewrites import catalogue

        every = rewrites_and_passes(catalogue())
        known |= {name: each.summary for name, each in every.items() if name in cures}
    return known


def _view(label: str, result: CheckResult) -> dict[str, Any]:
    records, stages = result.placement.nodes, stage_table(result.placement)
    positions = {record.tensor: position for position, record in enumerate(records)}
    layers = result.estimate.layers if result.estimate else ()
    return {
        "label": label,
        "is_open": bool(result.open_inputs),
        "is_counted": not result.placement.estimated,
        "devices": [stage.device for stage in result.placement.stages],
        "stages": [stages.header, *([*map(plain, row)] for row in stages.rows)],
        "columns": NodeRecord.__struct_fields__,
        "nodes": list(map(astuple, records)),
        "times": [(positions[each.tensor], each.engine, each.milliseconds) for each in layers],
        "verdicts": result.verdicts,
        "findings": _findings(result),
        "causes": [_cause(cause, result) for cause in result.causes],
        "cures": result.cures,
    }


def _findings(result: CheckResult) -> list[tuple[int, str, dict[str, str] | None]]:
    """Each one's place among the records, or that of the node whose subgraph holds it."""
    records = result.placement.nodes
    owners = {record.name: position for position, record in enumerate(records)}
    # The nodes that fit makes from one node share its name, and come in the same order here.
    alike: defaultdict[tuple[str, str], deque[int]] = defaultdict(deque)
    for position, record in enumerate(records):
        if record.verdict != "ok":
            alike[record.name, record.verdict].append(position)
    return [
        (owners[each.inside], each.op, {"name": each.node, "verdict": each.verdict})
        if each.inside
        else (alike[each.node, each.verdict].popleft(), each.op, None)
        for each in result.findings
    ]


def _cause(cause: Cause, result: CheckResult) -> dict[str, Any]:
    def seen(index: int) -> str:
        return "; ".join(b.seen for b in result.findings[index].rules if b.rule == cause.rule)

    return {
        "rule": cause.rule,
        "verdict": cause.verdict,
        "source": cause.source,
        "url": cause.url,
        "basis": cause.basis,
        "findings": [(index, seen(index)) for index in cause.findings],
    }


def _layers(report: Quantization, records: Sequence[NodeRecord]) -> list[dict[str, Any]]:
    promoted = {layer.tensor for layer in report.raised}
    blamed = {each.name: each.reason for each in report.blamed}
    ends = {layer.tensor for layer in report.layers}
    positions = {record.tensor: position for position, record in enumerate(records)}
    return [
        {
            "name": layer.name,
            "op": layer.op,
            "precision": layer.precision,
            "own": layer.own_sqnr,
            "accumulated": layer.accumulated_sqnr,
            "share": layer.share,
            "nodes": layer.nodes,
            "promoted": layer.tensor in promoted,
            "blame": blamed.get(layer.name),
            "members": _members(layer, records, positions, ends),
        }
        for layer in report.layers
    ]


def _members(
    layer: LayerError, records: Sequence[NodeRecord], positions: Mapping[str, int], ends: set[str]
) -> list[int]:
    """The positions of a layer's nodes, back from its output. The one that names it is first."""
    found = [positions[layer.tensor]] if layer.tensor in positions else []
    names = {layer.name, *layer.nodes}
    for position in found:
        for producer in records[position].producers:
            record = records[producer]
            if record.name in names and record.tensor not in ends and producer not in found:
                found.append(producer)
    return sorted(
        found, key=lambda at: (not layer.name.startswith(records[at].name), -records[at].macs, at)
    )
