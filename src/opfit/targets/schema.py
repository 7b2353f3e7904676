"""What a target file holds. docs/writing-a-target.md explains each key."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from opfit.results.placement import Verdict
from opfit.results.targets import Basis, Source, TypeRow
from opfit.targets.devices import Device
from opfit.targets.schemes import Scheme

Scalar: TypeAlias = bool | int | float | str
Conditions: TypeAlias = dict[str, Scalar | tuple[Scalar, ...]]
"""Properties, each with the value or values that it must have."""
Stated: TypeAlias = Literal["ok", "slow", "risky", "wrong", "unsupported"]
"""The verdicts that a file may give: `unknown` comes from a model's shapes alone."""
Opset: TypeAlias = Annotated[int, Meta(ge=11, le=28)]

PAGE = "page"
"""The source of whatever names no other."""
VERDICTS: tuple[Verdict, ...] = ("ok", "slow", "risky", "unknown", "wrong", "unsupported")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index, default="ok")


class _Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Rule(_Table, frozen=True, kw_only=True):
    """A limit on one property. A property with several values must keep it in all of them."""

    property: str
    equals: Scalar | None = None
    one_of: tuple[Scalar, ...] | None = None
    none_of: tuple[Scalar, ...] | None = None
    at_least: int | float | None = None
    at_most: int | float | None = None
    when: Conditions = {}
    verdict: Stated = "unsupported"
    why: str = ""
    source: str = PAGE
    basis: Basis = "documented"
    engine: str | None = None
    """The slower engine that a node needs when it breaks the rule."""
    leave: bool = False
    """The vendor's compiler deals with a violation as well as a rewrite could."""
    only: tuple[str, ...] = ()
    """For a target-wide rule: the operators or tags that it is for."""
    exempt: tuple[str, ...] = ()

    def admits(self, value: Scalar) -> bool:
        if self.equals is not None and value != self.equals:
            return False
        if self.one_of is not None and value not in self.one_of:
            return False
        if self.none_of is not None and value in self.none_of:
            return False
        if isinstance(value, str):
            return self.at_least is None and self.at_most is None
        if self.at_least is not None and value < self.at_least:
            return False
        return self.at_most is None or value <= self.at_most


class Defect(_Table, frozen=True, kw_only=True):
    """A known fault of some release. It is shown as a note and changes no verdict."""

    text: str
    when: Conditions = {}


class Reassignment(_Table, frozen=True, kw_only=True):
    """Nodes that the compiler was seen to give to other engines than the table names."""

    rows: str
    when: Conditions = {}
    source: str = PAGE


class Operator(_Table, frozen=True, kw_only=True):
    """One of the vendor's operators, and the ONNX nodes that become it."""

    onnx: tuple[str, ...] | None = None
    """By default, the ONNX operator of the same name."""
    translates: tuple[str, ...] = ()
    """Further ONNX operators that the importer turns into this one. `fit` introduces none."""
    idioms: tuple[str, ...] = ()
    when: Conditions = {}
    """Which nodes become this operator, where several share an ONNX operator."""
    listed: bool = True
    """False for an operator that the importer takes though the vendor's page omits it."""
    verdict: Stated = "ok"
    precisions: dict[str, Stated] = {}
    why: str = ""
    source: str = PAGE
    basis: Basis = "documented"
    types: tuple[str, ...] | None = None
    rows: str | None = None
    """An entry of the target's `type_rows`."""
    reassigned: tuple[Reassignment, ...] = ()
    lift: tuple[str, ...] = ()
    """The properties whose inherited rules are dropped."""
    require: tuple[Rule, ...] = ()
    versions: tuple[int, ...] = ()
    """The operator versions that the vendor lists. Any other gets a note."""
    index_type: str | None = None
    """The device's type for an index output, where it is not int64."""
    defects: tuple[Defect, ...] = ()
    notes: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    category: str | None = None
    code: int | None = None
    reference_opset: int | None = None


class Precision(_Table, frozen=True, kw_only=True):
    scheme: str | Scheme | None = None
    next: str | None = None
    """The next higher precision that a layer of the same stage may have."""
    like: str | None = None
    """The precision whose rules and timings it follows, where it differs only in how it rounds."""
    reads: tuple[str, ...] = ()
    """The element types that put a node of the user's model in this precision."""
    float_type: str = "float"
    """What the type lists see in place of float."""
    row: str | None = None
    """The `input` of the type rows that it follows."""


class Engine(_Table, frozen=True, kw_only=True):
    title: str = ""
    slowdown: Annotated[float, Meta(ge=1)] = 1.0
    verdict: Literal["ok", "slow"] = "ok"


class Target(_Table, frozen=True, kw_only=True):
    """A target file, or once it is loaded, that file merged into whatever it extends."""

    name: str = ""
    title: str = ""
    extends: str | None = None
    opset: Opset = 17
    max_opset: Opset = 17
    host_opset: Opset | None = None
    """The newest that the runtime on the board reads, for what stays on the host."""
    ir_version: Annotated[int, Meta(ge=0)] = 0
    external_data: bool = True
    handoff: str | None = None
    handoff_features: tuple[Literal["htp", "own-scales", "qdq"], ...] = ()
    """htp: it prepares for that NPU. qdq: the compiler keeps scales and precision marks.
    own-scales: a model that came quantized goes over with its scales."""
    default_precision: str = ""
    unquantized: str | None = None
    """The precision in which the device runs a stage that is handed over in float32."""
    precisions: dict[str, Precision] = {}
    sources: dict[str, Source] = {}
    reading: tuple[str, ...] = ()
    """How opfit reads the vendor's page where it is silent or unclear."""
    prefix: str = ""
    """What the vendor puts before each operator's name."""
    engines: dict[str, Engine] = {}
    devices: dict[str, Device] = {}
    """The first is the default."""
    type_rows: dict[str, tuple[TypeRow, ...]] = {}
    bool_row: str | None = None
    types: tuple[str, ...] | None = None
    """The data types of operators that list none of their own. By default, any."""
    lift: tuple[str, ...] = ()
    """The properties whose inherited target-wide rules are dropped."""
    require: tuple[Rule, ...] = ()
    ops: dict[str, Operator] = {}

    def onnx_names(self, key: str) -> tuple[str, ...]:
        """The ONNX operators that can become an operator."""
        operator = self.ops[key]
        return ((key,) if operator.onnx is None else operator.onnx) + operator.translates

    def ruled_as(self, precision: str) -> str:
        """The name under which the rules and the devices know a precision."""
        return self.precisions[precision].like or precision

    def types_of(self, key: str) -> tuple[str, ...] | None:
        return self.ops[key].types or self.types

    def rules_of(self, key: str) -> list[Rule]:
        """An operator's own rules, then the target-wide ones that apply to it."""
        operator = self.ops[key]
        labels = {key, *operator.tags}
        shared = [
            rule
            for rule in self.require
            if labels.isdisjoint(rule.exempt) and not (rule.only and labels.isdisjoint(rule.only))
        ]
        return [*operator.require, *shared]
