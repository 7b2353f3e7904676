"""The stage files, and the model that joins them."""

from __future__ import annotations

import shutil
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

JOINED = "model.onnx"


def stage_file(index: int, stage: Stage) -> str:
    """A stage's path within the folder."""
    return f"stages/{index}-{stage.device}.onnx"


def write_stages(path: Path, graph: Graph, stages: Sequence[Stage], target: Target) -> list[Path]:
    """Write stages/ and the joined model. Gives the files of the stages, in order."""
    if not target.external_data:
        for stage in stages:
            if stage.device == "accelerator":
                _require_one_file(stage.graph, target)
    shutil.rmtree(path / "stages", ignore_errors=True)  # An attempt that failed verification.
    (path / "stages").mkdir()
    files = [path / stage_file(index, stage) for index, stage in enumerate(stages)]
    parts = zip([*(stage.graph for stage in stages), graph], [*files, path / JOINED])
    save_all((g, file, lowest_opset(g, target.opset), target.ir_version) for g, file in parts)
    return files


def _require_one_file(graph: Graph, target: Target) -> None:
    size = sum(value.nbytes for value in graph.consumers if value.constant and not value.producer)
    if size >= PROTOBUF_LIMIT:
        raise OpfitError(
            f"The accelerator stage has {size / 1e9:.1f} GB of weights, but {target.name} reads no "
            "external data, and an ONNX file holds 2 GB at most.",
            "Keep some layers on the host with --host, or choose another target.",
        )
