"""The stage files, and the model that joins them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opfit.errors import OpfitError
from opfit.formats.onnx.save import PROTOBUF_LIMIT, save_all
from opfit.ir.graph import Graph
from opfit.ir.serialize import lowest_opset
from opfit.partition.stages import Stage

if TYPE_CHECKING:
    from opfit.targets.schema import Target

STAGES = "stages"


def joined_file(part: str) -> str:
    return f"{part or 'model'}.onnx"


def write_stages(
    path: Path, graph: Graph, stages: Sequence[Stage], target: Target, part: str = ""
) -> list[Path]:
    """Write the stages and the joined model. Gives the files of the stages, in order.

    `part` starts their names, where the folder has several variants or parts.
    """
    if not target.external_data:
        for stage in stages:
            if stage.device == "accelerator":
                _require_one_file(stage.graph, target)
    remove_stages(path, part)  # An attempt that failed verification.
    (path / STAGES).mkdir(exist_ok=True)
    names = (f"{_prefix(part)}{index}-{stage.device}.onnx" for index, stage in enumerate(stages))
    files = [path / STAGES / name for name in names]
    parts = zip([*(stage.graph for stage in stages), graph], [*files, path / joined_file(part)])
    *models, joined = ((g, f, lowest_opset(g, target.opset), target.ir_version) for g, f in parts)
    save_all(models, joined)
    return files


def remove_stages(path: Path, part: str) -> None:
    own = re.compile(rf"{re.escape(_prefix(part))}\d+-(host|accelerator)\..*")
    for file in list((path / STAGES).glob("*")):
        if own.fullmatch(file.name):
            file.unlink()
    for file in list(path.glob(f"{joined_file(part)}*")):
        file.unlink()


def _prefix(part: str) -> str:
    return f"{part}-" if part else ""


def _require_one_file(graph: Graph, target: Target) -> None:
    size = sum(value.nbytes for value in graph.consumers if value.constant and not value.producer)
    if size >= PROTOBUF_LIMIT:
        raise OpfitError(
            f"The accelerator stage has {size / 1e9:.1f} GB of weights, but {target.name} reads no "
            "external data, and an ONNX file holds 2 GB at most.",
            "Keep some layers on the host with --host, or choose another target.",
        )
