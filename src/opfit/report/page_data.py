"""The data that the report's script draws from."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

import msgspec
from msgspec.structs import astuple

from opfit.report.check_summary import cure
from opfit.report.document import spans
from opfit.report.markup import Html, tag
from opfit.report.units import some
from opfit.results.check import Cause, CheckResult
from opfit.results.placement import NodeRecord
from opfit.results.quantization import Quantization


def embedded(name: str, data: object) -> Html:
    # With no "<" in it, nothing in the data can end the element or open a comment.
    text = msgspec.json.encode(data).decode().replace("<", r"\u003c")
    return tag("script", Html(text), type="application/json", id=name)


def view(label: str, result: CheckResult, fitted: bool) -> dict[str, Any]:
    """One graph on one target. `fitted` says that its nodes are those that `fit` wrote."""
    positions = _positions(result)
    return {
        "label": label,
        "fitted": fitted,
        "devices": [stage.device for stage in result.placement.stages],
        "columns": NodeRecord.__struct_fields__,
        "nodes": list(map(astuple, result.placement.nodes)),
        "causes": [_cause(cause, result, positions) for cause in result.causes],
    }


def layer_errors(report: Quantization) -> dict[str, Any]:
    raised = {(layer.stage, layer.tensor) for layer in report.raised}
    layers = [
        {
            "name": layer.name,
            "op": layer.op,
            "precision": layer.precision,
            "own": layer.own_sqnr,
            "accumulated": layer.accumulated_sqnr,
            "raised": (layer.stage, layer.tensor) in raised,
        }
        for layer in report.layers
    ]
    return {"layers": layers, "floor": report.min_sqnr}


def _positions(result: CheckResult) -> list[int]:
    """Each finding's place among the records, or that of the node whose subgraph holds it."""
    records = result.placement.nodes
    owners = {record.name: position for position, record in enumerate(records)}
    # The nodes that fit makes from one node share its name, and come in the same order here.
    alike: defaultdict[tuple[str, str], deque[int]] = defaultdict(deque)
    for position, record in enumerate(records):
        if record.verdict != "ok":
            alike[record.name, record.verdict].append(position)
    return [
        owners[finding.inside] if finding.inside else alike[finding.node, finding.verdict].popleft()
        for finding in result.findings
    ]


def _cause(cause: Cause, result: CheckResult, positions: list[int]) -> dict[str, Any]:
    nodes = []
    for index in cause.findings:
        finding = result.findings[index]
        seen = "; ".join(broken.seen for broken in finding.rules if broken.rule == cause.rule)
        nodes.append((finding.node, finding.op, seen, bool(finding.inside), positions[index]))
    return {
        "rule": cause.rule,
        "verdict": cause.verdict,
        "ops": some(cause.ops, 4, width=40),
        "source": cause.source,
        "url": cause.url,
        "basis": cause.basis,
        "cures": "".join(span.text for span in spans(cure(cause, verbose=True))),
        "nodes": nodes,
    }
