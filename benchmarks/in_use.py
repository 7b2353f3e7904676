"""Hold fitted models to what their users read, on inputs that `fit` never saw.

    python benchmarks/in_use.py stream VAD_FOLDER RECORDINGS_FOLDER [-t TARGET]...
    python benchmarks/in_use.py speak VOICE_FOLDER [-t TARGET]...
    python benchmarks/in_use.py decode DECODER_FOLDER TEXT UNSEEN_TEXT [-t TARGET:PRECISION]...

stream  silero-vad, calibrated on all 16 kHz recordings but the first, and streamed over that
speak   piper without noise, at several speeds and so lengths, against the original
decode  a decoder with a cache, calibrated on one text, and its perplexity on another
"""

import argparse
import json
import math
import resource
import tempfile
import time
import wave
from pathlib import Path

import numpy as np

import opfit
from opfit.evaluation.metrics import sqnr
from opfit.session import Session

CONTEXT, STEP, RATE = 64, 512, 16000
SLOWNESS = (0.05, 0.5, 1.0, 1.3, 2.1, 4.0)


def stream(target: str, out: Path, folder: Path, recordings: Path) -> str:
    def frames(path: Path) -> np.ndarray:
        with wave.open(str(path)) as audio:
            signal = np.frombuffer(audio.readframes(audio.getnframes()), "<i2") / np.float32(2**15)
        return np.lib.stride_tricks.sliding_window_view(signal, CONTEXT + STEP)[::STEP, None]

    unseen, *others = map(frames, sorted(recordings.glob("*.wav")))
    options = {"shapes": {"input": unseen.shape[1:]}, "values": {"sr": RATE}}
    result = opfit.fit(folder / "model.onnx", target, out, calibration=others, **options)
    if result.failure:
        return result.failure
    expected, actual = (opfit.run(out, unseen, quantized=q)["output"] for q in (False, True))
    report = result.quantization
    reported = next(output.sqnr for output in report.outputs if output.name == "output")
    kept = np.sum((expected > 0.5) == (actual > 0.5))
    return (
        f"{kept} of {len(unseen)} decisions kept, {sqnr(expected, actual):.1f} dB; reported "
        f"{reported:.1f} dB, 8-bit weights {report.weights_8bit_share:.0%}"
    )


def speak(target: str, out: Path, folder: Path) -> str:
    sample = dict(np.load(folder / "inputs.npz"))
    result = opfit.fit(folder / "model.onnx", target, out, inputs=sample)
    if result.failure:
        return result.failure
    placement, original = result.after.placement, Session(folder / "model.onnx")
    hosted = [x for x in placement.nodes if placement.stages[x.stage].device == "host"]
    lines = [
        f"{sum(x.op.startswith('Conv') for x in hosted)} convolutions on the host, "
        f"{placement.share:.1%} of the work in {placement.accelerator_stages} stages, "
        f"{result.work_growth:+.1%} work"
    ]
    tiled = [each["stages"] for each in json.loads((out / "plan.json").read_text())["tiles"]]
    last = result.tiles[-1]
    tile = sum(placement.stages[index].macs for each in tiled for index in each) / last.count
    fixed = placement.macs - tile * last.count
    per_sample = (result.before.placement.macs - fixed) / original.run(sample)["output"].size
    for slowness in SLOWNESS:
        feeds = sample | {"scales": np.float32([0, slowness, 0])}
        expected, actual = original.run(feeds)["output"], opfit.run(out, feeds)["output"]
        work = fixed + tile * math.ceil(expected.size / last.size[0])
        growth = work / (fixed + per_sample * expected.size) - 1
        # A duration that is a whole number of frames, to within rounding, may tip either way.
        same = actual.shape == expected.shape
        match = f"{sqnr(expected, actual):.0f} dB" if same else f"{actual.size} from the stages"
        lines.append(f"{expected.size} samples: {match}, {growth:+.0%} work")
    return "\n  ".join(lines)


def decode(setting: str, out: Path, folder: Path, text: Path, unseen: Path) -> str:
    target, precision = setting.split(":")
    options = {"context": 512, "prefill": 32, "tokenizer": folder / "tokenizer.json"}
    # A 4-bit model is there to be measured, not to be promoted back to 8 bits.
    options |= {"min_sqnr": 0} if precision.startswith("w4") else {}
    result = opfit.fit(
        folder / "model.onnx", target, out, precision=precision, calibration=text, **options
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    cost = f"{time.process_time():.0f} s of CPU and at most {peak:.1f} GB so far"
    if result.failure:
        return f"{result.failure} ({cost})"
    found = opfit.evaluate(out, unseen).perplexity
    return f"{found.exact:.2f} in float, {found.quantized:.2f} quantized; {cost}"


JOBS = {
    "stream": (stream, ["sima", "spacemit", "synap", "snpe-htp"]),
    "speak": (speak, ["sima", "spacemit", "synap", "snpe", "rml-directml"]),
    "decode": (decode, ["snpe-htp:a16", "snpe-htp:w4a16", "sima:bf16"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("-t", "--target", action="append")
    options = parser.parse_args()
    job, targets = JOBS[options.job]
    for target in options.target or targets:
        with tempfile.TemporaryDirectory() as scratch:
            figures = job(target, Path(scratch, "out"), *options.paths)
        print(f"{target}: {figures}", flush=True)


if __name__ == "__main__":
    main()
