"""A variant made from another's compiled stages, so that both have the same weights and scales."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from opfit.errors import OpfitError
from opfit.folder.writer import write_stages
from opfit.ir.graph import Graph, Value
from opfit.ir.shape_inference import ShapeError
from opfit.partition.stages import Stage
from opfit.pipeline.driver import Compiled, Job, verified
from opfit.pipeline.pass_manager import Build, Context
from opfit.pipeline.placement import PartitionedGraph
from opfit.specialize.resize import Resizer, changed_sizes

if TYPE_CHECKING:
    from opfit.quantize.driver import Quantized
    from opfit.quantize.qdq.stage import QuantizedStage


class Loan(NamedTuple):
    """Which part a variant is made from, and how it departs from that one beyond its sizes."""

    donor: str
    remade: Mapping[str, Value] = {}
    """By name, tensors of the first host stage that it computes by nodes of its own."""
    last_rows: Mapping[str, int] = {}
    """The layers that get only the last of so many rows, by name."""


class Unlike(Exception):
    """The donor's stages do not serve at this size. The message says why."""


def compile_like(job: Job, context: Context, donor: Compiled, loan: Loan) -> Compiled:
    """Raises `Unlike`. The job needs a verifier: nothing else shows that resizing is right."""
    assert job.folder and job.verifier
    if any(step.changed and step.run.exactness == "approximate" for step in donor.build.steps):
        raise Unlike("approximate rewrites were applied")
    try:
        placed, twins = _resized(donor, job.model.graph, loan)
        verifier = job.verifier.result()
    except ShapeError as error:
        raise Unlike(str(error)) from None
    except OpfitError as error:  # It comes up again on its own, unless verification is off.
        raise Unlike(error.cause.rstrip(".")) from None
    target = context.target.checker.target
    files = write_stages(job.folder, placed.graph, placed.stages, target, job.part)
    build = Build(placed.graph, donor.build.steps)
    compiled = Compiled(context, build, placed, files, blamed=donor.blamed)
    job.progress("Verifying", 0, 0)
    compiled = verified(compiled, verifier)
    if why := compiled.refused_as_written or (
        compiled.verification and compiled.verification.failure
    ):
        raise Unlike(why.rstrip("."))
    if donor.quantized:
        compiled = replace(compiled, quantized=_written(compiled, donor.quantized, twins))
    elif job.unquantized:
        from opfit.pipeline.accuracy import with_accuracy  # Late: it brings in the quantizer.

        compiled = with_accuracy(job, compiled, verifier)
    if compiled.accuracy and not compiled.accuracy.passed:
        raise Unlike("it would miss the accuracy floor")
    return compiled


def _written(compiled: Compiled, donor: Quantized, twins: dict[int, QuantizedStage]) -> Quantized:
    from opfit.quantize.driver import measure
    from opfit.quantize.qdq.stage import save_quantized

    config, report = compiled.context.quantization, donor.report
    assert config
    files = {index: compiled.files[index].with_suffix(".q.onnx") for index in twins}
    for index, stage in twins.items():
        save_quantized(stage.with_rounding()[0], files[index], config.checker.target)
    if not config.caches:  # Steps with a cache are measured together, once all are written.
        own = measure(compiled.placed.stages, compiled.files, files, config)
        kept = ("layers", "raised", "weights_8bit_share", "activations_8bit_share")
        report = structs.replace(own, **{name: getattr(report, name) for name in kept})
    return replace(donor, report=report, files=files, stages=twins)


def _resized(
    donor: Compiled, model: Graph, loan: Loan
) -> tuple[PartitionedGraph, dict[int, QuantizedStage]]:
    old, sizes = donor.placed.graph, changed_sizes(donor.build.steps[0].given, model)
    given = {x: model.inputs[name] for name, x in old.inputs.items()}
    given |= {x: loan.remade[x.name] for x in old.consumers if x.name in loan.remade}
    resizer = Resizer(sizes, loan.last_rows)
    graph = resizer.resized(old, given)
    if [y.dims for y in graph.outputs.values()] != [
        model.outputs[name].dims for name in graph.outputs
    ]:
        raise ShapeError("the outputs come out in other shapes")
    placed = _placed(donor.placed, graph, resizer)
    twins = {}
    for index, stage in donor.quantized.stages.items() if donor.quantized else ():
        inner, borders = Resizer(sizes, loan.last_rows), donor.placed.stages[index].graph.inputs
        for name, x in stage.graph.inputs.items():
            inner.give(x, resizer.values[borders[name]].twin(name), resizer.factors[borders[name]])
        twins[index] = _with_encodings(stage, inner.resized(stage.graph, {}), inner)
    return placed, twins


def _placed(donor: PartitionedGraph, graph: Graph, resizer: Resizer) -> PartitionedGraph:
    """Cut where the donor is cut. New nodes join their reader, or else the first stage."""
    values, copies = resizer.values, resizer.nodes
    homes = {copies[n]: i for i, s in enumerate(donor.stages) for n in s.nodes if n in copies}
    homes |= {cut: homes[reader] for reader, cut in resizer.slices.items()}
    reasons = {copies[node]: why for node, why in donor.reasons.items() if node in copies}
    own = [node for node in graph.nodes if node not in homes and not node.y.constant]
    reasons |= dict.fromkeys(own, next(iter(donor.reasons.values()), ""))
    stages = []
    for index, old in enumerate(donor.stages):
        weights = {node for node in old.nodes if node.y.constant}
        nodes = [
            n for n in graph.nodes if n in weights or homes.get(n, 0 if n in own else None) == index
        ]
        stages.append(
            Stage(
                old.device,
                graph,
                nodes,
                dict.fromkeys(values[x] for x in old.inputs),
                dict.fromkeys(values[y] for y in old.outputs),
                {name: values.get(y, y) for name, y in old.aliases.items()},
                dict.fromkeys(nodes if old.device == "host" else (), "refused"),
            )
        )
        if stages[-1].graph.outputs.keys() != old.graph.outputs.keys():
            raise ShapeError("the tensors between the stages have other names")
    return PartitionedGraph(graph, stages, reasons)


def _with_encodings(stage: QuantizedStage, graph: Graph, resizer: Resizer) -> QuantizedStage:
    values, copies = resizer.values, resizer.nodes
    encodings = {values.get(x, x): each for x, each in stage.encodings.items()}
    precisions = {copies.get(node, node): name for node, name in stage.precisions.items()}
    conversions = {}
    for (node, x), each in stage.conversions.items():
        conversions[copies[node], copies[node].inputs[node.inputs.index(x)] or x] = each
    for reader, cut in resizer.slices.items():
        precisions[cut] = precisions[cut.x.producer or reader]
        encodings |= {cut.y: encodings[cut.x]} if cut.x in encodings else {}
    return replace(
        stage, graph=graph, encodings=encodings, conversions=conversions, precisions=precisions
    )
