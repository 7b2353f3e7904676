"""Fit every model of a folder to each target, and print the outcome as a Markdown table.

python benchmarks/fit_table.py FOLDER [-t TARGET]... [-m MODEL]... [--approximate MODEL]...
"""

import argparse
import tempfile
import time
from pathlib import Path

from cases import MAIN_TARGETS, Case, cases

import opfit
from opfit.results.fit import FitResult

COLUMNS = (
    "model",
    "target",
    "fits",
    "stages",
    "share",
    "work",
    "nodes",
    "risky",
    "error",
    "seconds",
)


def row(case: Case, result: FitResult) -> list[str]:
    placement, proof = result.after.placement, result.verification
    error = f"{proof.sqnr:.0f} dB" if proof and proof.sqnr is not None else "-"
    if result.approximation:
        error += f" ({result.approximation.sqnr:.0f} dB approximated)"
    if result.blamed:
        error += f", without {', '.join(result.blamed)}"
    if result.unquantized and result.unquantized.outputs:
        error += f", {min(o.sqnr for o in result.unquantized.outputs):.0f} in {result.arithmetic}"
    devices = "".join(stage.device[0].upper() for stage in placement.stages)
    return [
        case.name,
        result.target,
        result.failure or ("yes" if result.fits else "no"),
        devices if len(devices) < 8 else str(len(devices)),
        "-" if placement.share is None else f"{placement.share:.1%}",
        f"{result.work_growth:+.1%}",
        f"{len(result.before.placement.nodes)} → {len(placement.nodes)}",
        str(result.after.verdicts.get("risky", 0)),
        error,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-t", "--target", action="append")
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("--approximate", action="append", default=[], metavar="MODEL")
    arguments = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
    outcomes = []
    for case in cases(arguments.folder, arguments.model):
        for target in arguments.target or MAIN_TARGETS:
            start = time.perf_counter()
            with tempfile.TemporaryDirectory() as scratch:
                result = opfit.fit(
                    case.model,
                    target,
                    Path(scratch, "out"),
                    inputs=case.inputs,
                    values=case.values,
                    approximate=case.name in arguments.approximate,
                )
            outcomes.append(result.fits)
            print(
                "|",
                " | ".join(row(case, result)),
                f"| {time.perf_counter() - start:.1f} |",
                flush=True,
            )
    print(f"\n{sum(outcomes)} of {len(outcomes)} fit.")


if __name__ == "__main__":
    main()
