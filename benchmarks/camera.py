"""What `--input-format uint8-nhwc` leaves in front of the first layer, as a Markdown table.

    python benchmarks/camera.py FOLDER [-m MODEL]... [-t TARGET]...

Each model with a colour image for its one input is given ImageNet's mean and scale, in BGR order.
It is fitted with the option, and again as a file that spells the same steps out.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from cases import Case, cases

import opfit
from opfit.analysis.work import macs
from opfit.api.loading import load_pinned
from opfit.formats.onnx.load import load
from opfit.formats.onnx.save import save
from opfit.ir.graph import nodes_between
from opfit.ir.serialize import lowest_opset
from opfit.results.fit import FitResult

TARGETS = ("synap", "snpe-htp", "spacemit")
IMAGES = opfit.ImageOptions(
    mean=(103.53, 116.28, 123.675), scale=(1 / 57.375, 1 / 57.12, 1 / 58.395), channels="bgr"
)


def outcome(result: FitResult, float_bytes: int) -> tuple[str, ...]:
    """The first stage's device, its share of the bytes, and what it does before its first layer."""
    if result.failure:
        return result.failure, "", ""
    first, graph = (
        result.after.placement.stages[0],
        load(min(Path(result.directory).glob("stages/*.onnx"))).graph,
    )
    layer = next((node for node in graph.nodes if macs(node)), graph.nodes[-1])
    before = ", ".join(node.op for node in nodes_between((), [layer.x]))
    return first.device, f"{first.input_bytes / float_bytes:.2f}", before


def row(case: Case, targets: list[str], scratch: Path) -> list[str]:
    [x] = load_pinned(case.model, shapes=case.shapes).graph.inputs.values()
    options = {"shapes": case.shapes, "images": IMAGES, "input_format": "uint8-nhwc"}
    graph = load_pinned(case.model, **options).graph
    save(graph, spelled := scratch / "spelled.onnx", lowest_opset(graph))
    outcomes, ratios = set(), []
    for target in targets:
        for model, given in ((case.model, options), (spelled, {})):
            result = opfit.fit(model, target, scratch / "out", **given)
            outcomes.add(outcome(result, x.nbytes))
            ratios.append(result.verification.sqnr)
    columns = ("; ".join(sorted(set(column))) for column in zip(*outcomes))
    return [case.name, *columns, f"{min(ratios):.0f} dB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-m", "--model", action="append", default=[])
    parser.add_argument("-t", "--target", action="append")
    options = parser.parse_args()
    print(
        "| model | first stage | input bytes, of float's | before the first layer | worst output |"
    )
    print("|---|---|---|---|---|")
    for case in cases(options.folder, options.model):
        if [(len(shape), shape[1:2]) for shape in map(list, case.shapes.values())] == [(4, [3])]:
            with tempfile.TemporaryDirectory() as scratch:
                cells = row(case, options.target or list(TARGETS), Path(scratch))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
