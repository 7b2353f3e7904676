"""How TFLite files fit, and how long `check` takes on them, as a Markdown table.

    python benchmarks/tflite_models.py FOLDER... [-t TARGET]... [--repeats 5]

A target's cell has the worst output against LiteRT. Times are the least processor time of a whole
`opfit check` process, on the file and on the graph read from it, saved as ONNX. POSIX only.
"""

from __future__ import annotations

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import opfit
from opfit.analysis.work import macs
from opfit.api.loading import load_pinned
from opfit.formats.onnx.load import load
from opfit.formats.onnx.save import save
from opfit.ir.graph import Graph, nodes_between
from opfit.ir.serialize import lowest_opset
from opfit.results.fit import FitResult
from opfit.runtime.litert import LiteRtSession
from opfit.verify.probes import plain_probes

TARGETS = ("synap", "sima", "snpe-htp")


def transposes_between_layers(graph: Graph) -> int:
    layers = [node for node in graph.nodes if node.op in ("Conv", "ConvTranspose", "Gemm")]
    before = set(nodes_between((), (node.x for node in layers)))
    inner = (node for node in before if node.op == "Transpose")
    return sum(any(map(macs, nodes_between((), [node.x]))) for node in inner)


def cell(result: FitResult) -> str:
    if result.failure:
        return result.failure
    checks = result.verification.outputs
    outcome = "unproven, " * any(check.outcome != "match" for check in checks)
    ratio = "equal" if result.verification.sqnr is None else f"{result.verification.sqnr:.0f} dB"
    stages = result.after.placement.accelerator_stages
    return f"{'fits' if result.fits else f'{stages} stages'}, {outcome}{ratio}"


def handed_on(path: Path, handed: Path, graph: Graph) -> str:
    """How the TFLite file in vendor/ compares with the original, both in LiteRT."""
    sessions = LiteRtSession(path), LiteRtSession(handed)
    runs = ([each.run([*feed.values()]) for each in sessions] for feed in plain_probes(graph))
    return "equal" if all(all(map(np.array_equal, *run)) for run in runs) else "differs"


def seconds(path: Path, bytecode: Path) -> float:
    """Bytecode is kept, as it is for an installed package."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "opfit", "check", path], capture_output=True, env=env)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def row(path: Path, targets: list[str], repeats: int, scratch: Path) -> list[str]:
    bytecode, scratch = scratch / "bytecode", scratch / "work"
    shutil.rmtree(scratch, ignore_errors=True)
    graph, cells, transposes, handed = load_pinned(path).graph, [], 0, "-"
    for target in targets:
        result = opfit.fit(path, target, folder := scratch / target)
        cells.append(cell(result))
        stages = (load(file).graph for file in folder.glob("stages/*.onnx"))
        transposes += sum(map(transposes_between_layers, stages))
        for file in folder.glob("vendor/*/model.tflite"):
            handed = handed_on(path, file, graph)
    save(graph, twin := scratch / "model.onnx", lowest_opset(graph))
    times = np.min(
        [[seconds(path, bytecode), seconds(twin, bytecode)] for _ in range(repeats)], axis=0
    )
    return [path.stem, *cells, str(transposes), handed, *(f"{each:.2f} s" for each in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("-t", "--target", action="append")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    targets = options.target or list(TARGETS)
    head = ["model", *targets, "inner Transposes", "TFLite for the vendor", "`check`", "as ONNX"]
    print(f"| {' | '.join(head)} |\n|{'---|' * len(head)}")
    paths = [file for folder in options.folders for file in sorted(folder.glob("*.tflite"))]
    with tempfile.TemporaryDirectory() as scratch:
        for path in paths:
            cells = row(path, targets, options.repeats, Path(scratch))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
