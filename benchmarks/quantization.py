"""Measure quantization on samples that it never saw, beside onnxruntime's static quantizer.

    python benchmarks/quantization.py JOB FOLDER [-m MODEL]... [-t TARGET]... [--keep DIR]

default    fit at the default floor
narrow     fit with no floor, so that all stays 8-bit
peer       onnxruntime's quantizer, per channel, by min-max and by percentile
aimet      Qualcomm's AIMET, all 8-bit and in mixed precision (set AIMET to a Python that has it)
depth      the default fit on made-up networks of 8 to 64 blocks
memory     the default fit on 64 samples and on ten times as many
htp        the simulation of snpe-htp against Qualcomm's simulator (needs the `htp` extra)

A model's subfolder holds model.onnx, inputs.npz, calibration.npz and evaluation.npz. Each run is
a process of its own, and its CPU time and peak memory include loading, rewriting and verifying.
The unseen figure is a plain ratio that owes nothing to opfit's evaluator: over real tokens where
there is padding, and the worse of boxes and scores for a detector.
"""

import argparse
import multiprocessing
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from cases import Case, cases

import opfit
from opfit.evaluation.metrics import sqnr
from opfit.formats.onnx.load import load
from opfit.formats.onnx.pins import Pins
from opfit.formats.onnx.save import save
from opfit.samples.arrays import open_arrays
from opfit.samples.writing import write_npz
from opfit.session import Session

TARGETS = {"default": ["sima", "spacemit", "synap", "snpe-htp"], "narrow": ["sima", "snpe-htp"]}
BOX_ROWS = 4
_EXACT: dict = {}
SIMULATED_SAMPLES = 3  # One of minilm takes the simulator half a minute.


def samples(path: Path, most: int | None = None) -> list[dict[str, np.ndarray]]:
    arrays = open_arrays(path)
    count = min(len_ := next(iter(arrays.values())).shape[0], most or len_)
    return [{name: array[index] for name, array in arrays.items()} for index in range(count)]


def outputs(sessions: list, feeds: list[dict[str, np.ndarray]]) -> np.ndarray:
    """The first output of the last of some stages, for each sample."""
    results = []
    for tensors in map(dict, feeds):
        for session in sessions:
            tensors |= (made := session.run(tensors))
        results.append(next(iter(made.values())))
    return np.stack(results)


def stage_files(folder: Path) -> list[Path]:
    plain = [path for path in sorted(folder.glob("stages/*.onnx")) if ".q" not in path.suffixes]
    return [twin if (twin := path.with_suffix(".q.onnx")).exists() else path for path in plain]


def against_float(
    case: Case, files: list[Path], evaluation: Path, most: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    feeds = samples(evaluation, most)
    if (case.name, most) not in _EXACT:
        _EXACT[case.name, most] = outputs([Session(case.model)], feeds)
    return _EXACT[case.name, most], outputs([*map(Session, files)], feeds)


def as_read(case: Case, expected: np.ndarray, actual: np.ndarray) -> str:
    samples = np.load(case.model.with_name("evaluation.npz"))
    if "attention_mask" in samples and expected.ndim == 4:
        real = samples["attention_mask"][: len(expected)].astype(bool)
        return f"{sqnr(expected[real], actual[real]):.1f} dB"
    if expected.ndim == 4 and expected[:, :, BOX_ROWS:].max() <= 1:
        boxes, scores = zip(*(np.split(x, [BOX_ROWS], axis=2) for x in (expected, actual)))
        return f"{sqnr(*scores):.1f} dB in scores, {sqnr(*boxes):.1f} in boxes"
    agreeing = np.mean(expected.argmax(-1) == actual.argmax(-1))
    labels = np.load(case.model.with_name("labels.npy"))[: len(expected)]
    right = [np.mean(each.argmax(-1).ravel() == labels) for each in (expected, actual)]
    lost = f"{100 * (right[0] - right[1]):.1f} points lost"
    return f"{sqnr(expected, actual):.1f} dB, same top-1 in {agreeing:.1%}, {lost}"


def _timed(function, *arguments):
    result = function(*arguments)
    # Not ru_maxrss, which starts from the parent's.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return result, f"{time.process_time():.1f} s, {peak / 1024:.0f} MB"


def apart(function, *arguments):
    """The result of a call in a fresh process, and what it took."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, function, *arguments).result()


def fit(case: Case, target: str, folder: Path, calibration: Path, floor: float) -> str:
    options = {"shapes": case.shapes, "calibration": calibration, "min_sqnr": floor}
    result = opfit.fit(case.model, target, folder, approximate="int8" in case.name, **options)
    if result.failure:
        return result.failure
    report = result.quantization
    return (
        f"reported {report.outputs[0].sqnr:.1f} dB, {len(report.raised)} of {len(report.layers)} "
        f"layers promoted, 8-bit weights {report.weights_8bit_share:.1%}, "
        f"activations {report.activations_8bit_share:.1%}, adding {report.added_milliseconds} ms"
    )


def quantize_with_peer(case: Case, path: Path, method: str) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(samples(case.model.with_name("calibration.npz")))

        def get_next(self):
            return next(self.feeds, None)

    # Scales by channel need opset 13, which two of the models predate.
    save(load(case.model, Pins(shapes=case.shapes)).graph, path, 17)
    method = quantization.CalibrationMethod[method]
    quantization.quantize_static(path, path, Reader(), per_channel=True, calibrate_method=method)


def accuracy(case: Case, target: str, scratch: Path, floor: float = 20) -> str:
    folder, here = scratch / f"{case.name}-{target}-{floor}", case.model.parent
    summary, usage = apart(fit, case, target, folder, here / "calibration.npz", floor)
    if not folder.exists():
        return f"failed ({summary}; {usage})"
    expected, actual = against_float(case, stage_files(folder), here / "evaluation.npz")
    return f"{as_read(case, expected, actual)} ({summary}; {usage})"


def narrow(case: Case, target: str, scratch: Path) -> str:
    return accuracy(case, target, scratch, floor=-100)


def peer(case: Case, _: str, scratch: Path) -> str:
    figures, path = [], scratch / "peer.onnx"
    for method in ("MinMax", "Percentile"):
        _, usage = apart(quantize_with_peer, case, path, method)
        expected, actual = against_float(case, [path], case.model.with_name("evaluation.npz"))
        figures.append(f"{method} {as_read(case, expected, actual)} ({usage})")
    return ", ".join(figures)


def aimet(case: Case, _: str, scratch: Path) -> str:
    plain, figures = scratch / "plain.onnx", []
    save(load(case.model, Pins(shapes=case.shapes)).graph, plain, 17)
    script, calibration = (
        Path(__file__).with_name("aimet.py"),
        case.model.with_name("calibration.npz"),
    )
    for percent in ("0", "50"):
        command = [os.environ["AIMET"], script, plain, calibration, percent, scratch / "aimet.onnx"]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        sides = against_float(
            case, [scratch / "aimet.onnx"], case.model.with_name("evaluation.npz")
        )
        figures.append(
            f"{percent}% of layers promoted {as_read(case, *sides)} ({usage.splitlines()[-1]})"
        )
    return ", ".join(figures)


def fit_blocks(count: int, folder: Path) -> None:
    blocks = "".join(
        f" a{n} = Conv<pads=[1,1,1,1]>(x{n}, w{n}, b{n}) h{n} = HardSwish(a{n})"
        f" c{n} = Conv(h{n}, v{n}) x{n + 1} = Add(x{n}, c{n})"
        for n in range(count)
    )
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> '
        f"g (float[1,32,28,28] x0) => (float[1,32,28,28] x{count}) {{{blocks}}}"
    )
    random = np.random.default_rng(0)
    for n in range(count):
        for name, shape in ((f"w{n}", (32, 32, 3, 3)), (f"b{n}", (32,)), (f"v{n}", (32, 32, 1, 1))):
            data = random.standard_normal(shape, np.float32) / 16
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    calibration = {"x0": random.standard_normal((64, 1, 32, 28, 28), np.float32)}
    assert not opfit.fit(model, "snpe-htp", folder, calibration=calibration, min_sqnr=30).failure


def depth(_: Case, __: str, scratch: Path) -> str:
    return "; ".join(
        f"{n} blocks: {apart(fit_blocks, n, scratch / 'deep')[1]}" for n in (8, 16, 32, 64)
    )


def memory(case: Case, target: str, scratch: Path) -> str:
    figures, path = [], scratch / "repeated.npz"
    arrays = dict(np.load(case.model.with_name("calibration.npz")))
    for times in (1, 10):
        # Each copy is shifted along its last axis, since repeats would be dropped.
        shifted = {k: [np.roll(x, n, -1) for n in range(times)] for k, x in arrays.items()}
        write_npz(path, {name: np.concatenate(copies) for name, copies in shifted.items()})
        _, usage = apart(fit, case, target, scratch / "repeated", path, 20)
        figures.append(f"{times * len(next(iter(arrays.values())))} samples: {usage}")
    return "; ".join(figures)


def simulate(case: Case, folder: Path) -> str:
    from htp import HtpSession

    files = stage_files(folder)
    sessions = [HtpSession(path) if ".q" in path.suffixes else Session(path) for path in files]
    refused = sorted({op for each in sessions for op, _ in getattr(each, "refused", ())})
    feeds = samples(case.model.with_name("evaluation.npz"))[:SIMULATED_SAMPLES]
    exact, emulated = (outputs([*map(Session, each)], feeds) for each in ([case.model], files))
    simulated = outputs(sessions, feeds)
    return (
        f"emulation {sqnr(exact, emulated):.1f} dB, simulator {sqnr(exact, simulated):.1f} dB, "
        f"one against the other {sqnr(simulated, emulated):.1f} dB; on the CPU: {refused}"
    )


def htp(case: Case, target: str, scratch: Path) -> str:
    from htp import isolated

    folder = scratch / f"{case.name}-{target}-20"
    if not folder.exists():
        accuracy(case, target, scratch)
    return isolated(simulate, case, folder)


JOBS = {"default": accuracy} | {
    job.__name__: job for job in (narrow, peer, aimet, depth, memory, htp)
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("-t", "--target", action="append")
    parser.add_argument("--keep", type=Path, help="where to leave the fitted folders")
    options = parser.parse_args()
    models = options.model or [path.parent.name for path in options.folder.glob("*/evaluation.npz")]
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for case in cases(options.folder, models):
            for target in options.target or TARGETS.get(options.job, ["snpe-htp"]):
                print(
                    f"{case.name} {target}: {JOBS[options.job](case, target, scratch)}", flush=True
                )


if __name__ == "__main__":
    main()
