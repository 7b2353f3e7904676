"""Running the stages of a folder that `fit` wrote."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opfit.errors import OpfitError
from opfit.folder.decoding import Decoding
from opfit.folder.execution import Executor
from opfit.folder.plan import read_plan, samples_for_plan
from opfit.ir.graph import Array
from opfit.progress import Progress, silent
from opfit.results.plan import Plan
from opfit.results.run import RunResult
from opfit.samples.arrays import UNNAMED, open_arrays
from opfit.samples.images import ImageOptions
from opfit.samples.reader import Samples, SamplesLike
from opfit.samples.writing import write_npz
from opfit.verify.outputs import as_array


def run(
    directory: str | os.PathLike[str],
    inputs: SamplesLike,
    output: str | os.PathLike[str] | None = None,
    *,
    images: ImageOptions | None = None,
    quantized: bool = True,
    stream: bool = False,
    progress: Progress = silent,
) -> RunResult:
    """Run the plan in onnxruntime, and save the outputs as an .npz file if `output` names one.

    A stage's quantized twin runs in its place, unless `quantized` is false. Images are read with
    the options of the fit, unless `images` gives others. A state is fed back from one sample to the
    next, unless the sample brings its own; with `stream`, even then.
    """
    folder = Path(directory)
    plan = read_plan(folder)
    samples = samples_for_plan(plan, inputs, images, folder)
    if output is not None:
        _require_free(Path(output), samples, plan, folder)
    executor = Executor(folder, plan, quantized)
    results: dict[str, list[Any]] = {tensor.name: [] for tensor in plan.outputs}
    starts = () if stream and len(samples.starts) == len(samples) else samples.starts
    carried, fed_back = dict[str, Array](), 0
    for index, sample in enumerate(samples):
        progress("Running", index, len(samples))
        if carried and index not in starts:
            sample.update(carried)
            fed_back += 1
        found = _outputs(executor, sample, f"sample {index}")
        carried = {name: found[state] for state, name in plan.states.items()}
        for name, collected in results.items():
            collected.append(found[name])
    outputs = {name: _stack(all_) if samples.stacked else all_[0] for name, all_ in results.items()}
    if output is not None:
        _save(Path(output), outputs)
    return RunResult(
        outputs=outputs,
        samples=len(samples),
        stacked=samples.stacked,
        target=plan.target,
        precision=plan.precision,
        files=executor.files,
        quantized=executor.is_quantized,
        fed_back=fed_back,
    )


def _outputs(executor: Executor, sample: Mapping[str, Array], what: str) -> Mapping[str, Any]:
    if (decoder := executor.plan.decoder) is None:
        return executor.run(sample, what)
    logits = Decoding(executor, sample).score(sample[decoder.tokens][0].tolist())
    return {decoder.logits: np.stack(list(logits))[np.newaxis]}


def _stack(values: Sequence[Any]) -> Array | list[Any]:
    is_regular = all(isinstance(v, np.ndarray) and v.shape == values[0].shape for v in values)
    return np.stack(values) if is_regular else list(values)


def _require_free(output: Path, samples: Samples, plan: Plan, folder: Path) -> None:
    """Only an earlier result may be replaced: never a sample, a model or a file of the fit."""
    if not output.exists():
        return
    if any(map(output.samefile, samples.files)):
        problem = "holds the inputs"
    elif output.is_dir() or output.suffix != ".npz":
        problem = "exists, and is no .npz"
    elif output.resolve().is_relative_to(folder.resolve() / "vendor"):
        problem = "is one of the files for the vendor's tools"
    elif _holds_samples(output, plan):
        problem = "holds samples"
    else:
        return
    raise OpfitError(f"{str(output)!r} {problem}.", "Name another file with -o.")


def _holds_samples(path: Path, plan: Plan) -> bool:
    inputs = {tensor.name for tensor in plan.inputs} - {tensor.name for tensor in plan.outputs}
    try:
        return not open_arrays(path).keys().isdisjoint({UNNAMED, *inputs})
    except OpfitError:  # A damaged file is nobody's samples.
        return False


def _save(path: Path, outputs: Mapping[str, Any]) -> None:
    """The file appears whole or not at all. The entries of a list are NAME/0, NAME/1 and so on."""
    arrays: dict[str, Array] = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            arrays |= {f"{name}/{index}": as_array(item) for index, item in enumerate(value)}
        else:
            arrays[name] = as_array(value)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".opfit-", dir=path.parent) as folder:
            write_npz(written := Path(folder, "outputs.npz"), arrays)
            written.replace(path)
    except OSError as error:
        raise OpfitError(
            f"Cannot write {str(path)!r}: {error.strerror}.", "Name another file with -o."
        ) from None
