"""How well probes alone tell a wrong model from a differently rounded one, as a Markdown table.

python benchmarks/verification.py FOLDER [-m MODEL]... [--faults 10]

A fault is planted on one tensor. It counts if it takes the model's real input under the floor.
"""

import argparse
import random
from pathlib import Path

import numpy as np
from cases import Case, cases

from opfit.analysis.work import macs
from opfit.evaluation.metrics import sqnr
from opfit.formats.onnx.load import load
from opfit.formats.onnx.pins import Pins
from opfit.ir.builder import Builder, rebuild
from opfit.ir.graph import FLOAT32, Graph, Node
from opfit.runtime.runner import Runner
from opfit.verify.verifier import Verifier

B = Builder()
FAULTS = (
    lambda y: B.op("LeakyRelu", y, alpha=0.98),
    lambda y: B.mul(y, 1.01),
    lambda y: B.add(y, 0.01),
    lambda y: B.clip(y, -6, 6),
)


def edited(graph: Graph, nodes: list[Node], edit) -> Graph:
    chosen = set(nodes)
    return rebuild(graph, lambda old, new: [edit(new.y)] if old in chosen else None)


def row(case: Case, count: int) -> list[str]:
    model = load(case.model, Pins(case.shapes, values=case.values))
    graph, verifier, real = model.graph, Verifier(model), dict(np.load(case.inputs))
    floats = [n for n in graph.nodes if n.y.dtype == FLOAT32 and len(n.outputs) == 1]
    products = [node for node in floats if macs(node)]
    rounded = verifier.compare([edited(graph, products, lambda y: B.div(B.mul(y, 3.0), 3.0))])
    runner, draw, harmful, caught = Runner(graph), random.Random(0), 0, 0
    [expected] = runner.run([graph], [real], graph.outputs)
    for index in range(count):
        faulty = edited(graph, [draw.choice(floats)], FAULTS[index % len(FAULTS)])
        [got] = runner.run([faulty], [real], graph.outputs)
        if any(
            got[name].shape != array.shape or sqnr(array, got[name]) < verifier.floor
            for name, array in expected.items()
        ):
            harmful += 1
            caught += not verifier.compare([faulty]).passed
    verdict = "unproven" if rounded.unproven else "passes" if rounded.passed else rounded.failure
    return [case.name, str(rounded.probes), verdict, f"{caught} of {harmful}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("--faults", type=int, default=10)
    options = parser.parse_args()
    print("| model | probes | rounded differently | faults caught |\n|---|---|---|---|")
    for case in cases(options.folder, options.model):
        print("|", " | ".join(row(case, options.faults)), "|", flush=True)


if __name__ == "__main__":
    main()
