"""Put random graphs through `fit` and a vendor's compiler, and count the stages that it takes.

    python benchmarks/hunt.py TARGET FIRST LAST --keep DIR [--shrink]

TARGET is synap or snpe-htp, and FIRST and LAST are seeds. Every other graph is calibrated.
--shrink cuts a failing float stage down to a few nodes that still fail.
"""

import argparse
import random
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import opfit
from opfit.formats.onnx.load import load
from opfit.formats.onnx.save import save
from opfit.ir.builder import rebuild
from opfit.ir.graph import Graph

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from random_graphs import random_model

Compiler = Callable[[list[Path], Path], dict[Path, str | None]]
"""For each model, why it was refused, if it was."""


def acuity(models: list[Path], keep: Path) -> dict[Path, str | None]:
    from synap import compiled

    results = compiled(models, keep).items()
    return {path: None if x["compiled"] else [*x["errors"], "?"][0] for path, x in results}


def htp(models: list[Path], _: Path) -> dict[Path, str | None]:
    from htp import isolated, stage_report

    reports = {path: isolated(stage_report, path) for path in models}
    return {path: None if report == "whole" else report for path, report in reports.items()}


def stages_of(seed: int, target: str, keep: Path) -> list[Path]:
    (model, feeds), options = random_model(random.Random(seed)), {}
    if seed % 2:
        samples = np.random.default_rng(seed).normal(0, 0.6, (8, *feeds["x"].shape))
        options = {"calibration": {"x": samples.astype(np.float32)}, "min_sqnr": 10}
    if opfit.fit(model, target, folder := keep / f"{target}-{seed}", **options).failure:
        return []
    if target == "synap":
        from synap import handed

        return handed(folder)
    return sorted(folder.glob(f"stages/*-accelerator{'.q' if options else ''}.onnx"))


def part(graph: Graph, start: int, stop: int) -> Graph:
    nodes = graph.nodes[start:stop]
    made, read = {y for n in nodes for y in n.outputs}, {x for n in nodes for x in n.activations}
    inputs = {x: x.twin(f"x{number}") for number, x in enumerate(read - made)}
    ends = {f"y{number}": y for number, y in enumerate(made - read)}
    return rebuild(
        Graph({new.name: old for old, new in inputs.items()}, ends), lambda *_: None, inputs
    )


def shrunk(path: Path, compiler: Compiler, keep: Path) -> Graph:
    """The last nodes are dropped for as long as it fails, and then the first."""
    graph, trial = load(path).graph, keep / "trial.onnx"

    def fails(start: int, stop: int) -> bool:
        save(part(graph, start, stop), trial, 17, 8)
        return compiler([trial], keep)[trial] is not None

    count = len(graph.nodes)
    stop = next((stop for stop in range(1, count) if fails(0, stop)), count)
    return part(graph, next((n for n in range(stop - 1, 0, -1) if fails(n, stop)), 0), stop)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("target", choices=("synap", "snpe-htp"))
    parser.add_argument("seeds", nargs=2, type=int)
    parser.add_argument("--keep", type=Path, required=True)
    parser.add_argument("--shrink", action="store_true")
    arguments = parser.parse_args()
    keep, compiler = arguments.keep, acuity if arguments.target == "synap" else htp
    keep.mkdir(parents=True, exist_ok=True)
    seeds = range(arguments.seeds[0], arguments.seeds[1] + 1)
    models = [path for seed in seeds for path in stages_of(seed, arguments.target, keep)]
    failures = {path: why for path, why in compiler(models, keep).items() if why}
    for path, why in failures.items():
        print(f"{path}: {why}", flush=True)
        if arguments.shrink and path.suffixes == [".onnx"]:
            print(shrunk(path, compiler, keep))
    print(f"{len(models) - len(failures)} of {len(models)} stages were taken.")


if __name__ == "__main__":
    main()
