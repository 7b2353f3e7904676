"""Stages as figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from opfit.analysis.work import byte_count, macs
from opfit.graph.ir import Node, Value
from opfit.graph.types import type_name
from opfit.partition.stages import Stage
from opfit.results.placement import NodeRecord, Placement, StageSummary

if TYPE_CHECKING:
    from opfit.targets.judge import Assessment

_FACT = "summary"
_MAX_TENSORS_SHOWN = 8


def summarize(stages: Sequence[Stage], assessments: Mapping[Node, Assessment]) -> Placement:
    records = _records(stages, assessments)
    work = [0] * len(stages)
    for record in records:
        work[record.stage] += record.macs
    total = sum(work)
    by_engine: Counter[str | None] = Counter()
    for record in records:
        if stages[record.stage].device == "accelerator":
            by_engine[record.engine] += record.macs if total else 1
    whole = total or len(records) or 1
    summaries = tuple(
        StageSummary(s.device, len(s.nodes), count, _bytes(s.inputs), _bytes(s.outputs))
        for s, count in zip(stages, work)
    )
    accelerated = [summary for summary in summaries if summary.device == "accelerator"]
    borders = [size for s in accelerated for size in (s.input_bytes, s.output_bytes)]
    return Placement(
        stages=summaries,
        accelerator_stages=len(accelerated),
        macs=total,
        share=by_engine.total() / whole,
        share_by_engine={name: count / whole for name, count in by_engine.most_common() if name},
        border_bytes=None if None in borders else sum(filter(None, borders)),
        estimated=not all(v.static for s in stages for node in s.nodes for v in node.outputs),
        nodes=tuple(records),
    )


def _records(stages: Sequence[Stage], assessments: Mapping[Node, Assessment]) -> list[NodeRecord]:
    positions: dict[Node, int] = {}
    records = []
    for index, stage in enumerate(stages):
        for node in stage.nodes:
            if node in positions:
                continue
            positions[node] = len(positions)
            assessment = assessments.get(node)
            count, signature = _describe(node)
            sources = {positions[v.producer]: None for v in node.inputs if v and v.producer}
            records.append(
                NodeRecord(
                    name=node.name,
                    op=node.op,
                    stage=index,
                    verdict=assessment.verdict if assessment else "ok",
                    engine=assessment.engine if assessment else None,
                    macs=count,
                    producers=tuple(sources),
                    signature=signature,
                    origins=node.origin.nodes,
                    rewrites=node.origin.rewrites,
                )
            )
    return records


def _describe(node: Node) -> tuple[int, str]:
    """The multiply-adds and the signature, kept for the next target."""
    facts = node.y.facts
    if _FACT not in facts:
        facts[_FACT] = macs(node), f"{_types(node.operands)} -> {_types(node.outputs)}"
    described: tuple[int, str] = facts[_FACT]
    return described


def _types(values: Sequence[Value]) -> str:
    shown = [
        type_name(value.dtype)
        + ("" if value.dims is None else f"[{','.join(map(_size, value.dims))}]")
        for value in values[:_MAX_TENSORS_SHOWN]
    ]
    return ", ".join(shown) + ", ..." * (len(values) > _MAX_TENSORS_SHOWN)


def _size(dim: int | str | None) -> str:
    return "?" if dim is None else str(dim)


def _bytes(values: Collection[Value]) -> int | None:
    return sum(map(byte_count, values)) if all(value.static for value in values) else None
