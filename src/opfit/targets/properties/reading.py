"""What all properties share: their registry, and access to what may not be known yet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from opfit.ir.graph import Node, Value
from opfit.ir.schemas import PARAMETERS, schema
from opfit.targets.schema import Scalar

Reading: TypeAlias = Scalar | tuple[Scalar, ...] | None
"""None, like an empty tuple, means that the property does not apply to the node."""
Reader: TypeAlias = Callable[[Node], Reading]
_R = TypeVar("_R", bound=Reader)

READERS: dict[str, Reader] = {}
OPEN = "open"
"""Stands for one value among several that hangs on a shape that is not pinned."""


class Open(Exception):
    """The property hangs on a shape that is not pinned."""


class Live(Exception):
    """The property hangs on an input that is computed at run time."""


def reads_any(reader: _R) -> _R:
    """Register a function as the property of its name."""
    READERS[reader.__name__] = reader
    return reader


def reads(reader: _R) -> _R:
    """The same, for a property that needs a first input and ONNX's meaning of the attributes."""
    READERS[reader.__name__] = lambda n: reader(n) if n.input(0) and schema(n.op) else None
    return reader


def rank(value: Value) -> int:
    if value.dims is None:
        raise Open
    return len(value.dims)


def size(value: Value, axis: int) -> int:
    found = None if value.dims is None else value.dims[axis]
    if not isinstance(found, int):
        raise Open
    return found


def sizes_or_open(value: Value) -> tuple[int | str, ...]:
    if value.dims is None:
        raise Open
    return tuple(dim if isinstance(dim, int) else OPEN for dim in value.dims)


def attribute(node: Node, name: str) -> Any:
    """An attribute or a constant parameter, as given or else by default."""
    for parameter, value in zip(PARAMETERS.get(node.op, ()), node.inputs[1:]):
        if value and parameter == name:
            raise Open if value.folds_once_pinned else Live
    value = node.get(name)
    return value if isinstance(value, Scalar | tuple) else None


def is_constant(*values: Value | None) -> bool:
    live = [value for value in values if value and not value.constant]
    if live and all(value.folds_once_pinned for value in live):
        raise Open
    return not live
