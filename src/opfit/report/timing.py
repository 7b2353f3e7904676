"""The report's bars of estimated time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from opfit.report.figures import time
from opfit.report.markup import Html, tag
from opfit.report.units import duration
from opfit.results.check import CheckResult
from opfit.results.estimate import Estimate

OFF_THE_DEVICE = ("host", "borders")
_ENGINE_PAINTS = 4


def engines_of(results: Sequence[CheckResult]) -> list[str]:
    """The device's engines. Their order gives each its colour, here and in the script."""
    timed = (name for r in results if r.estimate for name in r.estimate.by_engine)
    judged = (node.engine for result in results for node in result.placement.nodes)
    names = dict.fromkeys(filter(None, (*timed, *judged)))
    return [name for name in names if name not in OFF_THE_DEVICE] or ["accelerator"]


def engine_bars(labels: Sequence[str], results: Sequence[CheckResult]) -> Html:
    """A bar for each estimate, all on one scale, over its engines' times."""
    engines = engines_of(results)
    paints = {name: f"engine-{index % _ENGINE_PAINTS}" for index, name in enumerate(engines)}
    estimates = [(label, r.estimate) for label, r in zip(labels, results) if r.estimate]
    longest = max(estimate.milliseconds for _, estimate in estimates)
    rows = []
    for label, estimate in estimates:
        parts = [(paints.get(name, name), name, each) for name, each in estimate.by_engine.items()]
        keys = legend({f"{name} {duration(each)}": paint for paint, name, each in parts})
        shown = tag("div", bar(((paint, each) for paint, _, each in parts), longest), keys)
        rows.append((tag("span", label), tag("b", time(estimate)), shown))
    return tag("div.engines", rows)


def device_bar(estimate: Estimate, longest: float) -> Html:
    """With the device's engines as one, since those of two chips cannot be compared."""
    others = [(name, estimate.by_engine.get(name, 0)) for name in OFF_THE_DEVICE]
    on_device = estimate.milliseconds - sum(each for _, each in others)
    return bar([("engine-0", on_device), *others], longest)


def bar(parts: Iterable[tuple[str, float]], longest: float) -> Html:
    pieces = (tag(f"i.{paint}", style=f"width:{n / longest:.2%}") for paint, n in parts if n > 0)
    return tag("span.bar", pieces)


def legend(paints: Mapping[str, str]) -> Html:
    keys = (tag("span.key", tag(f"i.{paint}"), label) for label, paint in paints.items())
    return tag("span.legend", keys)
