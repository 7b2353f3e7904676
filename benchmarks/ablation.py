"""What each of the quantizer's tuned constants and remedies is worth.

    python benchmarks/ablation.py FOLDER MODEL... [-t TARGET] [--only CHANGE]...

For each change and model: the SQNR on unseen samples, all in 8 bits, and with the promotions that
the search prefers among those that keep 85% of the multiply-adds in 8 bits. A fixed share spares
the figure the luck of the search's few samples.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from cases import Case, cases
from quantization import samples

import opfit
from opfit.quantize import driver
from opfit.quantize.config import QuantizationConfig
from opfit.quantize.heuristics import HEURISTICS
from opfit.quantize.mixed_precision.search import PrecisionSearch
from opfit.quantize.mixed_precision.sensitivity import rounding_noises

CHANGES = [
    "none",
    *("clip_weight=1", "least_importance=1", "channel_clip_weight=10", "doubt_power=99"),
    *("least_benefit=1", "worth_factors=0", "shrinkage=0"),
    *("worth_a_gain=0.1", "hessian_block=1536", "hessian_rows=512", "gradient_samples=2"),
    *("rotate-residuals", "add-channel-gains", "equalize-channels", "compensate-rounding"),
]
SHARE, UNSEEN = 0.85, 48


class Measured(BaseException):
    """Ends a fit once its figures are known."""


def figures(simulator, simulation, unseen, memory) -> list[float]:
    search = PrecisionSearch(simulation, rounding_noises(simulator, simulation))
    budget, levels = search.noise_left({}), {}
    while (more := search.cheapest(budget := budget * 0.75)) != search.fullest:
        if simulation.with_levels(more).narrow_shares()[1] < SHARE:
            break
        levels = more
    if "exact" not in memory:
        memory["exact"] = [simulator.run(simulation.network.exact, x) for x in unseen]
    evaluator, found = simulator.evaluator.on(unseen, memory["exact"]), []
    for candidate in (simulation, simulation.with_levels(levels)):
        parts = evaluator.estimates([simulator.run(candidate.compute, x) for x in unseen])
        found.append(min(each.sqnr for output in parts.values() for each in output.values()))
    return found


def measure(case: Case, target: str, change: str, memory: dict) -> list[float]:
    unseen = samples(case.model.with_name("evaluation.npz"), UNSEEN)
    settings = dict(each.split("=") for each in change.split(",") if "=" in each)
    skip = [each for each in change.split(",") if "=" not in each and each != "none"]
    defaults = dataclasses.asdict(HEURISTICS)

    def tune(simulator, simulation):
        raise Measured(figures(simulator, simulation, unseen, memory))

    # What the float model gives is measured once, unless the change bears on that.
    shared = {} if settings.keys() & {"gradient_samples"} else memory
    with (
        patch.object(driver, "tune", tune),
        patch.object(QuantizationConfig, "_measured", shared),
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            for name, value in settings.items():
                setattr(HEURISTICS, name, float(value) if "." in value else int(value))
            calibration = case.model.with_name("calibration.npz")
            options = {"shapes": case.shapes, "skip": skip, "verify": False}
            opfit.fit(case.model, target, Path(folder, "out"), calibration=calibration, **options)
        except Measured as measured:
            return measured.args[0]
        finally:
            for name, value in defaults.items():
                setattr(HEURISTICS, name, value)
    raise SystemExit(f"{case.name} was not quantized.")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("-t", "--target", default="snpe-htp")
    parser.add_argument("--only", action="append", help="NAME=VALUE, or a remedy to skip")
    options = parser.parse_args()
    chosen = cases(options.folder, options.models)
    memories = {case.name: {} for case in chosen}
    print("change", *(case.name for case in chosen), "mean", sep=" | ")
    for change in options.only or CHANGES:
        rows = [measure(case, options.target, change, memories[case.name]) for case in chosen]
        cells = (f"{a:.1f}, {b:.1f}" for a, b in (*rows, np.mean(rows, axis=0)))
        print(change, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
