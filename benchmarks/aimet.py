"""Quantize with Qualcomm's AIMET, for quantization.py. It runs in a Python that has aimet-onnx.

    python benchmarks/aimet.py MODEL CALIBRATION.npz PERCENT OUTPUT

PERCENT of the layers, the most sensitive ones, get 16-bit activations by its lite mixed precision.
"""

import sys
import time
from pathlib import Path

import aimet_onnx
import numpy as np
import onnx
import onnxruntime
from aimet_onnx.lite_mp import flip_layers_to_higher_precision
from aimet_onnx.utils import make_psnr_eval_fn

RANKING_SAMPLES = 8


def main(model: str, calibration: str, percent: str, output: str) -> None:
    start, arrays = time.process_time(), dict(np.load(calibration))
    feeds = [dict(zip(arrays, sample)) for sample in zip(*arrays.values())]
    simulation = aimet_onnx.QuantizationSimModel(
        onnx.load(model), quant_scheme="tf_enhanced", config_file="htp_v73", dummy_input=feeds[0]
    )
    simulation.compute_encodings(feeds)
    if float(percent):
        exact = onnxruntime.InferenceSession(model)
        score = make_psnr_eval_fn(exact, feeds[:RANKING_SAMPLES], output_indices=0)
        ranking = aimet_onnx.analyze_per_layer_sensitivity(simulation, score)
        wider = aimet_onnx.int8, aimet_onnx.int16
        flip_layers_to_higher_precision(simulation, ranking, float(percent), wider)
        simulation.compute_encodings(feeds)
    onnx.save(simulation.to_onnx_qdq(), output)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(f"{time.process_time() - start:.1f} s without imports, {peak / 1024:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
