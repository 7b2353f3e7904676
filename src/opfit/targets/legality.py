"""The legality checker: a target's verdict on a node, with every rule that the node breaks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import onnx
from msgspec import Struct

from opfit.analysis.bounds import bounds
from opfit.analysis.idioms import NO_ROLE, IdiomRole, idiom_roles
from opfit.errors import OpfitError, suggest
from opfit.formats.onnx.custom_types import shape_request
from opfit.ir.graph import INT64, Graph, Node
from opfit.ir.schemas import schema
from opfit.ir.shape_inference import frozen
from opfit.ir.types import type_name
from opfit.results.check import OBSTACLES
from opfit.results.placement import Verdict
from opfit.targets.checks import NOT_PINNED, Check, Condition, Violation
from opfit.targets.properties import PROPERTIES
from opfit.targets.properties.arithmetic import training
from opfit.targets.properties.quantization import stored_type
from opfit.targets.properties.reading import Reader
from opfit.targets.properties.tensors import INDEX_OUTPUTS, operator, typed_inputs, types
from opfit.targets.schema import PAGE, Rule, Target, worst
from opfit.targets.schemes import Scheme, resolve_scheme
from opfit.targets.support import support
from opfit.targets.vocabulary import PRECISION
from opfit.targets.wording import conditions, either

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_CONTEXTUAL = ("negative_input", "follows_layer")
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


class Assessment(Struct, frozen=True):
    verdict: Verdict = "ok"
    violations: tuple[Violation, ...] = ()
    notes: tuple[str, ...] = ()
    vendor_op: str | None = None
    engine: str | None = None
    output_types: Mapping[int, str] = {}
    """The device's type for the outputs, by position, where it is not ONNX's."""
    translated: bool = False
    """The importer takes the node, though the vendor's page does not list it."""
    slowdown: float = 1.0
    """The cost of its engine, relative to the fastest."""

    @property
    def is_legal(self) -> bool:
        """Whether the target surely takes the node, with right results."""
        return self.verdict in ("ok", "slow", "risky")

    @property
    def leave(self) -> bool:
        """Whether its only violations are ones to report and not to rewrite."""
        return bool(self.violations) and all(violation.leave for violation in self.violations)


class _Setting(NamedTuple):
    """What rules may ask about a node that is not in the node itself."""

    precision: str
    is_boolean: bool
    role: IdiomRole


_FREE = Assessment()


class LegalityChecker:
    """Checks nodes for one target and precision. `deny` names operators to treat as unsupported."""

    def __init__(
        self,
        target: Target,
        precision: str | None = None,
        deny: Iterable[str] = (),
        device: str | None = None,
    ) -> None:
        self.target = target
        self.device = _device(target, device)
        """None for a target that lists no devices."""
        self.precision = _precision(target, precision)
        self._deny = tuple(deny)
        self._denied = frozenset(name for given in self._deny for name in _denied(target, given))
        self._page = str(target.sources[PAGE])
        self._precision_of = {
            element: name
            for name in sorted(target.precisions, key=lambda name: name == self.precision)
            for element in target.precisions[name].reads
        }
        self._rows: dict[tuple[str, _Setting], _Row] = {}
        self._like_nodes: dict[Hashable, Assessment] = {}
        self._contexts: dict[tuple[str, str | None], list[str]] = {}
        self._graphs = WeakKeyDictionary[Graph, dict[Node, Assessment]]()
        self._by_idiom = {name: key for key, op in target.ops.items() for name in op.idioms}
        self._by_op: dict[str, list[str]] = {}
        for key in sorted(target.ops, key=lambda key: not target.ops[key].when):
            for name in target.onnx_names(key):
                self._by_op.setdefault(name, []).append(key)

    @property
    def scheme(self) -> Scheme | None:
        """How the precision rounds. None for float32."""
        scheme = self.target.precisions[self.precision].scheme
        return resolve_scheme(scheme) if scheme else None

    def at(self, precision: str) -> LegalityChecker:
        """The same target, with the same operators denied, in another precision."""
        return LegalityChecker(self.target, precision, self._deny, self.device)

    def assess_graph(self, graph: Graph) -> Mapping[Node, Assessment]:
        """Every node, with those of subgraphs."""
        if graph not in self._graphs:
            roles = idiom_roles(graph)
            self._graphs[graph] = {n: self.assess(n, roles.get(n, NO_ROLE)) for n in graph.walk()}
        return self._graphs[graph]

    def assess(self, node: Node, role: IdiomRole = NO_ROLE) -> Assessment:
        if (key := self.signature(node, role)) is None:
            return self._assess(node, role)
        if (found := self._like_nodes.get(key)) is None:
            found = self._like_nodes[key] = self._assess(node, role)
        return found

    def signature(self, node: Node, role: IdiomRole) -> Hashable | None:
        """Nodes that share it get one verdict. None if a rule might look beyond what it holds."""
        if node.bodies or not node.static or "Linear" in node.op:
            return None
        key: list[Hashable] = [node.op, node.written_as, role, frozen(node.attrs)]
        first = node.inputs[0] if node.inputs else None
        for x in node.inputs:
            if x is None:
                key.append(None)
            elif x.folds_once_pinned or (x.producer and x.producer.op == "DequantizeLinear"):
                return None
            else:
                key += x.dtype, x.dims, x is first, x.constant and (x.scalar, True)
        for y in node.outputs:
            key += y.dtype, y.dims, y.folds_once_pinned, y.dtype == INT64 and bounds(y)
        key += (
            PROPERTIES[name](node) for name in self._context_read(operator(node), role.member_of)
        )
        return tuple(key)

    def _context_read(self, op: str, idiom: str | None) -> list[str]:
        """The properties that its rules name, and that hang on the nodes before it."""
        if (op, idiom) not in self._contexts:
            target, names = self.target, set[str]()
            for key in filter(None, (*self._by_op.get(op, ()), self._by_idiom.get(idiom or ""))):
                row, rules = target.ops[key], target.rules_of(key)
                names.update(row.when, (rule.property for rule in rules))
                names.update(*(rule.when for rule in rules), *(each.when for each in row.defects))
                names.update(*(each.when for each in row.reassigned))
            self._contexts[op, idiom] = [name for name in _CONTEXTUAL if name in names]
        return self._contexts[op, idiom]

    def _assess(self, node: Node, role: IdiomRole) -> Assessment:
        if node.op == "Identity" or (node.op == "Dropout" and not training(node)):
            return _FREE
        op = operator(node)
        if op in self._denied or node.op in self._denied:
            return _denial(op)
        element = _element_type(node)
        setting = _Setting(self._precision_of.get(element, self.precision), element == "bool", role)
        alone = self._alone(node, op, setting)
        key = self._by_idiom.get(role.member_of or "")
        if key is None or key in self._denied:
            return alone
        joined = self._row(key, setting).assess(node)
        return min(joined, alone, key=lambda found: found.verdict in OBSTACLES)

    def _alone(self, node: Node, op: str, setting: _Setting) -> Assessment:
        """The node as itself, whatever idiom it is part of."""
        keys = self._by_op.get(op, ())
        for key in keys:
            row = self._row(key, setting)
            if (matches := row.when.holds(node)) is False:
                continue
            if key in self._denied:
                return _denial(self.target.prefix + key)
            extra = [] if matches else [self._unmatched(op, [key], "unknown")]
            return row.assess(node, [*extra, *self._in_subgraphs(node)] if node.bodies else extra)
        if keys:
            return Assessment("unsupported", (self._unmatched(op, keys, "unsupported"),))
        is_custom = schema(node.op) is None
        rule = f"{'A custom' if is_custom else 'The'} operator must be in the vendor's table."
        code = "custom_operator" if is_custom else "unlisted_operator"
        violation = Violation(code, None, rule, op, "unsupported", self._page, "documented")
        notes = (_QUANTIZE_STATICALLY,) if op in _DYNAMIC_QUANTIZATION else ()
        if request := shape_request(node):
            notes = (" ".join(request),)
        return Assessment("unsupported", (violation,), notes)

    def _unmatched(self, op: str, keys: Iterable[str], verdict: Verdict) -> Violation:
        cases = ", or when ".join(conditions(self.target.ops[key].when) for key in keys)
        seen = NOT_PINNED if verdict == "unknown" else "another case"
        rule = f"{op} is taken when {cases}."
        return Violation(
            "unlisted_form", (op, *keys), rule, seen, verdict, self._page, "documented"
        )

    def _in_subgraphs(self, node: Node) -> list[Violation]:
        refused = {
            inner.op
            for body in node.bodies
            for inner in body.graph.nodes
            if self.assess_graph(body.graph)[inner].verdict in OBSTACLES
        }
        rule, seen = "Every node of its subgraphs must be supported.", ", ".join(sorted(refused))
        violation = Violation("subgraph", None, rule, seen, "unsupported", self._page, "inferred")
        return [violation] if refused else []

    def _row(self, key: str, setting: _Setting) -> _Row:
        row = self._rows.get((key, setting))
        if row is None:
            row = self._rows[key, setting] = _Row(self.target, key, setting)
        return row


class _Row:
    """One of the vendor's operators in one setting, with its rules made ready."""

    def __init__(self, target: Target, key: str, setting: _Setting) -> None:
        self._target, self._operator, self._name = target, target.ops[key], target.prefix + key
        precision, boolean, role = setting
        float_type = target.precisions[target.ruled_as(precision)].float_type
        readers: dict[str, Reader] = PROPERTIES | {
            PRECISION: lambda _: target.ruled_as(precision),
            "follows_idiom": lambda _: role.follows or "none",
            "idiom": lambda _: role.member_of or "none",
            "version": self._version,
            "types": lambda node: tuple(float_type if t == "float" else t for t in types(node)),
        }
        rules = target.rules_of(key)
        if allowed := target.types_of(key):
            rules.append(Rule(property="types", one_of=allowed))
        self.when = Condition(self._operator.when, readers)
        self._checks = [Check(rule, target, readers) for rule in rules]
        self._defects = [(Condition(d.when, readers), d.text) for d in self._operator.defects]
        self._supports: list[tuple[Condition, str | None, list[Violation]]] = []
        """The first whose condition holds gives the engine, and what every such node breaks."""
        seen = "bool" if boolean else precision
        for case in (*self._operator.reassigned, None):
            engine, limits = support(target, key, precision, boolean, case)
            standing = [
                Violation(
                    PRECISION, (key, seen, x.rule), x.rule, seen, x.verdict, x.source, x.basis
                )
                for x in limits
            ]
            self._supports.append((Condition(case.when if case else {}, readers), engine, standing))

    def assess(self, node: Node, extra: Iterable[Violation] = ()) -> Assessment:
        broken = (violation for check in self._checks if (violation := check.violation(node)))
        _, engine, standing = next(each for each in self._supports if each[0].holds(node))
        violations = (*standing, *broken, *extra)
        slowdown, engines = 1.0, self._target.engines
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
    rule = "The operator must not be denied."
    violation = Violation("denied", None, rule, name, "unsupported", "--deny", "documented")
    return Assessment("unsupported", (violation,))


def _precision(target: Target, given: str | None) -> str:
    by_folded = {name.casefold(): name for name in target.precisions}
    name = target.default_precision if given is None else by_folded.get(given.casefold())
    if name is None:
        raise OpfitError(
            f"{target.name} has no precision {given!r}.", f"Choose {either(target.precisions)}."
        )
    return name


def _device(target: Target, given: str | None) -> str | None:
    if given is None:
        return next(iter(target.devices), None)
    if name := {name.casefold(): name for name in target.devices}.get(given.casefold()):
        return name
    next_step = f"Choose {either(target.devices)}." if target.devices else "Leave out --device."
    raise OpfitError(f"{target.name} has no device {given!r}.", next_step)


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
