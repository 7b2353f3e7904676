"""Finding the mistakes in a user's target file, each with its key and a way to mend it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec
import onnx

from opfit.errors import OpfitError, suggest
from opfit.ir.schemas import PARAMETERS, attribute_types
from opfit.targets.files import GUIDE, Table, mistake
from opfit.targets.schema import Conditions, Operator, Precision, Rule, Scalar, Target
from opfit.targets.schemes import builtin_schemes
from opfit.targets.vocabulary import ATTRIBUTES, ELEMENT_TYPES, IDIOMS, PRECISION, TERMS

_LIMITS = ("equals", "one_of", "none_of", "at_least", "at_most")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a text"}
_NOT_IN_FILE_NAMES = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^$')


def parsed(table: Table, path: Path) -> Target:
    """The target, if every key is known and has a value of the right type."""
    try:
        return msgspec.convert(table, Target)
    except msgspec.ValidationError:
        raise _deepest_mistake(table, Target, path, "") from None


def _deepest_mistake(value: Any, kind: Any, path: Path, key: str) -> OpfitError:
    """msgspec's own errors leave out the keys of tables, so walk down to the value at fault."""
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    for option in options:
        if isinstance(value, dict) and (fields := _fields(option)):
            for name in value:
                if name not in fields:
                    where = f"{key}.{name}".lstrip(".")
                    return mistake(path, where, "there is no such key", suggest(name, fields))
        for step, child, child_kind in _children(value, option):
            if _problem(child, child_kind):
                return _deepest_mistake(child, child_kind, path, f"{key}{step}".lstrip("."))
    if isinstance(value, str) and get_origin(kind) is Literal:
        return mistake(path, key, f"{value!r} is not allowed", suggest(value, get_args(kind)))
    problem = _problem(value, kind).replace("`object`", "a table").replace("Object", "The table is")
    return mistake(path, key, problem[0].lower() + problem[1:].replace(" | null", ""), GUIDE)


def _problem(value: Any, kind: Any) -> str:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        return str(error)
    return ""


def _fields(kind: Any) -> dict[str, Any]:
    is_struct = get_origin(kind) is None and isinstance(kind, msgspec.StructMeta)
    return {field.name: field.type for field in msgspec.structs.fields(kind)} if is_struct else {}


def _children(value: Any, kind: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(value, list) and get_origin(kind) is tuple:
        yield from ((f"[{index}]", item, get_args(kind)[0]) for index, item in enumerate(value))
    elif isinstance(value, dict) and get_origin(kind) is dict:
        yield from ((f".{name}", item, get_args(kind)[1]) for name, item in value.items())
    elif isinstance(value, dict) and (fields := _fields(kind)):
        yield from ((f".{name}", item, fields[name]) for name, item in value.items())


class Validator:
    """Checks that the names in a file refer to something in the merged target, or in ONNX."""

    def __init__(self, target: Target, path: Path, handoffs: Collection[str]) -> None:
        self._target, self._path, self._handoffs = target, path, handoffs
        self._onnx = {schema.name for schema in onnx.defs.get_all_schemas_with_history()}

    def check(self, own: Target) -> None:
        """`own` is the file alone: it gives the keys to look at."""
        target = self._target
        if _NOT_IN_FILE_NAMES.search(target.name):
            problem = f"{target.name!r} cannot be part of a folder's name"
            raise self._mistake("name", problem, "Use letters, digits, dots and dashes.")
        if target.max_opset < target.opset:
            raise self._mistake("max_opset", "it is below opset", f"Use {target.opset} or more.")
        if not target.ops:
            raise self._mistake("ops", "there is no operator", "Add [ops.NAME] tables, or extends.")
        self._names("handoff", "hand-off", [target.handoff or None], self._handoffs)
        self._names("default_precision", "precision", [target.default_precision], target.precisions)
        self._names("types", "element type", own.types or (), ELEMENT_TYPES)
        self._names("unquantized", "precision", [target.unquantized], target.precisions)
        for name in own.precisions:
            self._precision(f"precisions.{name}", name, target.precisions[name])
        for name, rows in own.type_rows.items():
            engines = (engine for row in rows for engine in row.engines)
            self._names(f"type_rows.{name}", "engine", engines, target.engines)
        for name in own.devices:
            key, device = f"devices.{name}", target.devices[name]
            self._names(f"{key}.rearranges_on", "engine", [device.rearranges_on], device.engines)
            self._names(f"{key}.idioms", "idiom", device.idioms, IDIOMS)
            self._names(f"{key}.precisions", "precision", device.precisions, target.precisions)
        self._rules("require", own.require)
        for name, operator in own.ops.items():
            self._operator(f"ops.{name}", name, operator)

    def _precision(self, key: str, name: str, precision: Precision) -> None:
        if isinstance(precision.scheme, str):
            self._names(f"{key}.scheme", "scheme", [precision.scheme], builtin_schemes())
        self._names(f"{key}.reads", "element type", precision.reads, ELEMENT_TYPES)
        self._names(f"{key}.float_type", "element type", [precision.float_type], ELEMENT_TYPES)
        rows = {row.input for rows in self._target.type_rows.values() for row in rows}
        self._names(f"{key}.row", "type row", [precision.row], rows)
        ruled = [name for name, each in self._target.precisions.items() if not each.like]
        self._names(f"{key}.like", "precision", [precision.like], ruled)
        self._names(f"{key}.next", "precision", [precision.next], self._target.precisions)
        higher = precision.next
        for _ in self._target.precisions:
            if higher == name:
                raise self._mistake(f"{key}.next", "it leads back here", "Break the circle.")
            higher = self._target.precisions.get(higher or "", Precision()).next

    def _operator(self, key: str, name: str, own: Operator) -> None:
        target, whole = self._target, self._target.ops[name]
        if whole.onnx is None and "retired" not in whole.tags and "::" not in name:
            others = (other for other in target.ops if other != name)
            self._names(key, "operator", [name], [*others, *self._onnx])
        for field, given in (("onnx", own.onnx or ()), ("translates", own.translates)):
            standard = (op for op in given if "::" not in op)
            self._names(f"{key}.{field}", "ONNX operator", standard, self._onnx)
        self._check_reachable(key, name)
        self._names(f"{key}.idioms", "idiom", own.idioms, IDIOMS)
        self._names(f"{key}.precisions", "precision", own.precisions, target.precisions)
        self._names(f"{key}.types", "element type", own.types or (), ELEMENT_TYPES)
        self._names(f"{key}.index_type", "element type", [own.index_type], ELEMENT_TYPES)
        self._names(f"{key}.rows", "entry of type_rows", [own.rows], target.type_rows)
        self._names(f"{key}.source", "source", [own.source], target.sources)
        self._conditions(f"{key}.when", own.when)
        for index, defect in enumerate(own.defects):
            self._conditions(f"{key}.defects[{index}].when", defect.when)
        for index, case in enumerate(own.reassigned):
            here = f"{key}.reassigned[{index}]"
            self._names(f"{here}.rows", "entry of type_rows", [case.rows], target.type_rows)
            self._names(f"{here}.source", "source", [case.source], target.sources)
            self._conditions(f"{here}.when", case.when)
        self._rules(f"{key}.require", own.require)
        for index, rule in enumerate(own.require):
            self._check_attribute(f"{key}.require[{index}]", rule, target.onnx_names(name))

    def _check_reachable(self, key: str, name: str) -> None:
        """An earlier operator that takes the same nodes would leave this one without effect."""
        target = self._target
        if target.ops[name].when:
            return
        for earlier in list(target.ops)[: list(target.ops).index(name)]:
            shared = set(target.onnx_names(earlier)).intersection(target.onnx_names(name))
            if shared and not target.ops[earlier].when:
                problem = f"{min(shared)} nodes become {earlier} already"
                raise self._mistake(key, problem, f"Change [ops.{earlier}], or add a `when`.")

    def _check_attribute(self, key: str, rule: Rule, ops: Collection[str]) -> None:
        if rule.property not in ATTRIBUTES or not ops or not self._onnx.issuperset(ops):
            return
        held = {name for op in ops for name in (*attribute_types(op), *PARAMETERS.get(op, ()))}
        if rule.property not in held:
            problem = f"{next(iter(ops))} has no attribute {rule.property!r}"
            next_step = suggest(rule.property, sorted(held.intersection(TERMS)))
            raise self._mistake(f"{key}.property", problem, next_step)

    def _rules(self, key: str, rules: Iterable[Rule]) -> None:
        target = self._target
        labels = [*target.ops, *(tag for operator in target.ops.values() for tag in operator.tags)]
        for index, rule in enumerate(rules):
            here = f"{key}[{index}]"
            self._names(f"{here}.property", "property", [rule.property], TERMS)
            self._limits(here, rule)
            self._conditions(f"{here}.when", rule.when)
            self._names(f"{here}.source", "source", [rule.source], target.sources)
            self._names(f"{here}.engine", "engine", [rule.engine], target.engines)
            for field, given in (("only", rule.only), ("exempt", rule.exempt)):
                if given and key != "require":
                    problem = "only a target-wide rule has it"
                    raise self._mistake(f"{here}.{field}", problem, "Use `when` here.")
                self._names(f"{here}.{field}", "operator or tag", given, labels)

    def _limits(self, key: str, rule: Rule) -> None:
        limits = {name: value for name in _LIMITS if (value := getattr(rule, name)) is not None}
        if not limits:
            raise self._mistake(key, "the rule has no limit", f"Add one of {', '.join(_LIMITS)}.")
        kind = TERMS[rule.property].kind
        for name, value in limits.items():
            if kind is bool and name != "equals":
                problem = f"{rule.property} is true or false"
                raise self._mistake(f"{key}.{name}", problem, "Use `equals`.")
            self._values(f"{key}.{name}", rule.property, value)
        if None not in (rule.at_least, rule.at_most) and limits["at_least"] > limits["at_most"]:
            raise self._mistake(key, "at_least is above at_most", "Swap them.")

    def _conditions(self, key: str, when: Conditions) -> None:
        for name, value in when.items():
            self._names(f"{key}.{name}", "property", [name], TERMS)
            self._values(f"{key}.{name}", name, value)

    def _values(self, key: str, name: str, given: Scalar | tuple[Scalar, ...]) -> None:
        values = given if isinstance(given, tuple) else (given,)
        if not values:
            raise self._mistake(key, "the list is empty", "Give at least one value.")
        kind = tuple(self._target.precisions) if name == PRECISION else TERMS[name].kind
        if isinstance(kind, tuple):
            self._names(key, f"value of {name}", map(str, values), kind)
            return
        for value in values:
            if (type(value) is not kind and (type(value), kind) != (int, float)) or value != value:
                problem = f"{value!r} is no value of {name}"
                raise self._mistake(key, problem, f"Give {_KINDS[kind]}.")

    def _names(
        self, key: str, what: str, given: Iterable[str | None], known: Collection[str]
    ) -> None:
        for name in given:
            if name is not None and name not in known:
                raise self._mistake(key, f"there is no {what} {name!r}", suggest(name, known))

    def _mistake(self, key: str, problem: str, next_step: str) -> OpfitError:
        return mistake(self._path, key, problem, next_step)
