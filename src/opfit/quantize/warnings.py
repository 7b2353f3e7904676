"""What the user should know about a quantized model, beyond its figures."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opfit.quantize.mixed_precision.tuning import Tuned
from opfit.quantize.simulate.layers import Layer
from opfit.quantize.simulate.simulation import Simulation
from opfit.results.quantization import Blame, LayerError
from opfit.results.verification import EXACT_DB

_MAX_BLAMED, _LEAST_BLAME = 10, 0.01
_NAMES_SHOWN = 3


def blame(tuned: Tuned) -> list[Blame]:
    """The layers behind the error that remains, the worst first."""
    simulation, shares, blamed = tuned.simulation, tuned.shares, []
    for layer in sorted(shares, key=shares.__getitem__, reverse=True)[:_MAX_BLAMED]:
        if (share := shares[layer]) >= _LEAST_BLAME:
            own, *higher = (each.name for each in simulation.precisions[simulation.level(layer) :])
            reason = (
                f"The target does not take it in {' or '.join(higher)}."
                if higher
                else f"No precision above {own} runs in the same stage."
            )
            blamed.append(Blame(layer.name, layer.op, own, share, reason))
    return blamed


def warnings(simulation: Simulation, errors: Mapping[Layer, LayerError]) -> Iterator[str]:
    calibration, layers = simulation.calibration, simulation.network.layers

    def is_risky(layer: Layer) -> bool:
        own, base = simulation.precision(layer), simulation.precisions[0]
        graph = simulation.network.graph_of(layer)
        return any(own.is_risky(n, graph) and not base.is_risky(n, graph) for n in layer.nodes)

    def has_huge_constant(layer: Layer) -> bool:
        stored = simulation.stored(layer).items()
        return any(np.isinf(s.data).any() and np.isfinite(value.data).all() for value, s in stored)

    overflowing = [x for x, error in errors.items() if error.own_sqnr <= -EXACT_DB]
    found = {
        "The weight scale was widened until the bias fit in {}.": [
            x for x in layers if (x, simulation.precision(x).name) in calibration.widened
        ],
        "The vendor does not confirm the higher precision of {}.": [*filter(is_risky, layers)],
        "A constant is too large for the precision of {}.": [*filter(has_huge_constant, layers)],
        "Values overflow or vanish in {}.": overflowing,
        "No sample varied the input {}, so other values of it will be clipped.": [
            x for x in layers if not x.nodes and calibration.ranges.never_varied(x.outputs[0])
        ],
    }
    return (text.format(_listed(some)) for text, some in found.items() if some)


def _listed(layers: Sequence[Layer]) -> str:
    names = list(dict.fromkeys(layer.name for layer in layers))
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")
