"""The stage files, and the model that joins them."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opfit.errors import OpfitError
from opfit.graph.encode import lowest_opset
from opfit.graph.ir import Graph
from opfit.graph.save import Saver
from opfit.partition.stages import Stage

if TYPE_CHECKING:
    from opfit.targets.schema import Target

JOINED = "model.onnx"
_PROTOBUF_LIMIT = 2**31 - 2**24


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
    saver = Saver()
    for part, file in zip([*(stage.graph for stage in stages), graph], [*files, path / JOINED]):
        saver.save(part, file, lowest_opset(part, target.opset), target.ir_version)
    return files


def _require_one_file(graph: Graph, target: Target) -> None:
    size = sum(value.nbytes for value in graph.consumers if value.constant and not value.producer)
    if size >= _PROTOBUF_LIMIT:
        raise OpfitError(
            f"The accelerator stage has {size / 1e9:.1f} GB of weights, but {target.name} reads no "
            "external data, and an ONNX file holds 2 GB at most.",
            "Keep some layers on the host with --host, or choose another target.",
        )
