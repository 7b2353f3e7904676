"""What a rewrite is, and what it may ask of the pass that applies it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from opfit import limits
from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT16, FLOATS, Array, DType, Node, Value
from opfit.ir.params import has_runtime_parameters
from opfit.ir.shape_inference import ShapeError
from opfit.results.fit import Exactness

Phase: TypeAlias = Literal["open", "canonicalize", "fuse", "layout", "lower", "fallback"]
"""When a rewrite runs.

open          first of all, to decompose a composite node that the target does not take
canonicalize  wherever it matches, and on every node that another rewrite makes
fuse          wherever it matches, merging a node with its producer; again after the search
layout        in the search, as the last step of a chain: the same operator on other shapes
lower         in the search, on a node that the target does not take well
fallback      in the search, where nothing else serves: it is general, but makes many or large nodes

An approximate rewrite runs before the search, whatever its phase, and only on request.
"""
Replacement: TypeAlias = Value | Sequence[Value]


class Declined(Exception):
    """The rewrite does not apply here. The message says why."""


class Arithmetic(NamedTuple):
    """What the device's numbers hold. The defaults are float32's."""

    is_half: bool = False
    """They end at 65,504, and squares at 256."""
    largest_integer: int = 2**24
    """Whole numbers up to this one survive exactly."""


class Rewriter(Builder):
    """The builder that a rewrite gets. The defaults here suit a rewrite that is run on its own."""

    def __init__(self, arithmetic: Arithmetic | None = None) -> None:
        super().__init__()
        self.arithmetic = arithmetic or Arithmetic()
        self.is_finite = True
        """Whether the node being rewritten reads only finite values, on any sane input."""

    def holds_integers(self, largest: float, dtype: DType) -> bool:
        """Whether whole numbers up to `largest` survive in a float type, and on the device."""
        return bool(largest <= min(2 ** np.finfo(dtype).nmant * 2, self.arithmetic.largest_integer))

    def largest(self, dtype: DType) -> float:
        """A number near the end of what a float type, and the device, can hold."""
        return 6e4 if self.arithmetic.is_half or dtype == FLOAT16 else 1e38

    def accepts(self, node: Node) -> bool:
        """Whether the target takes a node as it is."""
        return False

    def can_lower(self, node: Node) -> bool:
        """Whether some chain of exact rewrites would make the target take a node."""
        return False

    def expect(self, nodes: int, elements: int = 0) -> None:
        """Say at least how many nodes will follow, and how many elements they read and write.

        A chain that cannot win then ends here, before it is built.
        """

    def terminal(self) -> AbstractContextManager[None]:
        """Nodes made within may only be laid out: rewriting them would just lead back here."""
        return nullcontext()

    def idiom(self, name: str | None) -> AbstractContextManager[None]:
        """Nodes made within form one idiom, which a target may take only as a whole."""
        return nullcontext()

    def absorb(self, value: Value, *ops: str) -> Node:
        """The producer of a value that nothing else reads, to be merged with the node at hand."""
        node = value.made_by(*ops)
        if node is None:
            raise Declined(f"the input is not made by {' or '.join(ops)}")
        self.origin = node.origin.merged(self.origin)
        return node

    def carry(self, x: Value, dtype: DType) -> Value:
        """`x` as a type that it stands in for. A later `cast` back may skip both conversions."""
        return self.cast(x, dtype)


@dataclass(frozen=True, eq=False)
class Rewrite:
    """A named identity: `build` makes, from a node, other nodes with the same outputs.

    It need not know what any target takes; the search lowers the new nodes in turn.
    """

    name: str
    summary: str
    ops: frozenset[str]
    build: Callable[..., Replacement]
    exactness: Exactness
    condition: str | None
    phase: Phase
    examples: tuple[str, ...]
    choices: Callable[[Node], Iterable[Any]] | None
    """The variants to try, best first. Each is passed to `build` as a third argument."""
    dynamic: bool
    """Whether it also takes nodes with open shapes, or parameters that are computed at run time."""
    finite_only: bool
    """Whether it would spread an infinity or a NaN, and so is kept off nodes that may read one."""

    def takes(self, node: Node) -> bool:
        return self.dynamic or (node.static and not has_runtime_parameters(node))

    def variants(self, node: Node) -> list[tuple[Any, ...]]:
        """The extra arguments for each way of applying this rewrite. Raises `Declined`."""
        return [(choice,) for choice in self.choices(node)] if self.choices else [()]

    def apply(self, builder: Rewriter, node: Node, variant: tuple[Any, ...] = ()) -> list[Value]:
        """The values that stand for the node's outputs. Raises `Declined`."""
        built = self.build(builder, node, *variant)
        outputs = [built] if isinstance(built, Value) else list(built)
        if len(outputs) < len(node.outputs):
            raise Declined("it does not compute the optional outputs")
        for old, new in zip(node.outputs, outputs):
            if old.dtype != new.dtype or (old.static and old.dims != new.dims):
                raise ShapeError(f"it would turn {old} into {new}")
        return outputs[: len(node.outputs)]


def rewrite(
    *ops: str | Iterable[str],
    exactness: Exactness = "rounding",
    condition: str | None = None,
    phase: Phase = "lower",
    examples: Sequence[str] = (),
    choices: Callable[[Node], Iterable[Any]] | None = None,
    dynamic: bool = False,
    finite_only: bool = False,
) -> Callable[[Callable[..., Replacement]], Rewrite]:
    """Make a function `(builder, node) -> outputs` a rewrite of the given root operators.

    The function's name and the first line of its docstring are what users see. An example is
    `inputs | nodes`, as docs/writing-a-rewrite.md describes.
    """
    roots = frozenset(op for given in ops for op in ([given] if isinstance(given, str) else given))

    def define(build: Callable[..., Replacement]) -> Rewrite:
        return Rewrite(
            name=build.__name__.replace("_", "-"),
            summary=(build.__doc__ or "").strip().partition("\n")[0],
            ops=roots,
            build=build,
            exactness="conditional" if condition else exactness,
            condition=condition,
            phase=phase,
            examples=tuple(examples),
            choices=choices,
            dynamic=dynamic,
            finite_only=finite_only,
        )

    return define


def by_operator(rewrites: Iterable[Rewrite]) -> dict[str, list[Rewrite]]:
    """Rewrites by their root operator, in order. Under "*" are those that take any."""
    index: dict[str, list[Rewrite]] = {}
    for each in rewrites:
        for op in each.ops:
            index.setdefault(op, []).append(each)
    return index


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Declined(reason)


def require_float(value: Value) -> None:
    require(value.dtype in FLOATS, "the tensor is not a float")


def require_copies(count: int) -> None:
    require(count <= limits.MAX_UNROLL, f"it needs more than {limits.MAX_UNROLL} copies")


def require_table(elements: int) -> None:
    """Decline before making a constant that is too large to be worth it."""
    require(4 * elements <= limits.MAX_FOLDED_BYTES, "it needs too large a constant")


def known(value: Value | None) -> Array:
    """The data of an input that must be constant."""
    if value is None or not value.constant:
        raise Declined("an input is not constant")
    return value.data


def constant_operand(node: Node) -> tuple[Value, Value]:
    """The computed and the constant input of a commutative node."""
    first, second = node.operands
    require(bool(first.constant) != bool(second.constant), "not exactly one input is constant")
    return (second, first) if first.constant else (first, second)
