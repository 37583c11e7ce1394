"""FlatBuffers without generated code: a bounds-checked reader, and a codec driven by our schema files."""

import re
import struct
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import resources
from typing import Any

import flatbuffers
import numpy as np

from vkdelegate.serialization.errors import FormatError, damaged

Record = dict[str, Any]

_SCALARS = {"bool": "?", "ubyte": "B", "int": "i", "uint": "I", "long": "q", "ulong": "Q", "double": "d"}
_BUILDER_TYPES = {"?": "Bool", "B": "Uint8", "i": "Int32", "I": "Uint32", "q": "Int64", "Q": "Uint64", "d": "Float64"}


def span(data: memoryview, start: int, size: int) -> memoryview:
    if start < 0 or size < 0 or start + size > len(data):
        raise damaged("it points past its own end")
    return data[start : start + size]


def unpack(data: memoryview, position: int, code: str) -> Any:
    return struct.unpack("<" + code, span(data, position, struct.calcsize(code)))[0]


class Table:
    """One table. Fields are addressed by slot, and scalar types by their `struct` code."""

    def __init__(self, data: memoryview, reference: int = 0) -> None:
        self._data = data
        self._start: int = reference + unpack(data, reference, "I")
        vtable = self._start - unpack(data, self._start, "i")
        slots = max(unpack(data, vtable, "H") - 4, 0) // 2
        self._offsets: tuple[int, ...] = struct.unpack(f"<{slots}H", span(data, vtable + 4, slots * 2))

    @property
    def start(self) -> int:
        return self._start

    @property
    def fields(self) -> dict[int, int]:
        """The position of each that is present, by its slot."""
        return {slot: self._start + offset for slot, offset in enumerate(self._offsets) if offset}

    def _field(self, slot: int) -> int | None:
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self._start + offset if offset else None

    def _vector(self, slot: int) -> tuple[int, int]:
        field = self._field(slot)
        if field is None:
            return 0, 0
        start = field + unpack(self._data, field, "I")
        return start + 4, unpack(self._data, start, "I")

    def scalar(self, slot: int, code: str) -> Any:
        field = self._field(slot)
        return (
            struct.unpack(code, bytes(struct.calcsize(code)))[0] if field is None else unpack(self._data, field, code)
        )

    def blob(self, slot: int) -> memoryview:
        return span(self._data, *self._vector(slot))

    def string(self, slot: int) -> str:
        try:
            return str(self.blob(slot), "utf-8")
        except UnicodeDecodeError as error:
            # ExecuTorch aborts the process when it logs such a name.
            raise damaged("a name in it is not text") from error

    def scalars(self, slot: int, code: str) -> tuple[Any, ...]:
        start, count = self._vector(slot)
        return struct.unpack(f"<{count}{code}", span(self._data, start, count * struct.calcsize(code)))

    def table(self, slot: int) -> "Table | None":
        field = self._field(slot)
        return None if field is None else Table(self._data, field)

    def required(self, slot: int) -> "Table":
        table = self.table(slot)
        if table is None:
            raise damaged("a part of it is missing")
        return table

    def tables(self, slot: int) -> list["Table"]:
        start, count = self._vector(slot)
        span(self._data, start, count * 4)
        return [Table(self._data, start + 4 * position) for position in range(count)]


class Schema:
    """A schema of tables whose fields are scalars, strings, tables, and vectors of scalars or tables."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"//.*", "", text)
        self.identifier: bytes = re.findall(r'file_identifier "(\w+)"', text)[0].encode()
        self._root = re.findall(r"root_type (\w+)", text)[0]
        self._tables: dict[str, list[tuple[str, str, str]]] = {
            name: re.findall(r"(\w+): (\[?)(\w+)\]?;", body)
            for name, body in re.findall(r"table (\w+) {(.*?)}", text, re.S)
        }

    def encode(self, record: Mapping[str, Any]) -> bytes:
        builder = flatbuffers.Builder(1 << 16)
        builder.Finish(self._write(builder, self._root, record), self.identifier)
        return bytes(builder.Output())

    def decode(self, data: memoryview, newest_version: int) -> Record:
        """The root table, whose first field is its format version."""
        if data[4:8] != self.identifier:
            raise FormatError(f"the data is not a vkdelegate {self._root.lower()}. Export the model again")
        root = Table(data)
        version = root.scalar(0, "I")
        if version > newest_version:
            raise FormatError(
                f"the {self._root.lower()} has format version {version}, and this vkdelegate reads up to "
                f"{newest_version}. Upgrade vkdelegate"
            )
        try:
            return self._read(root, self._root, iter(range(len(data) // 4)))
        except RecursionError as error:
            raise damaged("its tables are nested too deeply") from error

    def _write(self, builder: Any, table: str, record: Mapping[str, Any]) -> Any:
        fields = [(slot, *field) for slot, field in enumerate(self._tables[table]) if field[0] in record]
        offsets = {}
        for slot, name, is_vector, kind in fields:
            value = record[name]
            if kind == "string":
                offsets[slot] = builder.CreateSharedString(value)
            elif is_vector and kind == "ubyte":
                offsets[slot] = builder.CreateByteVector(value)
            elif is_vector and kind in _SCALARS:
                offsets[slot] = builder.CreateNumpyVector(np.array(value, "<" + _SCALARS[kind]))
            elif is_vector:
                items = [self._write(builder, kind, item) for item in value]
                builder.StartVector(4, len(items), 4)
                for item in reversed(items):
                    builder.PrependUOffsetTRelative(item)
                offsets[slot] = builder.EndVector()
            elif kind in self._tables:
                offsets[slot] = self._write(builder, kind, value)
        builder.StartObject(len(self._tables[table]))
        for slot, name, _, kind in fields:
            if slot in offsets:
                builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
            else:
                # With no default, -0.0 is written out instead of being taken for 0.0.
                getattr(builder, f"Prepend{_BUILDER_TYPES[_SCALARS[kind]]}Slot")(slot, record[name], None)
        return builder.EndObject()

    def _read(self, source: Table, table: str, budget: Iterator[int]) -> Record:
        # Tables that point at each other could otherwise make a small file into endless work.
        if next(budget, None) is None:
            raise damaged("it has more tables than fit in it")
        record: Record = {}
        for slot, (name, is_vector, kind) in enumerate(self._tables[table]):
            if kind == "string":
                record[name] = source.string(slot)
            elif not is_vector and kind in self._tables:
                record[name] = self._read(source.required(slot), kind, budget)
            elif not is_vector:
                record[name] = source.scalar(slot, _SCALARS[kind])
            elif kind == "ubyte":
                record[name] = bytes(source.blob(slot))
            elif kind in _SCALARS:
                record[name] = source.scalars(slot, _SCALARS[kind])
            else:
                record[name] = [self._read(item, kind, budget) for item in source.tables(slot)]
        return record


@cache
def schema(name: str) -> Schema:
    return Schema((resources.files("vkdelegate.serialization") / "schemas" / f"{name}.fbs").read_text("utf-8"))
