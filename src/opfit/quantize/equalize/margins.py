"""Range margins for equalized tensors, in which every channel reaches the end of the range."""

from __future__ import annotations

from collections.abc import Iterable

from opfit.ir.graph import Graph
from opfit.quantize.calibrate.ranges import RangeMargin
from opfit.quantize.equalize.channel_scales import gate_floors
from opfit.quantize.equalize.equalization import EQUALIZE
from opfit.quantize.equalize.regions import find_regions, is_excited
from opfit.targets.schemes import Scheme

# A channel's extremes are trusted after this many values. Short of that its range is stretched.
_TRUSTED_COUNT = 2e5
# By what power of the shortfall. A sum over many channels has light tails, a gate makes them
# heavier, and a depthwise filter passes on those of its one channel.
_DENSE_TAILS, _GATED_TAILS, _DEPTHWISE_TAILS = 0.05, 0.09, 0.13


def range_margins(graphs: Iterable[Graph], scheme: Scheme, samples: int) -> dict[str, RangeMargin]:
    """By tensor name."""
    margins = {}
    for graph in graphs:
        gated = gate_floors(graph).keys()
        for region in find_regions(graph, scheme) if samples else ():
            sources = region.sources
            if not all(EQUALIZE in form.node.origin.rewrites for form in (*sources, *region.sinks)):
                continue
            is_gated = not gated.isdisjoint(region.axes)
            is_depthwise = any(form.groups > 1 and not form.is_channel_scale for form in sources)
            power = _DENSE_TAILS
            if is_depthwise:
                power = _DEPTHWISE_TAILS
            elif is_gated or any(is_excited(form.x) for form in sources if form.is_channel_scale):
                power = _GATED_TAILS
            for value in region.rounded:
                stretch = max(1, _TRUSTED_COUNT * region.channels / samples / value.size) ** power
                overshoot = stretch**1.5 if is_depthwise or is_gated else 1
                margins[value.name] = RangeMargin(1 if is_gated else stretch, stretch, overshoot)
    return margins
