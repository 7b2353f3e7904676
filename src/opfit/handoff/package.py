"""The folder vendor/, and what the vendors' modules share in filling it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
from msgspec import Struct

from opfit.handoff.naming import has_plain_names, with_plain_names
from opfit.handoff.scripts import SH, Sh
from opfit.ir.graph import Array, Graph, Node
from opfit.ir.serialize import node_names
from opfit.partition.stages import Stage
from opfit.quantize.qdq.stage import QuantizedStage, save_quantized
from opfit.runtime.runner import Runner
from opfit.samples.images import ImageOptions
from opfit.session import RunError
from opfit.targets.legality import LegalityChecker

if TYPE_CHECKING:
    from opfit.quantize.driver import Quantized

Feeds: TypeAlias = Mapping[str, Array]
_MAX_SAMPLES, _BATCH = 128, 8


class Instructions(Struct, frozen=True):
    """What a vendor's `write` gives for the README. The commands run in vendor/."""

    text: str
    commands: Sequence[str] = ()
    warnings: Sequence[str] = ()
    """These also go on the first screen."""


@dataclass(frozen=True)
class Package:
    """Paths in its files and commands are relative, since the folder will move."""

    folder: Path
    stages: Sequence[Stage]
    files: Sequence[Path]
    checker: LegalityChecker
    quantized: Quantized | None
    calibration: Sequence[Feeds]
    reference: Feeds | None
    images: ImageOptions | None = None
    """How pictures become the model's one input, if it takes pictures."""
    name: str = ""
    """The variant or part, where a folder has several. `folder` is then vendor/NAME."""

    @property
    def root(self) -> str:
        """The way from here to the folder that holds the plan."""
        return "../.." if self.name else ".."

    @property
    def accelerated(self) -> list[int]:
        return [index for index, stage in enumerate(self.stages) if stage.device == "accelerator"]

    @property
    def on_host(self) -> set[Node]:
        return {node for stage in self.stages for node in stage.reasons}

    def stage(self, index: int) -> QuantizedStage:
        """An accelerator stage with plain names. It has no encodings if nothing was quantized."""
        if self.quantized:
            return with_plain_names(self.quantized.stages[index])
        return with_plain_names(QuantizedStage(self.stages[index].graph))

    def model(self, index: int, graph: Graph) -> str:
        """The path of a file that holds a stage: the one in stages/, where that will do."""
        if not self.quantized and has_plain_names(self.stages[index].graph):
            return f"{self.root}/stages/{self.files[index].name}"
        return self.save(f"stage-{index}/model.onnx", graph)

    def joined_model(self, graph: Graph, on_host: Collection[Node]) -> tuple[str, list[str]]:
        """The path of a file that holds all the stages, and the names of its host nodes."""
        named = with_plain_names(QuantizedStage(graph), tensors=False).graph
        names = node_names(named)
        listed = [names[new] for old, new in zip(graph.nodes, named.nodes) if old in on_host]
        is_written = named is self.stages[0].whole
        written = f"{self.root}/{self.name or 'model'}.onnx"
        return written if is_written else self.save("model.onnx", named), listed

    def save(self, name: str, graph: Graph) -> str:
        if self.name:  # Side by side, so that variants can share a file of weights.
            name = f"../{self.name}-{name.replace('/', '-')}"
        save_quantized(graph, self.path(name), self.checker.target)
        return name

    def path(self, name: str) -> Path:
        """Where to write a file."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_lines(self, name: str, lines: Sequence[str], newline: str = "\n") -> str:
        self.path(name).write_text("\n".join([*lines, ""]), encoding="utf-8", newline=newline)
        return name

    def write_script(self, name: str, commands: Sequence[str], shell: Sh = SH) -> str:
        return self.write_lines(name, [*shell.head, "", *commands], shell.newline)

    def write_json(self, name: str, content: Any) -> str:
        text = msgspec.json.encode(content, enc_hook=lambda scalar: scalar.item())
        return self.write_lines(name, [msgspec.json.format(text, indent=1).decode()])

    def stage_inputs(self, index: int, samples: Sequence[Feeds]) -> Iterator[list[Array]]:
        """What an accelerator stage gets for each sample, in the order of its inputs."""
        names = list(self.stages[index].graph.inputs)
        runner = Runner(self.stages[index].whole)
        for start in range(0, min(len(samples), _MAX_SAMPLES), _BATCH):
            try:
                batch = runner.run(self.files[:index], samples[start : start + _BATCH], names)
            except RunError:  # A host stage that onnxruntime cannot run: verification says so.
                return
            yield from ([*tensors.values()] for tensors in batch)


def command(*words: str) -> str:
    return SH.run(*words)
