"""Values, nodes and graphs.

Nothing here is edited in place. A pass builds new nodes and a new `Graph` over them, so a rewrite
that is tried and dropped leaves no trace, and dead nodes are simply not reached.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx
from msgspec import Struct

from opfit.ir.schemas import attribute_defaults

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Dim: TypeAlias = int | str | None
"""A size, the name of an open one, or None where nothing is known."""

FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
INT32, INT64, BOOL = np.dtype("int32"), np.dtype("int64"), np.dtype("bool")
BFLOAT16: DType = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
FLOATS = frozenset({FLOAT16, BFLOAT16, FLOAT32, FLOAT64})
OPAQUE = np.dtype("V1")
"""The type of whatever is not known to be a tensor: sequences, maps, a custom operator's output."""

SMALL_BYTES = 2**16
_MAX_DEFERRED_DEPTH = 16
_INT = {int}
_serials = itertools.count()


class Constant:
    """Data that is read or computed on demand. Large data is held only while somebody uses it."""

    __slots__ = ("_compute", "_held", "_recent", "depth")

    def __init__(self, source: Array | Callable[[], Array], depth: int = 0) -> None:
        self._recent: Callable[[], Array | None] = lambda: None
        self._held: Array | None = None if callable(source) else source
        self._compute = source if callable(source) else None
        self.depth = depth
        if self._compute and depth > _MAX_DEFERRED_DEPTH:  # Evaluation recurses once a level.
            self._hold(self.get())

    def get(self) -> Array:
        """The data, which the caller must not change."""
        compute = self._compute  # Read once: another thread may be finishing with it.
        if compute is None:
            assert self._held is not None
            return self._held
        array = self._recent()
        if array is None:
            with np.errstate(all="ignore"):
                array = np.asarray(compute())
            if array.nbytes <= SMALL_BYTES:
                array = self._hold(array)
            self._recent = weakref.ref(array)
        return array

    def _hold(self, array: Array) -> Array:
        # A copy, so that a small view does not keep a whole weight or its file open.
        self._held, self._compute, self.depth = np.array(array), None, 0
        return self._held


class Value:
    """A tensor: a graph input, a constant, or a node's output.

    A constant has no producer, with one exception: quantized weights keep their DequantizeLinear.
    """

    __slots__ = (
        "cached_bounds",
        "cached_view",
        "constant",
        "dims",
        "dtype",
        "folds_once_pinned",
        "name",
        "opaque_type",
        "producer",
        "static",
    )

    def __init__(
        self,
        dtype: DType,
        dims: Sequence[Dim] | None,
        name: str = "",
        constant: Constant | None = None,
        opaque_type: onnx.TypeProto | None = None,
    ) -> None:
        self.dtype = dtype
        self.dims = None if dims is None else tuple(dims)
        self.static = dims is not None and set(map(type, dims)) <= _INT
        self.name = name
        """A wish only: `Graph.names` makes names unique."""
        self.constant = constant
        self.opaque_type = opaque_type
        self.producer: Node | None = None
        self.folds_once_pinned = False
        """It depends on nothing but open sizes. Only the importer sets this."""
        # Two analyses that are asked for again and again keep their answers here.
        self.cached_bounds: Any = None
        self.cached_view: Any = None

    @classmethod
    def of(cls, array: Array, name: str = "") -> Value:
        """A constant."""
        return cls(array.dtype, array.shape, name, Constant(array))

    def twin(self, name: str | None = None) -> Value:
        """A new value of the same type and shape, with no producer and no data."""
        name = self.name if name is None else name
        return Value(self.dtype, self.dims, name, opaque_type=self.opaque_type)

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of a `static` value. `dims` serves any value."""
        assert self.static, self
        return self.dims  # type: ignore[return-value]

    @property
    def rank(self) -> int:
        assert self.dims is not None, self
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def data(self) -> Array:
        """The contents of a constant. For a weight this reads or computes it all."""
        assert self.constant, self
        return self.constant.get()

    @property
    def scalar(self) -> float | None:
        """The number in a constant of one element, of any rank."""
        return self.data.item() if self.constant and self.size == 1 else None

    def made_by(self, *ops: str) -> Node | None:
        """The producer, if it is one of these operators."""
        node = self.producer
        return node if node and node.op in ops else None

    def __repr__(self) -> str:
        dims = "?" if self.dims is None else list(self.dims)
        return f"{'#' if self.constant else '%'}{self.name}:{self.dtype}{dims}"


def derived(like: Value, operands: list[Value], compute: Callable[..., Array]) -> Value:
    """A constant of the given type and shape that is computed from other constants on demand."""
    depth = 1 + max((value.constant.depth for value in operands if value.constant), default=0)
    constant = Constant(lambda: compute(*(value.data for value in operands)), depth)
    return Value(like.dtype, like.dims, like.name, constant)


class Origin(Struct, frozen=True):
    """Where a node came from: the user's nodes, by name, and the rewrites applied since."""

    nodes: tuple[str, ...] = ()
    rewrites: tuple[str, ...] = ()
    op: str | None = None
    """The operator as a file of another format names it, until the node is rewritten."""

    def merged(self, other: Origin) -> Origin:
        return Origin(_union(self.nodes, other.nodes), _union(self.rewrites, other.rewrites))

    def through(self, rewrite: str) -> Origin:
        return Origin(self.nodes, _union(self.rewrites, (rewrite,)))


def _union(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(first + second))


class Node:
    """An operator applied to values, with the meaning that it has at `schemas.OPSET`.

    `op` is "Conv", or "domain::Name" outside the standard domain. Constant parameters that ONNX
    passes as inputs (`schemas.PARAMETERS`) are attributes here. An omitted input is None.
    """

    __slots__ = (
        "attrs",
        "bodies",
        "inputs",
        "op",
        "operands",
        "origin",
        "outputs",
        "serial",
        "static",
        "written_as",
    )

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any],
        outputs: Sequence[Value],
        origin: Origin,
        written_as: tuple[str, int] | None = None,
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.bodies: list[Body] = [value for value in attrs.values() if type(value) is Body]
        self.operands = [value for value in inputs if value is not None]
        """The inputs that are given."""
        self.static = all(value.static for value in (*self.operands, *outputs))
        """Whether every input and output has a known shape."""
        self.outputs = tuple(outputs)
        self.origin = origin
        self.serial = next(_serials)
        """Nodes are made after their inputs, so this is a topological order."""
        self.written_as = written_as
        """The operator and its version in the file, for a node that was read from one."""
        for output in self.outputs:
            output.producer = self

    def with_inputs(self, inputs: Sequence[Value | None], origin: Origin | None = None) -> Node:
        """The same node, with new outputs, on other inputs of the same types and shapes."""
        outputs = [output.twin() for output in self.outputs]
        return Node(self.op, inputs, self.attrs, outputs, origin or self.origin)

    def __getitem__(self, attribute: str) -> Any:
        """An attribute as given, else its default, else None. The operator must have it."""
        value = self.attrs.get(attribute)
        if value is not None or (defaults := attribute_defaults(self.op)) is None:
            return value
        if attribute not in defaults:
            raise AttributeError(f"{self.op} has no attribute {attribute!r}")
        return defaults[attribute]

    def get(self, attribute: str) -> Any:
        """The same, for code that serves several operators: None where this one lacks it."""
        value = self.attrs.get(attribute)
        return (attribute_defaults(self.op) or {}).get(attribute) if value is None else value

    def input(self, index: int) -> Value | None:
        """An optional input."""
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def activations(self) -> list[Value]:
        """The inputs that are computed at run time."""
        return [value for value in self.inputs if value and not value.constant]

    @property
    def x(self) -> Value:
        """The first input."""
        first = self.inputs[0]
        assert first, self
        return first

    @property
    def y(self) -> Value:
        """The first output."""
        return self.outputs[0]

    @property
    def name(self) -> str:
        """The name of the user's node that this is, or that it first came from."""
        return self.origin.nodes[0] if self.origin.nodes else self.op

    @property
    def written_op(self) -> str:
        """The operator as the user's file names it."""
        return self.origin.op or (self.written_as[0] if self.written_as else self.op)

    @property
    def explicit_inputs(self) -> tuple[Value | None, ...]:
        """The inputs, less the values that subgraphs read from outside."""
        bodies = self.bodies
        return self.inputs[: len(self.inputs) - len(bodies[0].captures)] if bodies else self.inputs

    def __repr__(self) -> str:
        arguments = [*map(repr, self.inputs), *(f"{k}={v}" for k, v in self.attrs.items())]
        return f"{', '.join(map(repr, self.outputs))} = {self.op}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False)
class Graph:
    """The nodes between some named inputs and some named outputs."""

    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    domains: Mapping[str, int] = field(default_factory=dict)
    """The versions of the operator domains other than the standard one."""

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that an output needs, producers first."""
        return nodes_between(self.inputs.values(), self.outputs.values())

    @cached_property
    def consumers(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value, each once."""
        found: dict[Value, list[Node]] = {value: [] for value in self.inputs.values()}
        for node in self.nodes:
            for value in dict.fromkeys(node.operands):
                found.setdefault(value, []).append(node)
            for value in node.outputs:
                found[value] = []
        return found

    def sole_consumer(self, value: Value) -> Node | None:
        """The one reader of a value that is needed for nothing else."""
        readers = self.consumers.get(value, ())
        return readers[0] if len(readers) == 1 and value not in self.output_values else None

    @cached_property
    def output_values(self) -> frozenset[Value]:
        return frozenset(self.outputs.values())

    @cached_property
    def names(self) -> Mapping[Value, str]:
        """A unique name for each value: its name in the written file."""
        names = {value: name for name, value in (*self.outputs.items(), *self.inputs.items())}
        unique = Namer([*self.inputs, *self.outputs])
        # The user's names first, so that an invented one never takes theirs.
        for value in sorted(self.consumers, key=lambda value: not value.name):
            if value not in names:
                node = value.producer or self.consumers[value][0]
                kind = node.op.rpartition("::")[2] if value.producer else "const"
                names[value] = unique(value.name or f"{node.name}/{kind}")
        return names

    def walk(self) -> Iterator[Node]:
        """The nodes, with those of the subgraphs."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.graph.walk()

    def with_outputs(self, outputs: Mapping[str, Value]) -> Graph:
        return Graph(self.inputs, outputs, self.domains)

    def __str__(self) -> str:
        return "\n".join(map(repr, self.nodes))


@dataclass(frozen=True, eq=False)
class Body:
    """A subgraph. What it reads from outside, the owning node takes as extra, last inputs."""

    graph: Graph
    captures: tuple[Value, ...]
    """The stand-ins, inside, for those last inputs. All bodies of a node share them."""
    unrolled: Sequence[Node] = ()
    """The nodes of all a loop's passes, where only unrolling it showed their count or shapes."""


class Namer:
    """Hands out names, adding a number to any that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 0)

    def __call__(self, wish: str) -> str:
        name = wish
        while name in self._counts:
            self._counts[wish] += 1
            name = f"{wish}_{self._counts[wish]}"
        self._counts[name] = 0
        return name


def nodes_between(inputs: Iterable[Value], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that compute `outputs`, going back no further than `inputs`, producers first."""
    borders = set(inputs)
    found: set[Node] = set()
    pending: list[Value | None] = list(outputs)
    while pending:
        value = pending.pop()
        if value and (node := value.producer) and node not in found and value not in borders:
            found.add(node)
            pending += node.inputs
    return sorted(found, key=lambda node: node.serial)
