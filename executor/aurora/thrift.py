"""Reads Thrift's binary protocol into plain values: a struct is a dict by field id."""

import struct
from typing import Any

_MAX_DEPTH = 32
_MAX_VALUES = 200_000
_FIXED = {2: "?", 3: "b", 4: ">d", 6: ">h", 8: ">i", 10: ">q"}
_STRING, _STRUCT, _MAP, _SET, _LIST = 11, 12, 13, 14, 15


class ThriftError(ValueError):
    pass


def looks_like_struct(data: bytes) -> bool:
    """Whether the data starts as a Thrift struct does, with a field's type and a small id.

    No JSON text starts so, in any encoding."""
    return len(data) > 3 and data[0] in (8, _STRING, _STRUCT, _MAP) and data[1] == 0 and 0 < data[2] < 9


class _Reader:
    """Walks through a message's bytes, one value at a time."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at, self._values = data, 0, 0

    def _take(self, size: int) -> bytes:
        if size > len(self._data) - self._at:
            raise ThriftError("it is cut short")
        self._at += size
        return self._data[self._at - size : self._at]

    def _fixed(self, layout: str) -> Any:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _count(self) -> int:
        count: int = self._fixed(">i")
        if count < 0:
            raise ThriftError("it has a negative length")
        return count

    def value(self, kind: int, depth: int) -> Any:
        self._values += 1
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES:
            raise ThriftError(f"it passes the limit of {_MAX_DEPTH} levels or {_MAX_VALUES} values")
        if kind in _FIXED:
            return self._fixed(_FIXED[kind])
        if kind == _STRING:
            return self._take(self._count())
        if kind == _STRUCT:
            fields = {}
            while field_kind := self._fixed("b"):
                field_id = self._fixed(">h")
                fields[field_id] = self.value(field_kind, depth + 1)
            return fields
        if kind == _MAP:
            key, item = self._fixed("b"), self._fixed("b")
            return [(self.value(key, depth + 1), self.value(item, depth + 1)) for _ in range(self._count())]
        if kind in (_SET, _LIST):
            item = self._fixed("b")
            return [self.value(item, depth + 1) for _ in range(self._count())]
        raise ThriftError(f"it has a field of the unknown type {kind}")


def read_struct(data: bytes) -> dict[int, Any]:
    """Returns the struct's fields by their ids. A map is returned as a list of pairs."""
    fields: dict[int, Any] = _Reader(data).value(_STRUCT, 0)
    return fields
