"""Targets and their operators, as `opfit targets` and `opfit ops` show them."""

from __future__ import annotations

from typing import Literal, TypeAlias

from msgspec import Struct

from opfit.results.placement import Verdict

Basis: TypeAlias = Literal["documented", "measured", "inferred"]


class Source(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a rule comes from."""

    title: str
    url: str = ""
    revision: str = ""

    def __str__(self) -> str:
        return f"{self.title} ({self.revision})" if self.revision else self.title


class TypeRow(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One combination of tensor types, in the vendor's words, and the engines that run it."""

    input: str
    kernel: str | None = None
    output: str
    engines: tuple[str, ...] = ()


class TargetInfo(Struct, frozen=True):
    name: str
    title: str
    extends: str | None
    opset: int
    default_precision: str
    precisions: tuple[str, ...]
    operators: int
    """How many operators the vendor's page has."""
    source: str
    url: str
    revision: str


class Limit(Struct, frozen=True):
    """A rule, and the verdict on a node that breaks it."""

    rule: str
    verdict: Verdict
    source: str
    basis: Basis


class OperatorInfo(Struct, frozen=True):
    """One of a vendor's operators."""

    name: str
    target: str
    onnx: tuple[str, ...]
    """The ONNX operators that become it. Empty if no single node does."""
    idioms: tuple[str, ...]
    when: str
    """Which of those nodes become it, if not all."""
    listed: bool
    """Whether it is on the vendor's page, and not just translated by the importer."""
    precisions: dict[str, Verdict]
    engines: dict[str, str]
    """By precision, on a target that has several."""
    types: tuple[str, ...]
    rows: tuple[TypeRow, ...]
    limits: tuple[Limit, ...]
    notes: tuple[str, ...]
    tags: tuple[str, ...]
    versions: tuple[int, ...]
    reference_opset: int | None
    category: str | None
    code: int | None
    """The vendor's number for it."""
    source: str
    url: str
    onnx_urls: tuple[str, ...]
