"""How fast a chip is. docs/estimates.md says where the built-in figures come from."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

Kind: TypeAlias = Literal["product", "curve", "light", "transpose", "cut", "reshape"]
"""product: a convolution or a matrix product. curve: a nonlinear function or a normalization.
transpose: it moves the last axis. cut: a Concat, Split or Slice of whole, contiguous parts.
light: anything else."""
Nanoseconds: TypeAlias = Annotated[float, Meta(ge=0, le=1e12)]
Factor: TypeAlias = Annotated[float, Meta(gt=0, le=1e6)]


class Rates(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What one engine takes, in nanoseconds."""

    node: Nanoseconds = 0
    mac: Nanoseconds = 0
    depthwise_mac: Nanoseconds = 0
    weight: Nanoseconds = 0
    overlaps: bool = False
    """Whether a product reads its weights while it computes, so that only the longer counts."""
    piece: Nanoseconds = 0
    """For each block of three axes that a node reads, after the first."""
    elements: dict[Kind, Nanoseconds] = {}
    """For each element read or written. Products aside, a node of a kind left out is free."""
    stall: Nanoseconds = 0
    """For each such element too: the wait for memory, which the estimate shows apart."""


class Slowdown(Struct, frozen=True, forbid_unknown_fields=True):
    """How many times as long a precision takes as the target's default one."""

    macs: Factor
    elements: Factor


class Device(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    engines: Annotated[dict[str, Rates], Meta(min_length=1)]
    """The first runs the nodes for which the target names no engine. The last converts between
    precisions, and applies the gates of a recurrent cell."""
    basis: Literal["fitted", "bound"] = "fitted"
    """A bound has only the peak rate, and so gives the least time that a model can take."""
    error: Annotated[float, Meta(ge=0)] | None = None
    """The median relative error, on networks of a family that the fit did not see."""
    stage: Nanoseconds = 0
    border_byte: Nanoseconds = 0
    lanes: Annotated[int, Meta(ge=1)] = 1
    """A product computes this many output channels at once, needed or not."""
    rearranges_on: str | None = None
    """The engine that reorders the data for a strided convolution, or a product of many rows."""
    idioms: tuple[str, ...] = ()
    fusions: dict[str, tuple[str, ...]] = {}
    """As in a scheme, and beyond its own: what the compiler runs as one layer."""
    precisions: dict[str, Slowdown] = {}
    """By default, times grow with the bits."""
