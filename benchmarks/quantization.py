"""Measure quantization on samples that it never saw, beside onnxruntime's static quantizer.

    python benchmarks/quantization.py JOB FOLDER [-m MODEL]... [-t TARGET]... [--keep DIR]

default    fit at the default floor
narrow     fit with no floor, so that all stays 8-bit
peer       onnxruntime's quantizer, per channel, by min-max and by percentile
memory     the default fit on 64 samples and on ten times as many
detector   the boxes and the scores of yolov8n, on the photos of resnet18's samples
htp        the emulation of snpe-htp against Qualcomm's simulator (needs the `htp` extra)

A model's subfolder holds model.onnx, inputs.npz, calibration.npz and evaluation.npz. Each run is
a process of its own, and its time and peak memory include loading, rewriting and verifying.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from cases import Case, cases

import opfit
from opfit.evaluate.metrics import sqnr
from opfit.formats.onnx.load import load
from opfit.formats.onnx.pins import Pins
from opfit.formats.onnx.save import save
from opfit.samples.writing import write_npz
from opfit.session import Session

MODELS = ["resnet18", "mobilenetv3-small", "minilm"]
TARGETS = {
    "default": ["sima", "spacemit", "synap", "snpe-htp"],
    "narrow": ["sima", "snpe-htp"],
    "detector": ["sima", "spacemit", "synap", "snpe-htp"],
}
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BOX_ROWS = 4
SIMULATED_SAMPLES = 3  # One of minilm takes the simulator half a minute.


def samples(path: Path) -> list[dict[str, np.ndarray]]:
    arrays = dict(np.load(path))
    return [dict(zip(arrays, sample)) for sample in zip(*arrays.values())]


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


def against_float(case: Case, files: list[Path], evaluation: Path) -> tuple[np.ndarray, np.ndarray]:
    feeds = samples(evaluation)
    return outputs([Session(case.model)], feeds), outputs([*map(Session, files)], feeds)


def _timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    # Not ru_maxrss, which starts from the parent's.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return result, f"{time.perf_counter() - start:.0f} s, {peak / 1024:.0f} MB"


def apart(function, *arguments):
    """The result of a call in a fresh process, and what it took."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, function, *arguments).result()


def fit(case: Case, target: str, folder: Path, calibration: Path, floor: float) -> str:
    options = {"shapes": case.shapes, "calibration": calibration, "min_sqnr": floor}
    result = opfit.fit(case.model, target, folder, **options)
    if result.failure:
        raise SystemExit(f"{case.name} on {target}: {result.failure}")
    report = result.quantization
    return (
        f"held out {report.outputs[0].sqnr:.1f} dB, {len(report.raised)} of {len(report.layers)} "
        f"layers raised, 8-bit weights {report.weights_8bit_share:.1%}, "
        f"activations {report.activations_8bit_share:.1%}"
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
    expected, actual = against_float(case, stage_files(folder), here / "evaluation.npz")
    return f"{sqnr(expected, actual):.1f} dB ({summary}; {usage})"


def narrow(case: Case, target: str, scratch: Path) -> str:
    return accuracy(case, target, scratch, floor=0)


def peer(case: Case, _: str, scratch: Path) -> str:
    figures, path = [], scratch / "peer.onnx"
    for method in ("MinMax", "Percentile"):
        _, usage = apart(quantize_with_peer, case, path, method)
        expected, actual = against_float(case, [path], case.model.with_name("evaluation.npz"))
        figures.append(f"{method} {sqnr(expected, actual):.1f} dB ({usage})")
    return ", ".join(figures)


def memory(case: Case, target: str, scratch: Path) -> str:
    figures, path = [], scratch / "repeated.npz"
    arrays = dict(np.load(case.model.with_name("calibration.npz")))
    for times in (1, 10):
        write_npz(path, {name: np.concatenate([array] * times) for name, array in arrays.items()})
        _, usage = apart(fit, case, target, scratch / "repeated", path, 20)
        figures.append(f"{times * len(next(iter(arrays.values())))} samples: {usage}")
    return "; ".join(figures)


def detector(case: Case, target: str, scratch: Path) -> str:
    from PIL import Image

    ((name, shape),) = case.shapes.items()
    for kind in ("calibration", "evaluation"):
        (photos,) = np.load(case.model.parents[1] / "resnet18" / f"{kind}.npz").values()
        pixels = photos[:, 0].transpose(0, 2, 3, 1) * IMAGENET_DEVIATION + IMAGENET_MEAN
        images = [
            Image.fromarray(np.rint(x * 255).astype("uint8")).resize(shape[2:]) for x in pixels
        ]
        stacked = np.float32(images).transpose(0, 3, 1, 2)[:, None] / 255
        write_npz(scratch / f"{kind}.npz", {name: stacked})
    folder = scratch / f"{case.name}-{target}"
    summary, usage = apart(fit, case, target, folder, scratch / "calibration.npz", 20)
    pair = against_float(case, stage_files(folder), scratch / "evaluation.npz")
    boxes, scores = zip(*(np.split(x, [BOX_ROWS], axis=2) for x in pair))
    return f"boxes {sqnr(*boxes):.1f} dB, scores {sqnr(*scores):.1f} dB ({summary}; {usage})"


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


JOBS = {"default": accuracy} | {job.__name__: job for job in (narrow, peer, memory, detector, htp)}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("-t", "--target", action="append")
    parser.add_argument("--keep", type=Path, help="where to leave the fitted folders")
    options = parser.parse_args()
    models = options.model or (["yolov8n"] if options.job == "detector" else MODELS)
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for case in cases(options.folder, models):
            for target in options.target or TARGETS.get(options.job, ["snpe-htp"]):
                print(
                    f"{case.name} {target}: {JOBS[options.job](case, target, scratch)}", flush=True
                )


if __name__ == "__main__":
    main()
