"""`evaluate`: the quantized stages of a folder against its float ones, on any data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opfit.api.generate import perplexity
from opfit.api.run import run
from opfit.errors import OpfitError
from opfit.evaluation.evaluator import basis_of, evaluator_for
from opfit.evaluation.measures import Tensors
from opfit.evaluation.outputs import is_measurable
from opfit.evaluation.padding import find_padding
from opfit.evaluation.task_report import measure_task, require_classifier
from opfit.folder.execution import Executor
from opfit.folder.plan import as_values, read_plan, samples_for_plan
from opfit.formats.onnx.load import load
from opfit.ir.builder import rebuild
from opfit.ir.graph import Array, Graph, Value
from opfit.progress import Progress, silent
from opfit.results.evaluation import Evaluation
from opfit.results.plan import Plan
from opfit.results.quantization import Pair
from opfit.results.verification import EXACT_DB
from opfit.samples.images import ImageOptions
from opfit.samples.labels import LabelsLike, read_labels
from opfit.samples.reader import SamplesLike


def evaluate(
    directory: str | os.PathLike[str],
    inputs: SamplesLike,
    labels: LabelsLike | None = None,
    *,
    images: ImageOptions | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """Each output's SQNR, and the task's own measure. A state is fed back through the samples."""
    folder = Path(directory)
    plan = read_plan(folder)
    if not any(stage.quantized for stage in plan.stages):
        raise OpfitError(
            f"{str(folder)!r} holds only float stages, so there is nothing to compare.",
            "Fit the model with --calibration, or with --precision fp16 or bf16.",
        )
    samples = samples_for_plan(plan, inputs, images, folder)
    known = read_labels(labels, samples)
    result = partial(Evaluation, 1, plan.target, plan.precision, len(samples))
    if plan.decoder:
        if known:
            raise OpfitError("A language model's labels are its text.", "Leave out --labels.")
        sides = (perplexity(folder, inputs, quantized=q, progress=progress) for q in (False, True))
        return result(perplexity=Pair(*sides))

    def outputs(quantized: bool) -> list[Tensors]:
        ran = run(
            folder, inputs, images=images, quantized=quantized, stream=True, progress=progress
        )
        columns = {name: y if ran.stacked else [y] for name, y in ran.items()}
        return _of_one_shape([dict(zip(columns, row)) for row in zip(*columns.values())], plan)

    references, graph = outputs(False), _whole_graph(folder, plan)
    feeds = _of_one_shape(samples, plan) if plan.variants else samples
    watched = _watched(graph, references, plan)
    padding = find_padding(graph, feeds, Executor(folder, plan, False).run)
    evaluator = evaluator_for(
        graph, watched, feeds, references, padding, bool(plan.states), basis_of(len(samples))
    )
    if known:
        require_classifier(evaluator.task, references[0], known)
    results = outputs(True)
    accuracies = evaluator.accuracies(results, -EXACT_DB)
    classes = known.classes.tolist() if known else None
    task = measure_task(evaluator.task, evaluator.runs(results), classes=classes)
    measured = {*(each.name for each in accuracies), *(task.outputs if task else ()), *plan.states}
    unmeasured = tuple(y.name for y in plan.outputs if y.name not in measured)
    return result(tuple(accuracies), task, task.perplexity if task else None, unmeasured)


def _whole_graph(folder: Path, plan: Plan) -> Graph:
    """Of the largest variant. It tells what kind of thing each output is."""
    program = plan.programs[-1]
    inputs = as_values(program.inputs)
    known = dict(inputs)
    for index in program.stages:
        stage = load(folder / plan.stages[index].file).graph
        same = {
            x: known[n] for n, x in stage.inputs.items() if n in known and known[n].dims == x.dims
        }
        known |= rebuild(stage, lambda *_: None, same).outputs
    return Graph(inputs, {y.name: known[y.name] for y in program.outputs})


def _watched(graph: Graph, references: Sequence[Tensors], plan: Plan) -> dict[str, Value]:
    """The outputs that are arrays of one shape. States show in the others, if there are any."""
    found: dict[str, Value] = {}
    for name, y in graph.outputs.items():
        arrays = [each[name] for each in references]
        if all(isinstance(x, np.ndarray) and x.shape == arrays[0].shape for x in arrays):
            value = y if y.dims == arrays[0].shape else Value(y.dtype, arrays[0].shape, name)
            found |= {name: value} if is_measurable(value) else {}
    return {name: y for name, y in found.items() if name not in plan.states} or found


def _of_one_shape(samples: Sequence[Mapping[str, Any]], plan: Plan) -> list[Tensors]:
    """Those of smaller variants, filled up with zeros to the shapes of the largest."""
    largest = plan.programs[-1]
    shapes = {x.name: x.shape for x in (*largest.inputs, *largest.outputs) if plan.variants}

    def filled(x: Array, shape: Sequence[Any] | None) -> Array:
        widths = [
            (0, n - size if type(n) is int else 0) for n, size in zip(shape or (), np.shape(x))
        ]
        return np.pad(x, widths) if widths and min(widths) >= (0, 0) else x

    return [{name: filled(x, shapes.get(name)) for name, x in each.items()} for each in samples]
