"""Writing the examples, each as a folder that `opfit run` takes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from opfit.examples.models import Recipe, build, recipe_for
from opfit.folder import plan
from opfit.folder.staging import staged
from opfit.ir.graph import Array, Namer
from opfit.ir.types import type_name
from opfit.results.plan import FORMAT, Plan, PlanStage, PlanTensor
from opfit.samples.writing import write_npz
from opfit.session import Session
from opfit.targets.catalog import TargetLike, load_target
from opfit.targets.schema import Target

_MODEL = "model.onnx"
_INTRODUCTION = """\
# Operator examples for {name}

Each folder holds model.onnx, inputs.npz and the outputs.npz that onnxruntime gives for them.
Put a model through the vendor's compiler to confirm opfit's table, or run it here:

    opfit run FOLDER --inputs FOLDER/inputs.npz

An operator with no ONNX twin is composed from standard ones. That shows what it computes, but the
vendor's importer may not join the parts again.

| operator | ONNX nodes | note |
|---|---|---|
"""


def write_examples(target: TargetLike, directory: str | os.PathLike[str]) -> list[Path]:
    """Write a folder for each operator on the vendor's page, and an index. Returns the models."""
    target, unique = load_target(target), Namer()
    models, index = [], _INTRODUCTION.format(name=target.name)
    with staged(directory) as staging:
        for key in (key for key, operator in target.ops.items() if operator.listed):
            name = unique(re.sub(r"[^A-Za-z0-9_-]", "_", target.prefix + key)[:64] or "_")
            recipe, folder, ops = recipe_for(target, key), staging.path / name, ""
            folder.mkdir()
            if recipe.note:
                (folder / "README.md").write_text(f"{recipe.note}\n", encoding="utf-8")
            if recipe.graph:
                ops = ", ".join(_write(recipe, target, folder))
                models.append(Path(directory, name, _MODEL))
            index += f"| {name} | {ops} | {recipe.note} |\n"
        (staging.path / "README.md").write_text(index, encoding="utf-8")
        staging.commit()
    return models


def _write(recipe: Recipe, target: Target, folder: Path) -> list[str]:
    """Returns the ONNX operators that the model uses."""
    model, feeds = build(recipe, target)
    (folder / _MODEL).write_bytes(model.SerializeToString())
    outputs = Session(folder / _MODEL).run(feeds)
    write_npz(folder / "inputs.npz", feeds)
    write_npz(folder / "outputs.npz", outputs)
    takes, gives = _describe(feeds), _describe(outputs)
    stage = PlanStage(_MODEL, "accelerator", takes, gives)
    whole = Plan(FORMAT, target.name, target.default_precision, takes, gives, {}, (stage,))
    (folder / plan.NAME).write_bytes(msgspec.json.format(msgspec.json.encode(whole)) + b"\n")
    return list(dict.fromkeys(node.op_type for node in model.graph.node))


def _describe(tensors: Mapping[str, Array]) -> tuple[PlanTensor, ...]:
    return tuple(PlanTensor(name, type_name(x.dtype), x.shape) for name, x in tensors.items())
