"""A decoder with a cache, as a prefill and a decode variant."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from opfit.analysis.work import macs
from opfit.api.blueprint import Blueprint
from opfit.api.loading import Pinning, load_pinned
from opfit.api.sizes import choices
from opfit.errors import OpfitError
from opfit.folder.plan import describe
from opfit.formats.onnx.load import Model
from opfit.formats.onnx.pins import require_static, switches
from opfit.formats.onnx.source import ModelLike
from opfit.ir.builder import rebuild
from opfit.ir.graph import Graph, Value
from opfit.pipeline.decoders import measured, recorded_steps, verified
from opfit.pipeline.parts import Part, Settings
from opfit.pipeline.sharing import Loan
from opfit.progress import Progress
from opfit.results.fit import FitResult
from opfit.results.plan import DECODE, PREFILL, PREPARE, Plan, PlanDecoder
from opfit.samples.reader import computed
from opfit.samples.sequences import (
    Sequences,
    Tokens,
    array_sequences,
    read_sequences,
    text_sequences,
)
from opfit.samples.splitting import LEAST_SAMPLES
from opfit.samples.text import Tokenizer, is_text
from opfit.specialize.decoder import Decoder, find_decoder
from opfit.specialize.positions import POSITION
from opfit.specialize.sizes import specialize
from opfit.specialize.step import Step, new_rows, static_step, with_last_logits

_PREFILL = 32
_DONOR = "calibration"
"""A prefill step with the logits of every token. Both delivered steps are made from it."""
_FEEDBACK_DB = 3.0
"""Calibration sees a float cache. One that the steps rounded themselves may double the noise."""


class _Opened(NamedTuple):
    model: Model
    decoder: Decoder
    context: int
    prefill: int


@dataclass(frozen=True, kw_only=True)
class _Language(Blueprint):
    decoder: Decoder
    driving: PlanDecoder
    others: Mapping[str, Value]
    """What the user gives beside the tokens."""
    held_out: Sequence[Tokens]
    """The first certifies this try."""

    def described(self, plan: Plan) -> Plan:
        decoder, graph = self.decoder, self.variants[-1].model.graph
        tokens, logits = graph.inputs[decoder.tokens], graph.outputs[decoder.logits]
        return structs.replace(
            plan,
            inputs=describe({decoder.tokens: Value(tokens.dtype, (1, None)), **self.others}),
            outputs=describe({decoder.logits: Value(logits.dtype, (1, None, logits.shape[-1]))}),
            decoder=self.driving,
        )

    def checked(self, result: FitResult, folder: Path, plan: Plan, settings: Settings) -> FitResult:
        text = next(iter(self.held_out), None)
        if settings.verify and not result.approximation:
            result = verified(result, self.model, self.decoder, folder, plan, text)
        if text and result.quantization and not result.failure:
            result = measured(result, folder, plan, text, settings)
        return result

    def retried(self, result: FitResult) -> Blueprint | None:
        report, (donor,) = result.quantization, self.donors
        if report is None or report.passed or len(self.held_out) < 2:
            return None
        shortfall = report.min_sqnr - min(output.sqnr for output in report.outputs)
        donor = replace(donor, margin=donor.margin + max(shortfall, 1) + 1)
        return replace(self, donors=[donor], held_out=self.held_out[1:])


def prefill_model(
    model: ModelLike, context: int | None, prefill: int | None, pinning: Pinning
) -> Model:
    """The variant that `check` looks at, with masks and positions as inputs from the host."""
    opened = _open(model, context, prefill, pinning)
    shown = _sequences(opened, pinning.get("inputs"), None)
    step = _step(opened, opened.prefill, _inputs(opened, model, pinning, shown.held_out)[0])
    graph = _part(PREFILL, opened, step).model.graph
    nodes = (node for node in graph.nodes if node.name not in step.host)
    read = (
        x for node in nodes for x in node.operands if x.producer and x.producer.name in step.host
    )
    twins = {x: x.twin(graph.names[x]) for x in read}
    inputs = {name: x for name, x in graph.inputs.items() if name != POSITION}
    cut = Graph(inputs | {twin.name: x for x, twin in twins.items()}, graph.outputs, graph.domains)
    return _derived(opened, rebuild(cut, lambda *_: None, dict(twins)))


def language(
    model: ModelLike,
    context: int | None,
    prefill: int | None,
    pinning: Pinning,
    calibration: Any,
    tokenizer: Tokenizer | None,
    progress: Progress,
) -> Blueprint:
    opened = _open(model, context, prefill, pinning)
    given = pinning.get("inputs") if calibration is None else calibration
    sequences = _sequences(opened, given, tokenizer)
    fed, prepare = _inputs(opened, model, pinning, sequences.held_out)
    decoder, lengths = opened.decoder, {PREFILL: opened.prefill, DECODE: 1}
    steps = {name: _step(opened, n, fed) for name, n in lengths.items() if n > 1 or name == DECODE}
    caches, stops = tuple(map(new_rows, decoder.caches)), _stop_tokens(opened.model, tokenizer)
    driving = PlanDecoder(decoder.tokens, POSITION, decoder.logits, opened.context, caches, stops)
    parts = [_part(name, opened, step) for name, step in steps.items()]
    first = [Part(PREPARE, _derived(opened, prepare), is_inner=True)] if prepare else []
    widest = next(iter(steps.values()))
    donor = replace(parts[0], name=_DONOR, model=_derived(opened, widest.graph), loan=None)
    if calibration is not None:
        steps_given = sum(max(len(x.tokens) // opened.prefill, 1) for x in sequences.calibration)
        if steps_given < LEAST_SAMPLES:
            raise OpfitError(
                f"The samples fill only {steps_given} steps of {opened.prefill} tokens, once some "
                f"are held out, and it takes {LEAST_SAMPLES}.",
                "Give --calibration a few thousand tokens, like those that the model will see.",
            )
        record = recorded_steps(widest.graph, prepare, driving, sequences.calibration, progress)
        donor = replace(donor, calibration=record(widest.graph), margin=_FEEDBACK_DB)
        parts = [replace(part, calibration=record(part.model.graph)) for part in parts]
        others = computed(lambda i: sequences.calibration[i].others, len(sequences.calibration))
        first = [replace(part, calibration=others) for part in first]
    asked = {name: x for name, x in fed.items() if name not in decoder.prepared}
    return _Language(
        opened.model,
        [*first, *parts],
        [donor],
        decoder=decoder,
        driving=driving,
        others={**asked, **(prepare.inputs if prepare else {})},
        held_out=sequences.held_out,
    )


def _open(model: ModelLike, context: int | None, prefill: int | None, pinning: Pinning) -> _Opened:
    if context is None:
        raise OpfitError("--prefill needs the length of the cache.", "Add --context N.")
    if len(choices(pinning)) > 1:
        raise OpfitError("--context makes its own variants.", "Give each dimension one size.")
    loaded = _load(model, pinning, {})
    pinned = (name for name in loaded.pinned_values if "cache" in name)
    switch = next(iter(switches(loaded.graph)), None) or next(pinned, None)
    loaded = _load(model, pinning, {switch: True}) if switch else loaded
    decoder = find_decoder(loaded.graph, switch)
    fixed = decoder.fixed_length
    if fixed not in (None, 1) or (fixed and prefill not in (None, fixed)):
        raise OpfitError(
            f"Input {decoder.tokens!r} is fixed at a length of {fixed}.",
            "Leave out --prefill." if fixed == 1 else "Leave its length open, and use --prefill.",
        )
    prefill = (fixed or min(_PREFILL, context // 2)) if prefill is None else prefill
    if not 0 < prefill <= context - 2:
        raise OpfitError(
            f"A context of {context} has no room for prefill steps of {prefill}.",
            "Give a --prefill from 1 up, and a --context that is at least 2 more.",
        )
    return _Opened(loaded, decoder, context, prefill)


def _load(model: ModelLike, pinning: Pinning, values: Mapping[str, bool]) -> Model:
    """The samples must not pin the lengths."""
    given: Pinning = {**pinning, "values": {**(pinning.get("values") or {}), **values}}
    given["inputs"] = None
    return load_pinned(model, **given)


def _sequences(opened: _Opened, given: Any, tokenizer: Tokenizer | None) -> Sequences:
    decoder, inputs = opened.decoder, opened.decoder.graph.inputs
    if given is None:
        return Sequences([], [])
    if tokenizer and is_text(given):
        if asked := _asked(decoder):
            raise OpfitError(
                f"Text does not say what to feed input {asked[0]!r}.",
                f"Give .npz samples with that and {decoder.tokens!r}.",
            )
        return text_sequences(given, tokenizer, opened.prefill, opened.context)
    declared = {name: inputs[name] for name in (decoder.tokens, *_asked(decoder))}
    samples = read_sequences(given, declared, decoder.tokens)
    return array_sequences(samples, decoder.tokens, opened.context)


def _asked(decoder: Decoder) -> list[str]:
    """The inputs beside the tokens that the user has to give."""
    own = {decoder.tokens, *decoder.counted, *decoder.prepared, *(c.input for c in decoder.caches)}
    needed = decoder.graph.inputs if decoder.prepared else decoder.others
    return [name for name in needed if name not in own]


def _inputs(
    opened: _Opened, model: ModelLike, pinning: Pinning, shown: Sequence[Tokens]
) -> tuple[dict[str, Value], Graph | None]:
    """The other inputs of a step, and the graph that prepares some of them, if there is one."""
    decoder, given = opened.decoder, {}
    for name in _asked(decoder):
        x = decoder.graph.inputs[name]
        dims = shown[0].others[name].shape if shown else x.dims
        given[name] = Value(
            x.dtype, dims and [dims[0] if type(dims[0]) is int else 1, *dims[1:]], name
        )
    require_static(given)
    if not decoder.prepared or not decoder.switch:
        return given, None
    first = _load(model, pinning, {decoder.switch: False}).graph
    first = first.with_outputs({name: first.outputs[y] for name, y in decoder.prepared.items()})
    sized = given | {decoder.tokens: Value(first.inputs[decoder.tokens].dtype, (1, 1))}
    known = specialize(first.nodes, {first.inputs[name]: x for name, x in sized.items()})
    prepare = Graph(
        given, {name: known.get(y, y) for name, y in first.outputs.items()}, first.domains
    )
    made = {name: y.twin(name) for name, y in prepare.outputs.items()}
    return {name: (given | made)[name] for name in decoder.others}, prepare


def _step(opened: _Opened, length: int, others: Mapping[str, Value]) -> Step:
    return static_step(opened.decoder, length, opened.context, others)


def _part(name: str, opened: _Opened, step: Step) -> Part:
    caches = {new_rows(cache).output: cache.input for cache in opened.decoder.caches}
    graph = with_last_logits(step.graph, opened.decoder.logits)
    head = (node for node in set(step.graph.nodes) - set(graph.nodes) if macs(node))
    rows = {node.name: graph.inputs[opened.decoder.tokens].size for node in head}
    loan = Loan(_DONOR, step.counted, rows)
    return Part(name, _derived(opened, graph), caches=caches, host=step.host, loan=loan)


def _derived(opened: _Opened, graph: Graph) -> Model:
    return structs.replace(opened.model, graph=graph, is_derived=True)


def _stop_tokens(model: Model, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """As the exporter wrote them beside the model, or else as the tokenizer names them."""
    for name in ("generation_config.json", "config.json") if model.source.path else ():
        with suppress(OSError, ValueError, LookupError, TypeError):
            assert model.source.path
            given = json.loads(model.source.path.with_name(name).read_bytes())["eos_token_id"]
            return tuple(map(int, given if isinstance(given, list) else [given]))
    return tokenizer.stop_tokens if tokenizer else ()
