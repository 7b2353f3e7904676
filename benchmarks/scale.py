"""How time and memory grow with the nodes and with the weights, as a Markdown table.

    python benchmarks/scale.py [--nodes 1000 10000 100000] [--gigabytes 3] [-t TARGET]

Each figure is one whole `opfit` process. POSIX only.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from opfit.formats.onnx.wire import external_reference

IMAGE = (1, 8, 4, 4)
LAYER_WIDTH = 4096


def chain(count: int) -> Iterator[onnx.NodeProto]:
    """Convolutions and activations in a row."""
    for index in range(count // 2):
        yield make_node("Conv", [f"t{index}", "w"], [f"c{index}"])
        yield make_node("Tanh", [f"c{index}"], [f"t{index + 1}"])


def wide(count: int) -> Iterator[onnx.NodeProto]:
    """Branches, no two alike, from one input into one Concat."""
    for index in range(count // 2):
        yield make_node("LeakyRelu", ["t0"], [f"a{index}"], alpha=(index + 1) / count)
        yield make_node("Conv", [f"a{index}", "w"], [f"b{index}"])
    yield make_node("Concat", [f"b{index}" for index in range(count // 2)], ["y"], axis=1)


def stages(count: int) -> Iterator[onnx.NodeProto]:
    """A chain of forty stretches worth a stage, and between them many that are too small."""
    for index, node in enumerate(chain(count)):
        if index % 4 == 3 and index // (count // 80) % 2:
            node.op_type = "Atan"
        yield node


SHAPES: dict[str, Callable[[int], Iterator[onnx.NodeProto]]] = {
    "chain": chain,
    "wide": wide,
    "many stages": stages,
}


def save(path: Path, nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], shape) -> None:
    x = onnx.helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, shape)
    y = onnx.helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    graph = onnx.helper.make_graph(nodes, "scale", [x], [y], weights)
    imports = [onnx.helper.make_opsetid("", 17)]
    path.write_bytes(
        onnx.helper.make_model(graph, opset_imports=imports, ir_version=8).SerializeToString()
    )


def save_many(path: Path, shape: str, count: int) -> None:
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((8, 8)))[0]
    weights = [onnx.numpy_helper.from_array(np.float32(rotation).reshape(8, 8, 1, 1), "w")]
    save(path, list(SHAPES[shape](count)), weights, IMAGE)


def save_heavy(path: Path, gigabytes: float) -> int:
    """A stack of dense layers with external data. Gives the bytes of the weights."""
    random, nodes, weights = np.random.default_rng(0), [], []
    with path.with_name("weights.bin").open("wb") as file:
        while file.tell() < gigabytes * 1e9:
            index = len(weights)
            data = random.standard_normal((LAYER_WIDTH,) * 2, np.float32) / LAYER_WIDTH**0.5
            tensor = onnx.TensorProto(name=f"w{index}", dims=data.shape, data_type=1)
            tensor.MergeFrom(external_reference("weights.bin", file.tell(), data.nbytes))
            weights.append(tensor)
            nodes.append(make_node("MatMul", [f"t{index}", tensor.name], [f"m{index}"]))
            nodes.append(make_node("Tanh", [f"m{index}"], [f"t{index + 1}"]))
            file.write(data.data)
        save(path, nodes, weights, (1, 4, LAYER_WIDTH))
        return file.tell()


def apart(function: Callable, *arguments):
    """Call it in another process: a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def measure(*arguments: str | Path) -> str:
    """Wall time, processor time and peak resident memory."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "opfit", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in ((0, 1) if arguments[0] == "check" else (0,)):
        return f"exit status {process.returncode}"
    wall, processor = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{wall:.1f} s ({processor:.1f} s), {megabytes:,.0f} MB"


def row(name: str, model: Path, options: list[str], verify: bool) -> None:
    fit = ["fit", model, *options, "-o", model.with_name("out")]
    cells = [measure("check", model, *options), measure(*fit, "--no-verify")]
    print("|", " | ".join([name, *cells, measure(*fit) if verify else "-"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="*", default=[1000, 10_000, 100_000])
    parser.add_argument("--verify-up-to", type=int, default=10_000, metavar="NODES")
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[0.3, 3])
    parser.add_argument("-t", "--target", default="sima")
    given = parser.parse_args()
    options = ["-t", given.target, "--deny", "Atan"]
    print("| model | `check` | `fit --no-verify` | `fit` |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.onnx")
        for name in SHAPES:
            for count in given.nodes:
                apart(save_many, model, name, count)
                row(f"{name}, {count:,} nodes", model, options, count <= given.verify_up_to)
        for gigabytes in given.gigabytes:
            size = apart(save_heavy, model, gigabytes)
            row(f"{size / 1e9:.1f} GB of weights", model, options, True)


if __name__ == "__main__":
    main()
