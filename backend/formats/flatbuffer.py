"""Reads a flatbuffer's fields by slot, in place."""

import struct
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table as _Table

from hexport.backend.formats.blob import Bytes


class Table:
    """Damaged data raises one of `DAMAGE`, never reads out of bounds."""

    def __init__(self, data: Bytes, position: int | None = None) -> None:
        root = int.from_bytes(data[:4], "little")
        self._table = _Table(memoryview(data), root if position is None else position)

    def _offset(self, slot: int) -> int:
        return int(self._table.Offset(4 + 2 * slot))

    def _follow(self, position: int) -> Table:
        return Table(self._table.Bytes, self._table.Indirect(position))

    def number(self, slot: int, kind: str = "Int32") -> Any:
        return self._table.GetSlot(4 + 2 * slot, 0, getattr(number_types, f"{kind}Flags"))

    def field(self, slot: int, dtype: str) -> Any:
        """A number that is not its default, as an array through which it can be changed."""
        assert self._offset(slot)
        return np.frombuffer(self._table.Bytes, dtype, 1, self._table.Pos + self._offset(slot))

    def table(self, slot: int) -> Table | None:
        offset = self._offset(slot)
        return self._follow(self._table.Pos + offset) if offset else None

    def required(self, slot: int) -> Table:
        if (table := self.table(slot)) is None:
            raise ValueError("a required table is missing")
        return table

    def array(self, slot: int, dtype: str = "int32") -> Any:
        if not (offset := self._offset(slot)):
            return np.empty(0, dtype)
        length, start = self._table.VectorLen(offset), self._table.Vector(offset)
        return np.frombuffer(self._table.Bytes, dtype, length, start)

    def text(self, slot: int) -> str:
        return bytes(self.array(slot, "uint8")).decode()

    def tables(self, slot: int) -> list[Table]:
        count = len(self.array(slot))
        start = self._table.Vector(self._offset(slot)) if count else 0
        return [self._follow(start + 4 * index) for index in range(count)]


DAMAGE = (ValueError, TypeError, LookupError, OverflowError, struct.error)
