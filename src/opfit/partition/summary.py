"""Stages as figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from opfit.analysis.work import NO_SIZES, Sizes, byte_count, is_counted, macs
from opfit.ir.graph import Node, Value
from opfit.ir.types import type_name
from opfit.partition.stages import IN_WORDS, Stage
from opfit.results.placement import NodeRecord, Placement, StageSummary

if TYPE_CHECKING:
    from opfit.targets.legality import Assessment

_MAX_TENSORS_SHOWN = 8


def summarize(
    stages: Sequence[Stage],
    assessments: Mapping[Node, Assessment],
    records: bool = True,
    sizes: Sizes = NO_SIZES,
    host_reasons: Mapping[Node, str] | None = None,
) -> Placement:
    """Without `records`, the list of nodes is left empty, which is much quicker."""
    sized = [[sizes.node(node) for node in stage.nodes] for stage in stages]
    counts = [list(map(macs, nodes)) for nodes in sized]
    work = list(map(sum, counts))
    is_guess = not all(is_counted(node) for nodes in sized for node in nodes)
    devices = {stage.device for stage, count in zip(stages, work) if count}
    total = sum(work)
    by_engine: Counter[str | None] = Counter()
    for stage, each in zip(stages, counts):
        for node, count in zip(stage.nodes, each) if stage.device == "accelerator" else ():
            assessment = assessments.get(node)
            by_engine[assessment.engine if assessment else None] += count if total else 1
    whole = total or sum(map(len, counts)) or 1
    summaries = tuple(
        StageSummary(
            s.device, len(s.nodes), count, _bytes(s.inputs, sizes), _bytes(s.outputs, sizes)
        )
        for s, count in zip(stages, work)
    )
    accelerated = [summary for summary in summaries if summary.device == "accelerator"]
    borders = [size for s in accelerated for size in (s.input_bytes, s.output_bytes)]
    return Placement(
        stages=summaries,
        accelerator_stages=len(accelerated),
        macs=total,
        share=None if is_guess and len(devices) > 1 else by_engine.total() / whole,
        share_by_engine={
            name: count / whole
            for name, count in by_engine.most_common()
            if name and count and not is_guess
        },
        border_bytes=None if None in borders else sum(filter(None, borders)),
        estimated=is_guess,
        nodes=tuple(_records(stages, assessments, counts, host_reasons or {})) if records else (),
    )


def _records(
    stages: Sequence[Stage],
    assessments: Mapping[Node, Assessment],
    counts: list[list[int]],
    host_reasons: Mapping[Node, str],
) -> list[NodeRecord]:
    positions: dict[Node, int] = {}
    records = []
    for index, stage in enumerate(stages):
        for node, count in zip(stage.nodes, counts[index]):
            if node in positions:
                continue
            positions[node] = len(positions)
            assessment, reason = assessments.get(node), stage.reasons.get(node)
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
                    signature=f"{_types(node.operands)} -> {_types(node.outputs)}",
                    origins=node.origin.nodes,
                    rewrites=node.origin.rewrites,
                    tensor=stage.whole.names[node.y],
                    host_reason=host_reasons.get(node, IN_WORDS[reason]) if reason else None,
                )
            )
    return records


def _types(values: Sequence[Value]) -> str:
    shown = [
        type_name(value.dtype)
        + ("" if value.dims is None else f"[{','.join(map(_size, value.dims))}]")
        for value in values[:_MAX_TENSORS_SHOWN]
    ]
    return ", ".join(shown) + ", ..." * (len(values) > _MAX_TENSORS_SHOWN)


def _size(dim: int | str | None) -> str:
    return "?" if dim is None else str(dim)


def _bytes(given: Collection[Value], sizes: Sizes) -> int | None:
    values = list(map(sizes.value, given))
    return sum(map(byte_count, values)) if all(value.static for value in values) else None
