"""Reading a FlatBuffers table by the numbers of its fields.

The accessors that flatc generates for Python take longer over a model than all of `check` does.
"""

from __future__ import annotations

import struct
from mmap import mmap
from typing import Any

_OFFSET, _SIGNED_OFFSET = struct.Struct("<I"), struct.Struct("<i")
_READS_OF_EACH_BYTE, _TABLE_BYTES = 16, 64


class Buffer:
    """Tables may share their vectors, so a small file could list more than memory holds."""

    def __init__(self, data: mmap) -> None:
        self.data = data
        self._bytes_left = _READS_OF_EACH_BYTE * len(data)

    def spend(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise OverflowError


class Table:
    """Whatever points outside the data raises `struct.error`. Types are `struct`'s letters."""

    __slots__ = ("_buffer", "_data", "_fields", "_start")

    def __init__(self, buffer: Buffer, pointer: int = 0) -> None:
        """`pointer` is where the table's offset is stored."""
        self._buffer, self._data = buffer, (data := buffer.data)
        self._start = pointer + _OFFSET.unpack_from(data, pointer)[0]
        vtable = self._start - _SIGNED_OFFSET.unpack_from(data, self._start)[0]
        if vtable < 0:
            raise struct.error("a table begins before the data")
        (size,) = struct.unpack_from("<H", data, vtable)
        self._fields = struct.unpack_from(f"<{min(size // 2, 32)}H", data, vtable)[2:]

    def number(self, field: int, kind: str, default: Any = 0) -> Any:
        at = self._position(field)
        return struct.unpack_from(f"<{kind}", self._data, at)[0] if at else default

    def table(self, field: int) -> Table | None:
        at = self._position(field)
        return Table(self._buffer, at) if at else None

    def tables(self, field: int) -> list[Table]:
        start, count = self.span(field, _OFFSET.size)
        self._buffer.spend(count * _TABLE_BYTES)
        return [Table(self._buffer, start + _OFFSET.size * index) for index in range(count)]

    def numbers(self, field: int, kind: str) -> tuple[Any, ...]:
        start, count = self.span(field)
        self._buffer.spend(count)
        return struct.unpack_from(f"<{count}{kind}", self._data, start) if count else ()

    def raw(self, field: int, item_size: int = 1) -> bytes:
        start, count = self.span(field, item_size)
        self._buffer.spend(count * item_size)
        return self._data[start : start + count * item_size]

    def text(self, field: int) -> str:
        return self.raw(field).decode(errors="backslashreplace")

    def span(self, field: int, item_size: int = 1) -> tuple[int, int]:
        """Where a vector's items begin, and how many there are."""
        if not (at := self._position(field)):
            return 0, 0
        at += _OFFSET.unpack_from(self._data, at)[0]
        (count,) = _OFFSET.unpack_from(self._data, at)
        if at + _OFFSET.size + count * item_size > len(self._data):
            raise struct.error("a vector ends after the data")
        return at + _OFFSET.size, count

    def _position(self, field: int) -> int:
        offset: int = self._fields[field] if field < len(self._fields) else 0
        return offset and self._start + offset
