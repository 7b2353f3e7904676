"""Hold fitted models to what their users read, on inputs that `fit` never saw.

    python benchmarks/in_use.py perplexity DECODER_FOLDER TOKENS.npy [-t TARGET]...
    python benchmarks/in_use.py stream VAD_FOLDER RECORDINGS_FOLDER [-t TARGET]...

perplexity  a decoder with a cache, fitted in fp16 with no samples, on rows of tokens
stream      silero-vad, calibrated on all 16 kHz recordings but the first, and streamed over that
"""

import argparse
import tempfile
import wave
from pathlib import Path

import numpy as np
from quantization import stage_files

import opfit
from opfit.evaluate.metrics import sqnr
from opfit.session import Session

CONTEXT, STEP, RATE = 64, 512, 16000


def chain(files: list[Path], **pinned: np.ndarray):
    sessions = [*map(Session, files)]

    def run(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        tensors = tensors | pinned
        for session in sessions:
            tensors |= session.run(tensors)
        return tensors

    return run


def perplexity(folder: Path, tokens: Path, target: str, out: Path) -> str:
    rows, example = np.load(tokens), np.load(folder / "inputs.npz")
    cache = {name: np.zeros_like(x) for name, x in example.items() if name.startswith("past")}
    past, length = next(iter(cache.values())).shape[2], rows.shape[1]
    # The cache is empty and masked, which is left padding.
    fixed = cache | {
        "attention_mask": np.int64([[0] * past + [1] * length]),
        "position_ids": np.arange(length)[None],
    }
    shapes = {name: x.shape for name, x in (fixed | {"input_ids": rows[:1]}).items()}
    result = opfit.fit(folder / "model.onnx", target, out, precision="fp16", shapes=shapes)
    if result.failure:
        return result.failure

    def measure(files: list[Path]) -> float:
        run, losses = chain(files), []
        for row in rows:
            logits = run(fixed | {"input_ids": row[None]})["logits"][0, :-1].astype(float)
            chosen = logits[np.arange(length - 1), row[1:]]
            losses.append(np.logaddexp.reduce(logits, axis=1) - chosen)
        return float(np.exp(np.mean(losses)))

    reported = min(output.sqnr for output in result.quantization.outputs)
    original, fitted = measure([folder / "model.onnx"]), measure(stage_files(out))
    return f"{original:.2f} in float, {fitted:.2f} in fp16; reported {reported:.1f} dB"


def stream(folder: Path, recordings: Path, target: str, out: Path) -> str:
    def steps(run, path: Path) -> list[dict[str, np.ndarray]]:
        with wave.open(str(path)) as audio:
            signal = np.frombuffer(audio.readframes(audio.getnframes()), "<i2") / np.float32(2**15)
        state, seen = np.zeros((2, 1, 128), np.float32), []
        for start in range(0, len(signal) - CONTEXT - STEP, STEP):
            seen.append(
                run({"input": signal[None, start : start + CONTEXT + STEP], "state": state})
            )
            state = seen[-1]["stateN"]
        return seen

    original = chain([folder / "model.onnx"], sr=np.array(RATE))
    unseen, *others = sorted(recordings.glob("*.wav"))
    samples = [{k: x[k] for k in ("input", "state")} for y in others for x in steps(original, y)]
    options = {"inputs": samples[0], "values": {"sr": RATE}, "calibration": samples}
    result = opfit.fit(folder / "model.onnx", target, out, **options)
    if result.failure:
        return result.failure
    expected, actual = (
        np.array([step["output"] for step in steps(run, unseen)])
        for run in (original, chain(stage_files(out)))
    )
    report = result.quantization
    reported = next(output.sqnr for output in report.outputs if output.name == "output")
    return (
        f"{sqnr(expected, actual):.1f} dB, {np.mean((expected > 0.5) == (actual > 0.5)):.1%} of "
        f"decisions kept; reported {reported:.1f} dB, 8-bit weights {report.weights_8bit_share:.0%}"
    )


JOBS = {
    "perplexity": (perplexity, ["snpe-htp", "synap", "spacemit", "rml-directml"]),
    "stream": (stream, ["sima", "spacemit", "synap", "snpe-htp"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("-t", "--target", action="append")
    options = parser.parse_args()
    job, targets = JOBS[options.job]
    for target in options.target or targets:
        with tempfile.TemporaryDirectory() as scratch:
            figures = job(options.folder, options.data, target, Path(scratch, "out"))
        print(f"{target}: {figures}", flush=True)


if __name__ == "__main__":
    main()
