"""What a pass is, what it works with, and running a list of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from opfit.ir.graph import Graph, Node
from opfit.legalize.conversion_target import ConversionTarget
from opfit.legalize.lowering import Lowering
from opfit.legalize.trace import Trace
from opfit.legalize.transaction import Application
from opfit.results.explanation import Attempt
from opfit.results.fit import Exactness, PassRecord
from opfit.rewrites.base import Arithmetic, Phase, Rewrite
from opfit.targets.schemes import Scheme

if TYPE_CHECKING:
    from opfit.quantize.config import QuantizationConfig


@dataclass(frozen=True)
class Context:
    """All that decides what the passes do. A retry runs them with a changed copy."""

    target: ConversionTarget
    rewrites: Sequence[Rewrite]
    scheme: Scheme | None = None
    """How the device will round. None for float32."""
    quantization: QuantizationConfig | None = None
    approximate: bool = False
    skip: frozenset[str] = frozenset()
    host: Mapping[str, str] = field(default_factory=dict)
    """The user's nodes that must run on the host, by name, each with the reason."""
    relaxed_budget: bool = False
    explain: str | None = None

    @cached_property
    def arithmetic(self) -> Arithmetic:
        kind = self.scheme.activations.type if self.scheme else None
        largest = {None: 2**24, "float16": 2**11, "bfloat16": 2**8}.get(kind, 1)
        return Arithmetic(kind == "float16", largest)

    @cached_property
    def lowering(self) -> Lowering:
        searched = self.of_phase("canonicalize", "layout", "lower", "fallback")
        return Lowering(self.target, searched, self.arithmetic)

    def of_phase(self, *phases: Phase) -> list[Rewrite]:
        """The rewrites that are in use, approximate ones aside."""
        usable = [
            r for r in self.rewrites if r.name not in self.skip and r.exactness != "approximate"
        ]
        return [rewrite for phase in phases for rewrite in usable if rewrite.phase == phase]

    def is_pinned(self, node: Node) -> bool:
        return any(name in self.host for name in node.origin.nodes)

    def pinned(self, graph: Graph) -> set[Node]:
        return set(filter(self.is_pinned, graph.nodes)) if self.host else set()

    def with_host(self, more: Mapping[str, str]) -> Context:
        return replace(self, host={**more, **self.host}) if more else self


@dataclass(frozen=True, slots=True)
class PassResult:
    graph: Graph
    """The very graph that the pass was given, if it changed nothing."""
    host: Mapping[str, str] = field(default_factory=dict)
    """More nodes for the host."""
    applications: Sequence[Application] = ()
    went_over_budget: bool = False


class Pass(Struct, frozen=True):
    name: str
    summary: str
    exactness: Exactness
    condition: str | None
    run: Callable[[Graph, Context, Trace], PassResult]


def graph_pass(
    name: str, exactness: Exactness = "rounding", condition: str | None = None
) -> Callable[[Callable[[Graph, Context, Trace], PassResult]], Pass]:
    """Make a function a pass. The first line of its docstring is what users see."""

    def define(run: Any) -> Pass:
        summary = run.__doc__.partition("\n")[0]
        return Pass(name, summary, "conditional" if condition else exactness, condition, run)

    return define


class Step(Struct, frozen=True):
    """One pass as it ran."""

    run: Pass
    given: Graph
    result: PassResult
    seconds: float
    trace: Trace

    @property
    def attempts(self) -> Sequence[Attempt]:
        return self.trace.attempts

    @property
    def faults(self) -> Mapping[str, str]:
        return self.trace.faults

    @property
    def changed(self) -> bool:
        return self.result.graph is not self.given

    @property
    def record(self) -> PassRecord:
        return PassRecord(self.run.name, self.changed, self.seconds, len(self.result.graph.nodes))


class Build(Struct, frozen=True):
    """A graph, and the passes that led to it."""

    graph: Graph
    steps: tuple[Step, ...] = ()

    @property
    def host(self) -> dict[str, str]:
        return {name: why for step in self.steps for name, why in step.result.host.items()}

    @property
    def applications(self) -> list[Application]:
        return [each for step in self.steps for each in step.result.applications]

    def then(self, passes: Iterable[Pass], context: Context) -> Build:
        graph, steps = self.graph, list(self.steps)
        context = context.with_host(self.host)
        for each in passes:
            if each.name in context.skip or (
                each.exactness == "approximate" and not context.approximate
            ):
                continue
            trace, start = Trace(context.explain), time.perf_counter()
            result = each.run(graph, context, trace)
            if (result.graph.nodes, result.graph.outputs) == (graph.nodes, graph.outputs):
                result = replace(result, graph=graph)
            seconds = time.perf_counter() - start
            steps.append(Step(each, graph, result, seconds, trace))
            graph, context = result.graph, context.with_host(result.host)
        return Build(graph, tuple(steps))
