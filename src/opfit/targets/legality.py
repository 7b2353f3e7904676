"""A target's verdict on a node, with every rule that the node breaks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx

from opfit.errors import OpfitError, suggest
from opfit.ir.graph import Node
from opfit.ir.schemas import schema
from opfit.ir.types import type_name
from opfit.results.placement import Verdict
from opfit.targets.checks import NOT_PINNED, Check, Condition, Violation
from opfit.targets.properties import PROPERTIES
from opfit.targets.properties.arithmetic import training
from opfit.targets.properties.quantization import stored_type
from opfit.targets.properties.reading import Reader
from opfit.targets.properties.tensors import INDEX_OUTPUTS, operator, typed_inputs, types
from opfit.targets.schema import PAGE, Rule, Target, worst
from opfit.targets.support import support
from opfit.targets.vocabulary import PRECISION
from opfit.targets.wording import conditions, either

__all__ = ["Assessment", "LegalityChecker", "Violation"]

_REFUSED = ("wrong", "unsupported")
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_DYNAMIC_QUANTIZATION = (
    "ConvInteger",
    "DynamicQuantizeLinear",
    "MatMulInteger",
    "com.microsoft::DynamicQuantizeLSTM",
    "com.microsoft::DynamicQuantizeMatMul",
    "com.microsoft::MatMulIntegerToFloat",
)
_QUANTIZE_STATICALLY = (
    "The model is dynamically quantized. Start from its float version and quantize statically, "
    "with `opfit fit --calibration`."
)


@dataclass(frozen=True, slots=True)
class Assessment:
    verdict: Verdict = "ok"
    violations: tuple[Violation, ...] = ()
    notes: tuple[str, ...] = ()
    vendor_op: str | None = None
    engine: str | None = None
    output_types: Mapping[int, str] = field(default_factory=dict)
    """The device's type for the outputs, by position, where it is not ONNX's."""
    translated: bool = False
    """The importer takes the node, though the vendor's page does not list it."""
    slowdown: float = 1.0
    """The cost of its engine, relative to the fastest."""

    @property
    def leave(self) -> bool:
        """Whether its only breaches are ones to report and not to rewrite."""
        return bool(self.violations) and all(violation.leave for violation in self.violations)


_FREE = Assessment()


class LegalityChecker:
    """Judges nodes for one target and precision. `deny` names operators to treat as unsupported."""

    def __init__(
        self, target: Target, precision: str | None = None, deny: Iterable[str] = ()
    ) -> None:
        self.target = target
        self.precision = _precision(target, precision)
        self._denied = frozenset(name for given in deny for name in _denied(target, given))
        self._page = str(target.sources[PAGE])
        self._precision_of = {
            element: name
            for name in sorted(target.precisions, key=lambda name: name == self.precision)
            for element in target.precisions[name].reads
        }
        self._rows: dict[tuple[str, str, bool], _Row] = {}
        self._by_idiom = {name: key for key, op in target.ops.items() for name in op.idioms}
        self._by_op: dict[str, list[str]] = {}
        for key in sorted(target.ops, key=lambda key: not target.ops[key].when):
            for name in target.onnx_names(key):
                self._by_op.setdefault(name, []).append(key)

    def assess(self, node: Node) -> Assessment:
        if node.op == "Identity" or (node.op == "Dropout" and not training(node)):
            return _FREE
        op = operator(node)
        if op in self._denied or node.op in self._denied:
            return _denial(op)
        element = _element_type(node)
        setting = self._precision_of.get(element, self.precision), element == "bool"
        alone = self._alone(node, op, setting)
        key = self._by_idiom.get(node.idiom or "")
        if key is None or key in self._denied:
            return alone
        joined = self._row(key, setting).assess(node)
        return min(joined, alone, key=lambda found: found.verdict in _REFUSED)

    def _alone(self, node: Node, op: str, setting: tuple[str, bool]) -> Assessment:
        """The node as itself, whatever idiom it is part of."""
        keys = self._by_op.get(op, ())
        for key in keys:
            row = self._row(key, setting)
            if (matches := row.when.holds(node)) is False:
                continue
            if key in self._denied:
                return _denial(self.target.prefix + key)
            extra = [] if matches else [self._unmatched(op, [key], "unknown")]
            return row.assess(node, [*extra, *self._in_subgraphs(node)])
        if keys:
            return Assessment("unsupported", (self._unmatched(op, keys, "unsupported"),))
        kind = "A custom operator" if schema(node.op) is None else "The operator"
        rule = f"{kind} must be in the vendor's table."
        violation = Violation(rule, op, "unsupported", self._page, "documented")
        notes = (_QUANTIZE_STATICALLY,) if op in _DYNAMIC_QUANTIZATION else ()
        return Assessment("unsupported", (violation,), notes)

    def _unmatched(self, op: str, keys: Iterable[str], verdict: Verdict) -> Violation:
        cases = ", or when ".join(conditions(self.target.ops[key].when) for key in keys)
        seen = NOT_PINNED if verdict == "unknown" else "another case"
        return Violation(f"{op} is taken when {cases}.", seen, verdict, self._page, "documented")

    def _in_subgraphs(self, node: Node) -> list[Violation]:
        inner = (each for body in node.bodies for each in body.graph.nodes)
        if refused := sorted({n.op for n in inner if self.assess(n).verdict in _REFUSED}):
            rule = "Every node of its subgraphs must be supported."
            return [Violation(rule, ", ".join(refused), "unsupported", self._page, "inferred")]
        return []

    def _row(self, key: str, setting: tuple[str, bool]) -> _Row:
        row = self._rows.get((key, *setting))
        if row is None:
            row = self._rows[key, *setting] = _Row(self.target, key, *setting)
        return row


class _Row:
    """One of the vendor's operators in one precision, with its rules made ready."""

    def __init__(self, target: Target, key: str, precision: str, boolean: bool) -> None:
        self._target, self._operator, self._name = target, target.ops[key], target.prefix + key
        float_type = target.precisions[precision].float_type
        readers: dict[str, Reader] = PROPERTIES | {
            PRECISION: lambda _: precision,
            "version": self._version,
            "types": lambda node: tuple(float_type if t == "float" else t for t in types(node)),
        }
        rules = target.rules_of(key)
        if allowed := target.types_of(key):
            rules.append(Rule(property="types", one_of=allowed))
        self.when = Condition(self._operator.when, readers)
        self._checks = [Check(rule, target, readers) for rule in rules]
        self._defects = [(Condition(d.when, readers), d.text) for d in self._operator.defects]
        self._engine, limits = support(target, key, precision, boolean)
        seen = "bool" if boolean else precision
        self._standing = [Violation(x.rule, seen, x.verdict, x.source, x.basis) for x in limits]

    def assess(self, node: Node, extra: Iterable[Violation] = ()) -> Assessment:
        broken = (violation for check in self._checks if (violation := check.violation(node)))
        violations = (*self._standing, *broken, *extra)
        engine, slowdown, engines = self._engine, 1.0, self._target.engines
        if engine:
            needed = [engine, *(violation.engine for violation in violations if violation.engine)]
            engine = max(needed, key=lambda name: engines[name].slowdown)
            slowdown = engines[engine].slowdown
        index, index_type = INDEX_OUTPUTS.get(node.op, 0), self._operator.index_type
        return Assessment(
            worst(violation.verdict for violation in violations) if violations else "ok",
            violations,
            self._notes(node),
            self._name,
            engine,
            {index: index_type} if index_type and index < len(node.outputs) else {},
            not self._operator.listed or node.op in self._operator.translates,
            slowdown,
        )

    def _notes(self, node: Node) -> tuple[str, ...]:
        notes = [text for when, text in self._defects if when.holds(node)]
        listed = self._operator.versions
        if listed and (version := self._version(node)) and version not in listed:
            notes.append(
                f"The table has {self._name} at version {either(listed)}, not {version}. "
                "The converter warns and goes on."
            )
        return tuple(notes)

    def _version(self, node: Node) -> int | None:
        if node.written_as:
            return node.written_as[1]
        defined = schema(node.op, self._target.opset)
        return defined.since_version if defined else None


def _element_type(node: Node) -> str:
    """The type that the node really computes in: an integer type, if it reads QDQ pairs."""
    if node.op in _QUANTIZERS:
        return type_name(node.y.dtype)
    values = typed_inputs(node) or node.outputs
    return stored_type(next((value for value in values if not value.constant), values[0]))


def _denial(name: str) -> Assessment:
    violation = Violation(
        "The operator must not be denied.", name, "unsupported", "--deny", "documented"
    )
    return Assessment("unsupported", (violation,))


def _precision(target: Target, given: str | None) -> str:
    by_folded = {name.casefold(): name for name in target.precisions}
    name = target.default_precision if given is None else by_folded.get(given.casefold())
    if name is None:
        raise OpfitError(
            f"{target.name} has no precision {given!r}.", f"Choose {either(target.precisions)}."
        )
    return name


def _denied(target: Target, given: str) -> set[str]:
    """The ONNX operator and the vendor's operator of this name, in any letter case."""
    spellings = [(s.name, s.name) for s in onnx.defs.get_all_schemas_with_history()]
    for key in target.ops:
        spellings += [(key, key), (target.prefix + key, key)]
        spellings += [(name, name) for name in target.onnx_names(key)]
    found = {name for spelling, name in spellings if spelling.casefold() == given.casefold()}
    if not found and "::" not in given:
        choices = (spelling for spelling, _ in spellings)
        raise OpfitError(f"There is no operator {given!r} to deny.", suggest(given, choices))
    return found or {given}
