"""What `diff` says."""

from __future__ import annotations

from collections.abc import Iterator

from opfit.report.accuracy import decibels
from opfit.report.document import Block, Facts, Heading, Paragraph, Span, Table, Text, Tone, names
from opfit.report.gates import gate_blocks
from opfit.report.units import byte_size, counted, duration, percent
from opfit.results.diff import Amount, Comparison, FitDiff, Trend, Unit

_TONES: dict[Trend, Tone] = {"better": "good", "worse": "bad"}
_ALWAYS_SHOWN = ("outcome", "stages", "on the accelerator", "time")
_NAMES_SHOWN = 3
_DIGITS_OF_A_CHECKSUM = 12


def summary(found: FitDiff, verbose: bool) -> Iterator[Block]:
    yield Heading([Span(found.old, "name"), " to ", Span(found.new, "name"), ": ", outcome(found)])
    listed = [each for each in found.comparisons if verbose or _is_notable(each)]
    if rows := [_row(each) for each in listed if not _is_setting(each)]:
        yield Table(("", "old", "new", "change"), "<>><", rows)
    if settings := [_setting(each) for each in listed if _is_setting(each)]:
        yield Facts(settings, "Model and options")
    limit = None if verbose else _NAMES_SHOWN
    by_reason: dict[str, list[str]] = {}
    for name, reason in found.to_host.items():
        by_reason.setdefault(reason, []).append(name)
    moves: list[tuple[str, Text]] = [
        ("now", [*names(nodes, limit), f": {reason}"]) for reason, nodes in by_reason.items()
    ]
    moves += [("no longer", names(found.from_host, limit))] * bool(found.from_host)
    if moves:
        yield Facts(moves, "On the host")
    yield from map(Paragraph, found.notes)
    yield from gate_blocks(found.failed_gates)


def outcome(found: FitDiff) -> Span:
    trends = [each.trend for each in found.changes]
    if tally := [
        f"{trends.count(trend)} {trend}" for trend in ("worse", "better") if trend in trends
    ]:
        return Span(", ".join(tally), "caution" if "worse" in trends else "good")
    if changes := len(trends) + len(found.to_host) + len(found.from_host):
        return Span(f"{counted(changes, 'change')}, and no figure is worse", "good")
    return Span("no change", "good")


def label(comparison: Comparison) -> str:
    return comparison.name + (f" ({comparison.variant})" if comparison.variant else "")


def shown(amount: Amount, unit: Unit) -> str:
    if amount is None or isinstance(amount, str):
        return "none" if amount is None else amount
    match unit:
        case "share":
            return percent(amount)
        case "bytes":
            return byte_size(round(amount))
        case "ms":
            return duration(amount)
        case "dB":
            return decibels(amount)
    return f"{amount:,g}"


def _is_setting(comparison: Comparison) -> bool:
    return comparison.topic in ("model", "options")


def _is_notable(comparison: Comparison) -> bool:
    return comparison.trend != "same" or comparison.name in _ALWAYS_SHOWN or comparison.unit == "dB"


def _row(each: Comparison) -> tuple[Text, ...]:
    change = Span(_change(each), _TONES.get(each.trend, "plain"))
    return label(each), shown(each.old, each.unit), shown(each.new, each.unit), change


def _change(each: Comparison) -> str:
    old, new = each.old, each.new
    if each.trend == "same" or not (isinstance(old, int | float) and isinstance(new, int | float)):
        return each.trend * (each.trend != "same")
    if each.unit in ("bytes", "ms") and old:
        amount = f"{new / old - 1:+.1%}" if new < 2 * old else f"{new / old:,.1f} times"
    elif each.unit == "share":
        amount = f"{100 * (new - old):+.2g} points"
    else:
        amount = f"{new - old:+.2f} dB" if each.unit == "dB" else f"{new - old:+,g}"
    return amount + f", {each.trend}" * (each.trend in _TONES)


def _setting(each: Comparison) -> tuple[str, Text]:
    end = _DIGITS_OF_A_CHECKSUM if each.topic == "model" else None
    old, new = (
        "not given"
        if value is None
        else Span(" ".join(w[:end] for w in str(value).split(" ")), "name")
        for value in (each.old, each.new)
    )
    return each.name, [new] if each.trend == "same" else [old, " -> ", new]
