"""Hold `fit -t synap` against VeriSilicon's compiler. Run benchmarks/setup-acuity first.

    python benchmarks/synap.py JOB FOLDER... --keep DIR [-m MODEL]...

engines    compile each original, slimmed, and its float stage, and compare their operations
carried    compile each stage as calibrated; with an evaluation.npz, also run Acuity's inference

A model without a calibration.npz is calibrated on shuffled copies of its one input, with no floor.
DIR keeps the fitted folders, and in results.jsonl the answers, which are not asked for twice.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
from cases import Case, cases, shuffled_samples
from quantization import against_float, as_read, samples, stage_files

import opfit
from opfit.handoff.tflite.exporter import NHWC
from opfit.results.fit import FitResult
from opfit.runtime.litert import LiteRtSession
from opfit.session import Session

ACUITY = os.environ.get("ACUITY_PYTHON", "~/.cache/opfit-acuity/bin/python")
INFERRED_SAMPLES = 32


def compiled(models: list[Path], keep: Path) -> dict[Path, dict]:
    """The compiler's answer for each model, from the file of results if it has one."""
    log = keep / "results.jsonl"
    log.touch()
    digests = {model: hashlib.sha256(model.read_bytes()).hexdigest() for model in models}
    known = {each["digest"]: each for each in map(json.loads, log.read_text().splitlines())}
    if new := {digest: model for model, digest in digests.items() if digest not in known}:
        words = [os.path.expanduser(ACUITY), Path(__file__).with_name("acuity.py"), "--brief"]  # noqa: PTH111
        with subprocess.Popen([*words, *new.values()], stdout=subprocess.PIPE) as process:
            for digest, line in zip(new, process.stdout):
                known[digest] = json.loads(line) | {"digest": digest}
                with log.open("a") as file:
                    print(json.dumps(known[digest]), file=file)
    return {model: known[digest] for model, digest in digests.items()}


def handed(folder: Path) -> list[Path]:
    """The models that next.sh gives to the toolkit."""
    script = (folder / "vendor/next.sh").read_text().splitlines()
    commands = (shlex.split(line) for line in script if line.startswith("synap_convert"))
    return [(folder / "vendor" / words[2]).resolve() for words in commands]


def fit(case: Case, folder: Path, **options) -> FitResult:
    pins = {"shapes": case.shapes, "values": case.values}
    return opfit.fit(
        case.model, "synap", folder, approximate="int8" in case.name, **pins, **options
    )


def slimmed(case: Case, path: Path) -> Path:
    import onnxslim

    if not path.exists():
        shapes = [f"{k}:{','.join(map(str, shape))}" for k, shape in case.shapes.items() if shape]
        onnxslim.slim(str(case.model), str(path), input_shapes=shapes)
    return path


def load_of(results: list[dict]) -> Counter | None:
    """Operations on the PPU, and cycles on the other engines. None if one did not compile."""
    if not all(each["compiled"] for each in results):
        return None
    total = Counter()
    for engine, found in (item for each in results for item in each["engines"].items()):
        total["PPU" if engine == "PPU" else "cycles"] += found[
            "operations" if engine == "PPU" else "cycles"
        ]
    return total


def shown(load: Counter | None) -> str:
    return "fails" if load is None else f"{load['cycles'] / 1000:,.0f} ({load['PPU']})"


def engines(chosen: list[Case], keep: Path) -> None:
    files = {}
    for case in chosen:
        fit(case, folder := keep / case.name, verify=False)
        files[case.name] = [slimmed(case, keep / f"{case.name}.onnx"), *handed(folder)]
    results = compiled([file for each in files.values() for file in each], keep)
    print("| model | original | fitted |\n|---|--:|--:|")
    totals, failed, worse = (Counter(), Counter()), [], []
    for name, (original, *stages) in files.items():
        loads = load_of([results[original]]), load_of([results[each] for each in stages])
        print(f"| {name} | {shown(loads[0])} | {shown(loads[1])} |")
        failed += [name] * (loads[1] is None)
        if None not in loads:
            worse += [name] * (loads[1]["PPU"] > loads[0]["PPU"])
            for total, load in zip(totals, loads):
                total.update(load)
    before, after = totals
    print(f"\nNot compiled: {failed}. More PPU operations than the original: {worse}.")
    print(*(f"{key}: {after[key] / before[key]:.0%} of the originals'" for key in before), sep="; ")


def write_inputs(case: Case, folder: Path, model: Path) -> None:
    """What the stage gets for the first evaluation samples, as the TFLite file lays it out."""
    *hosts, stage = stage_files(folder)[: int(model.parent.name.removeprefix("stage-")) + 1]
    sessions, names, rows = [*map(Session, hosts)], Session(stage).input_names, []
    for tensors in samples(case.model.with_name("evaluation.npz"))[:INFERRED_SAMPLES]:
        for session in sessions:
            tensors |= session.run(tensors)
        rows.append([tensors[name] for name in names])
    lines = model.with_name("meta.yaml").read_text().splitlines()
    shapes = [tuple(entry["shape"]) for entry in json.loads(lines[1].partition(": ")[2])]
    turned = (
        [x if x.shape in (shape, shape[1:]) else x.transpose(NHWC) for x, shape in zip(row, shapes)]
        for row in rows
    )
    codes = map(LiteRtSession(model.with_name("model.tflite")).stored, turned)
    np.savez(model.with_suffix(".inputs.npz"), *map(np.stack, zip(*codes)))


def inferred(case: Case, folder: Path, model: Path) -> str:
    """Acuity's outputs through any later stage, beside the emulation's on the same samples."""
    files, index = stage_files(folder), int(model.parent.name.removeprefix("stage-"))
    evaluation = case.model.with_name("evaluation.npz")
    exact, emulated = against_float(case, files, evaluation, INFERRED_SAMPLES)
    theirs, results = [*np.load(model.with_suffix(".outputs.npz")).values()], []
    sessions = [*map(Session, files)]
    for number, tensors in enumerate(samples(evaluation)[:INFERRED_SAMPLES]):
        for place, session in enumerate(sessions):
            made = session.run(tensors)
            if place == index:
                given = (each[number] for each in theirs)
                made = {
                    k: x if x.shape == y.shape else np.moveaxis(x, 3, 1)
                    for (k, y), x in zip(made.items(), given)
                }
            tensors |= made
        results.append(next(iter(made.values())))
    ours, theirs = (as_read(case, exact, each) for each in (emulated, np.stack(results)))
    return f"emulation {ours}; Acuity {theirs}"


def carried(chosen: list[Case], keep: Path) -> None:
    files, reports = {}, {}
    for case in chosen:
        folder, given = keep / f"{case.name}-calibrated", case.model.with_name("calibration.npz")
        options = (
            {"calibration": given}
            if given.exists()
            else {"calibration": shuffled_samples(case), "min_sqnr": -300}
        )
        result = fit(case, folder, verify=False, **options)
        files[case.name], reports[case.name] = [] if result.failure else handed(folder), result
        if given.exists() and files[case.name]:
            write_inputs(case, folder, *files[case.name])
    results = compiled([file for each in files.values() for file in each], keep)
    for case in chosen:
        result, models = reports[case.name], files[case.name]
        line = result.failure or f"{shown(load_of([results[x] for x in models]))}, {models[0].name}"
        if models and models[0].with_suffix(".outputs.npz").exists():
            figures = inferred(case, Path(result.directory), *models)
            line += f"; reported {result.quantization.outputs[0].sqnr:.1f} dB; {figures}"
        print(f"{case.name}: {line}")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=("engines", "carried"))
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("--keep", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.keep.mkdir(parents=True, exist_ok=True)
    chosen = [case for folder in arguments.folders for case in cases(folder, arguments.model)]
    {"engines": engines, "carried": carried}[arguments.job](chosen, arguments.keep)


if __name__ == "__main__":
    main()
