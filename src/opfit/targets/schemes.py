"""How a precision rounds weights and activations. The built-in schemes are in data/schemes.toml."""

from __future__ import annotations

import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from opfit.errors import OpfitError, suggest


class Format(Struct, frozen=True, forbid_unknown_fields=True):
    """A number type, and for integers the rule that turns a range into a scale."""

    type: Literal["int4", "uint8", "int8", "uint16", "int16", "float16", "bfloat16"]
    rule: Literal["affine", "symmetric", "symmetric-full", "fixed-point"] = "affine"
    """affine: all codes span the range, widened to hold zero. symmetric: zero in the middle, and
    the lowest code unused. symmetric-full: that code is used too. fixed-point: symmetric, with a
    power of two for a scale."""
    per_channel: bool = False
    min_range: float = 0.0

    def __post_init__(self) -> None:
        if self.rule != "affine" and not self.type.startswith("int"):
            raise ValueError(f"the rule {self.rule!r} needs a signed integer type")

    @property
    def bits(self) -> int:
        return {"4": 4, "8": 8}.get(self.type[-1], 16)

    @property
    def is_float(self) -> bool:
        return "float" in self.type


class Scheme(Struct, frozen=True, forbid_unknown_fields=True):
    """The arithmetic of one precision on one device."""

    activations: Format
    """Also for the constant operands of arithmetic."""
    weights: Format
    """For convolutions and matrix products."""
    bias: Literal["int32", "int64", "float32", "weights"] = "int32"
    """An integer bias has the input's scale times the weights'. "weights" is their type."""
    requantizes_by_shift: bool = False
    """Whether the input's scale times the weights', over the output's, must be a power of two."""
    fusions: dict[str, tuple[str, ...]] = {}
    """The operators that may follow each operator with no rounding in between. An Add fuses only
    as a constant bias."""
    idioms: tuple[str, ...] = ()
    """The groups of nodes, such as a decomposed Gelu, that the device computes in one step."""
    output_ranges: dict[str, tuple[float, float]] = {}
    """The operators whose output range is fixed rather than measured."""
    unrolls: bool = False
    """Whether a recurrent layer must be unrolled, to have a scale for each tensor inside it."""
    norm_weights: Format | None = None
    """For the scale of a LayerNormalization, where that is not stored as activations are."""
    float_norm_parameters: bool = False
    """Whether the scale and bias of a normalization stay float32."""
    per_token_inputs: bool = False
    """Whether a product with weights first rounds its input to int8, with a scale for each position
    that it finds at run time."""

    def __post_init__(self) -> None:
        if self.activations.per_channel:
            raise ValueError("activations have one scale for each tensor")
        if self.activations.bits < 8:
            raise ValueError("only weights can have 4 bits")
        if self.bias.startswith("int") and (self.activations.is_float or self.weights.is_float):
            raise ValueError("an integer bias needs integer weights and activations")

    @property
    def needs_calibration(self) -> bool:
        return not self.activations.is_float


@cache
def builtin_schemes() -> dict[str, Scheme]:
    tables: dict[str, dict[str, Any]] = {}
    text = (Path(__file__).parent / "data" / "schemes.toml").read_text(encoding="utf-8")
    for name, table in tomllib.loads(text).items():
        tables[name] = tables[table.pop("extends")] | table if "extends" in table else table
    return msgspec.convert(tables, dict[str, Scheme])


def resolve_scheme(scheme: str | Scheme) -> Scheme:
    """The scheme that a target's precision names or spells out."""
    if isinstance(scheme, Scheme):
        return scheme
    if scheme not in builtin_schemes():
        raise OpfitError(f"There is no scheme {scheme!r}.", suggest(scheme, builtin_schemes()))
    return builtin_schemes()[scheme]
