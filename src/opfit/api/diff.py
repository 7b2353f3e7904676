"""`diff`: what changed between two fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args

import msgspec

from opfit.folder.config import FILES
from opfit.folder.record import Record, read_record
from opfit.report.diff_summary import label, shown
from opfit.results.diff import Amount, Comparison, FitDiff, Topic, Trend, Unit
from opfit.results.fit import FitResult

FitLike: TypeAlias = "str | PathLike[str] | FitResult"

_STAGES, _SHARE, _TIME = "stages", "on the accelerator", "time"
_MORE, _LESS = 1, -1
_OUTCOMES = ("failed", "falls short", "fits")


class _Measure(NamedTuple):
    topic: Topic
    name: str
    unit: Unit
    better: int = 0
    """Whether more is, or less, or neither."""


def diff(
    old: FitLike,
    new: FitLike,
    *,
    max_new_stages: int | None = None,
    max_share_drop: float | None = None,
    max_sqnr_drop: float | None = None,
    max_slowdown: float | None = None,
) -> FitDiff:
    """Compare two fits, each a folder, a result or its JSON. docs/teams.md has the gates."""
    names, records = zip(*map(_opened, (old, new)))
    before, after = records
    unrecorded = [name for name, record in zip(names, records) if record.fits is None]
    comparisons = []
    for variant in {**before.variants, **after.variants} or [None]:
        sides = (each if variant is None else each.variants.get(variant) for each in records)
        first, second = (dict(_figures(each)) if each else {} for each in sides)
        comparisons += _compared(first, second, variant)
    comparisons += _compared(_settings(before), _settings(after))
    failures = [
        *_failed_gates(comparisons, max_new_stages, max_share_drop, max_sqnr_drop, max_slowdown)
    ]
    if after.failure and {max_new_stages, max_share_drop, max_sqnr_drop, max_slowdown} != {None}:
        failures.append(f"{names[1]} is a fit that failed.")
    was_hosted, is_hosted = ({}, {}) if unrecorded else map(_hosted, records)
    return FitDiff(
        format=1,
        old=names[0],
        new=names[1],
        comparisons=tuple(c for c in comparisons if not unrecorded or None not in (c.old, c.new)),
        to_host={name: why for name, why in is_hosted.items() if name not in was_hosted},
        from_host=tuple(name for name in was_hosted if name not in is_hosted),
        notes=tuple(f"{name} has no record, so only its plan is compared." for name in unrecorded),
        failed_gates=tuple(failures),
    )


def _opened(given: FitLike) -> tuple[str, Record]:
    if isinstance(given, FitResult):
        return given.directory or given.model, msgspec.convert(given, Record, from_attributes=True)
    return str(given), read_record(Path(given))


def _settings(record: Record) -> dict[_Measure, Amount]:
    found: dict[_Measure, Amount] = {
        _Measure("options", "target", "text"): record.target,
        _Measure("model", "SHA-256", "text"): " ".join(record.sha256.values()) or None,
    }
    for name, value in record.options.items():
        # Paths are relative to each folder, so the way up from it tells nothing.
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        while name in FILES and text.startswith("../"):
            text = text.removeprefix("../")
        found.setdefault(_Measure("options", name, "text"), text)
    return found


def _figures(record: Record) -> Iterator[tuple[_Measure, Amount]]:
    placement, accuracy = record.after.placement, record.quantization or record.unquantized
    if record.fits is not None:
        outcome = _OUTCOMES[0 if record.failure else 1 + record.fits]
        yield _Measure("outcome", "outcome", "text", _MORE), outcome
    yield _Measure("outcome", "arithmetic", "text"), record.arithmetic or "float"
    yield _Measure("placement", _STAGES, "count", _LESS), len(placement.stages)
    yield _Measure("placement", _SHARE, "share", _MORE), placement.share
    yield _Measure("placement", "across borders", "bytes", _LESS), placement.border_bytes
    if estimate := record.after.estimate:
        yield _Measure("estimate", "device", "text"), estimate.device
        yield _Measure("estimate", _TIME, "ms", _LESS), estimate.milliseconds
        for engine, time in estimate.by_engine.items():
            yield _Measure("estimate", f"time in {engine}", "ms"), time
        yield _Measure("estimate", "weights", "bytes", _LESS), estimate.weight_bytes
        yield _Measure("estimate", "activations", "bytes", _LESS), estimate.peak_activation_bytes
    for output in accuracy.outputs if accuracy else ():
        yield _Measure("accuracy", f"SQNR of {output.name}", "dB", _MORE), output.sqnr
    if accuracy and (task := accuracy.task):
        yield _Measure("accuracy", f"agreement in {task.name}", "share", _MORE), task.agreement
    if record.quantization:
        yield _Measure("accuracy", "promoted layers", "count"), len(record.quantization.raised)


def _compared(
    old: Mapping[_Measure, Amount], new: Mapping[_Measure, Amount], variant: str | None = None
) -> list[Comparison]:
    pairs = ((measure, old.get(measure), new.get(measure)) for measure in {**old, **new})
    return [
        Comparison(m.topic, m.name, m.unit, a, b, _trend(a, b, m.better), variant)
        for m, a, b in sorted(pairs, key=lambda pair: get_args(Topic).index(pair[0].topic))
        if (a, b) != (None, None)
    ]


def _trend(old: Amount, new: Amount, better: int) -> Trend:
    if better and old in _OUTCOMES and new in _OUTCOMES:
        old, new = _OUTCOMES.index(old), _OUTCOMES.index(new)
    if not (isinstance(old, int | float) and isinstance(new, int | float)):
        return "same" if old == new else "changed"
    if math.isclose(old, new):
        return "same"
    return "changed" if not better else "better" if (new - old) * better > 0 else "worse"


def _hosted(record: Record) -> dict[str, str]:
    parts = (record, *record.variants.values())
    return {name: g.reason for part in parts for g in part.host_nodes for name in g.nodes}


def _failed_gates(
    comparisons: list[Comparison],
    new_stages: int | None,
    share_drop: float | None,
    sqnr_drop: float | None,
    slowdown: float | None,
) -> Iterator[str]:
    """No gate passes on a figure that either fit lacks."""
    gates: tuple[tuple[float | None, str, str, Callable[[Any, Any], float]], ...] = (
        (new_stages, "--max-new-stages", _STAGES, lambda old, new: new - old),
        (share_drop, "--max-share-drop", _SHARE, lambda old, new: old - new),
        (sqnr_drop, "--max-sqnr-drop", "SQNR of ", lambda old, new: old - new),
        (slowdown, "--max-slowdown", _TIME, lambda old, new: new / (old or math.ulp(0)) - 1),
    )
    for limit, flag, name, loss in gates:
        if limit is None:
            continue
        gated = [c for c in comparisons if c.name == name or (c.unit == "dB" and name in c.name)]
        if not gated:
            yield f"Neither fit has the figure that {flag} limits."
        for each in gated:
            if each.old is None or each.new is None:
                yield f"Only one fit has {label(each)}, which {flag} limits."
            elif each.trend != "same" and loss(each.old, each.new) > limit:
                change = f"from {shown(each.old, each.unit)} to {shown(each.new, each.unit)}"
                yield f"{label(each)} went {change}, which is more than {flag} allows."
