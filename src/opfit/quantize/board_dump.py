"""Finding the first layer at which a board departs from the simulation."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from opfit.errors import OpfitError
from opfit.evaluation.metrics import cosine, sqnr
from opfit.folder.plan import read_plan
from opfit.formats.onnx.load import load
from opfit.formats.onnx.source import open_model
from opfit.ir.graph import FLOAT32, Array, Graph, Node
from opfit.quantize.qdq.imported import encoding_of
from opfit.results.quantization import DumpComparison, DumpedTensor
from opfit.runtime.interpreter import Interpreter
from opfit.runtime.runner import session_of
from opfit.session import RunError


def compare_dump(
    directory: Path, dump: Path, feeds: Mapping[str, Array], min_sqnr: float = 30.0
) -> DumpComparison:
    """Compare the .npy and .raw files under `dump`, each named after a tensor, with one run.

    A layer departs if it is under `min_sqnr` even when it starts from the board's own tensors,
    and differs by more than the one step that a different tie rule explains.
    """
    files = [path for path in sorted(dump.rglob("*")) if path.suffix in (".npy", ".raw")]
    unread = {_key(path.relative_to(dump).with_suffix("").as_posix()): path for path in files}
    simulated, restarted = dict(feeds), dict(feeds)
    found: list[DumpedTensor] = []
    try:
        for stage in read_plan(directory).stages:
            file = directory / (stage.quantized or stage.file)
            if stage.device == "accelerator":
                found += _compare_stage(load(file).graph, unread, simulated, restarted, min_sqnr)
            else:
                session = session_of(open_model(file))
                for tensors in (simulated, restarted):
                    tensors.update(session.run(tensors))
    except RunError as error:
        raise OpfitError(f"The stages fail on the input: {error}", "Check its values.") from None
    if not found:
        raise OpfitError(
            f"No .npy or .raw file in {str(dump)!r} is named after a tensor of the accelerator.",
            "Name each file as the stage in stages/ names its tensor.",
        )
    first = next((tensor for tensor in found if tensor.departs), None)
    return DumpComparison(
        tuple(found), first, tuple(str(p.relative_to(dump)) for p in unread.values())
    )


def _key(name: str) -> str:
    """Tools replace the characters that a file name cannot hold, each in its own way."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _compare_stage(
    graph: Graph,
    unread: dict[str, Path],
    simulated: dict[str, Array],
    restarted: dict[str, Array],
    floor: float,
) -> Iterator[DumpedTensor]:
    interpreter = Interpreter()
    free, held = (
        {v: run[name] for name, v in graph.inputs.items()} for run in (simulated, restarted)
    )
    for node in graph.nodes:
        for run in (free, held):
            run.update(interpreter.run([node], {v: run[v] for v in node.operands if v in run}))
        for y in node.outputs:
            if not y.constant and (path := unread.pop(_key(graph.names[y]), None)):
                board, own = _read(path, node, held[y]), held[y]
                held[y] = board
                encoding, layer = encoding_of(node), _layer(node)
                step = float(encoding.scale.max()) if encoding else 0
                departs = sqnr(own, board) < floor and not np.allclose(own, board, 0, 1.5 * step)
                yield DumpedTensor(
                    graph.names[y],
                    layer.name,
                    layer.op,
                    sqnr(free[y], board),
                    sqnr(own, board),
                    float(np.nan_to_num(cosine(free[y], board))),
                    departs,
                )
    for name, value in graph.outputs.items():
        simulated[name], restarted[name] = (
            (value.data,) * 2 if value.constant else (free[value], held[value])
        )


def _layer(node: Node) -> Node:
    """The node whose result this one rounds."""
    rounding = ("QuantizeLinear", "DequantizeLinear", "Cast")
    while node.op in rounding and node.x.producer:
        node = node.x.producer
    return node


def _read(path: Path, node: Node, expected: Array) -> Array:
    """Floats or the device's codes, with the channels first or last: whichever is meant."""
    encoding = encoding_of(node)
    try:
        if path.suffix == ".npy":
            data = np.load(path)
        else:
            types = (FLOAT32, node.x.dtype, expected.dtype)
            size = path.stat().st_size
            data = np.fromfile(
                path, next((t for t in types if t.itemsize * expected.size == size), FLOAT32)
            )
        if data.dtype.kind in "iu" and encoding:
            data = (data.astype(np.int64) - encoding.zero_point) * encoding.scale
        readings = [data.astype(expected.dtype).reshape(expected.shape)]
    except (OSError, ValueError, EOFError):
        raise OpfitError(
            f"{str(path)!r} does not hold a tensor of the shape {list(expected.shape)}.",
            "Dump the same stage, run on one sample.",
        ) from None
    if expected.ndim >= 3:
        last = readings[0].reshape(np.moveaxis(expected, 1, -1).shape)
        readings.append(np.moveaxis(last, -1, 1))
    best: Array = max(readings, key=lambda reading: sqnr(expected, reading))
    return best
