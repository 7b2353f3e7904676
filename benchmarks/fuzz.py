"""Mutate models and put each through `check` and `fit`: no traceback, hang or crash may follow.

    python benchmarks/fuzz.py FOLDER --count 1000 --seed 0 --keep failures/

Each mutant runs in a process of its own, under a memory cap and a time limit. POSIX only.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import resource
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

from mutations import mutated

from opfit.api.check import check
from opfit.api.fit import fit
from opfit.errors import OpfitError
from opfit.formats.onnx.load import declared_inputs
from opfit.formats.onnx.source import is_tflite, open_model
from opfit.targets.catalog import builtin_names, load_target

FINE = ("refused", "fitted", "not fitted")
_OPEN_SIZE = 32


def attempt(path: Path, target: str, shapes: dict[str, list[int]]) -> str:
    """One of `FINE`. Any exception but the one for bad input is a fault, and goes through."""
    try:
        check(path)
        check(path, target, shapes=shapes)
        result = fit(path, target, path.with_name("out"), shapes=shapes)
    except OpfitError:
        return "refused"
    return "not fitted" if result.failure else "fitted"


def _child(report: Connection, gigabytes: float, *arguments) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 2**30),) * 2)
    try:
        report.send(attempt(*arguments))
    except Exception as error:
        layouts = [f for f in traceback.extract_tb(error.__traceback__) if "opfit" in f.filename]
        where = " < ".join(f"{Path(f.filename).name}:{f.lineno}" for f in layouts[:-4:-1])
        report.send(f"{type(error).__name__} at {where}")


def isolated(seconds: float, gigabytes: float, *arguments) -> str:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(sender, gigabytes, *arguments))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else "hang"
    except EOFError:
        process.join()
        return f"crash with status {process.exitcode}"
    finally:
        process.kill()
        process.join()


def mutant(model: Path, draw: random.Random) -> bytes:
    if not is_tflite(model):
        return mutated(open_model(model).proto, draw)
    import tflite_mutations  # Late: it needs LiteRT.

    return tflite_mutations.mutated(model.read_bytes(), draw)


def pinned_shapes(path: Path) -> dict[str, list[int]]:
    """A size for each open dimension: 1 on the first axis."""
    if is_tflite(path):
        return {}
    return {
        name: [
            dim if isinstance(dim, int) else _OPEN_SIZE if axis else 1
            for axis, dim in enumerate(value.dims)
        ]
        for name, value in declared_inputs(open_model(path)).items()
        if value.dims is not None and not value.static
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="searched for .onnx and .tflite files")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first mutant")
    parser.add_argument("--seconds", type=float, default=120, help="for each mutant")
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the first mutant of each fault")
    options = parser.parse_args()
    models = sorted(x for x in options.folder.rglob("*") if x.suffix in (".onnx", ".tflite"))
    for name in builtin_names():  # Loaded once here, not again in each child.
        load_target(name)
    outcomes: Counter[str] = Counter()
    for seed in range(options.seed, options.seed + options.count):
        draw = random.Random(seed)
        model, target = draw.choice(models), draw.choice(builtin_names())
        with tempfile.TemporaryDirectory() as scratch:
            # The mutant is the graph alone. It refers to its weights in the files beside it.
            for file in model.parent.glob(f"{model.name}*"):
                shutil.copy(file, scratch)
            path = Path(scratch, f"mutant{model.suffix}")
            path.write_bytes(mutant(model, draw))
            limits = options.seconds, options.gigabytes
            outcome = isolated(*limits, path, target, pinned_shapes(model))
            outcomes[outcome] += 1
            if outcome not in FINE and (outcomes[outcome] == 1 or " at " not in outcome):
                print(f"seed {seed}, {os.path.relpath(model, options.folder)}, {target}: {outcome}")
                if options.keep:
                    shutil.copytree(scratch, options.keep / f"{seed}-{target}", dirs_exist_ok=True)
    for outcome, count in outcomes.most_common():
        print(f"{count:6}  {outcome}")
    return int(any(outcome not in FINE for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
