"""Gives the delegate calls of a .pte new payloads, without ExecuTorch and without copying its weights.

A FlatBuffer points only forward. So new tables go before the old bytes, and point at the parts that stay as they are.
Slots are field positions in ExecuTorch's program schema.
"""

import struct
from collections.abc import Mapping, Sequence

import flatbuffers

from vkdelegate.serialization.appendix import encode_appendix
from vkdelegate.serialization.errors import FormatError, damaged
from vkdelegate.serialization.graph import BACKEND_ID, EXECUTORCH_BACKEND_ID
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.tables import Table, span, unpack

Piece = bytes | memoryview

_VERSION, _METHODS, _SEGMENTS, _NAMED_DATA, _PROGRAM_FIELDS = 0, 1, 4, 7, 8
_CHAINS, _DELEGATES, _METHOD_FIELDS = 5, 7, 10
_BACKEND, _PAYLOAD, _DELEGATE_FIELDS = 0, 1, 3
_DELEGATE_CALL = 2
_HEADER = struct.Struct("<4sIQQQ")  # a mark, its own size, that of the program, and the place and size of the segments
_HEADER_POSITION = 8
_TABLE_ALIGNMENT, _SEGMENT_ALIGNMENT = 16, 128


def with_payloads(
    file: ProgramFile, payloads: Mapping[str, Sequence[bytes]], weights: Mapping[str, Piece]
) -> list[Piece]:
    """The pieces of the new file. `payloads` has one for each of each method's calls, and `weights` are added."""
    try:
        rewriter = _Rewriter(file.data)
        tables = rewriter.program(payloads, weights)
    except (struct.error, LookupError, flatbuffers.builder.OffsetArithmeticError) as error:
        raise FormatError(f"{file.name}: {damaged('it refers to a missing part')}") from error
    size = len(tables) + _HEADER.size
    base = size + len(_padding(size))
    segments = [piece for segment in rewriter.segments for piece in (segment, _padding(len(segment)))][:-1]
    header = _HEADER.pack(b"eh00", _HEADER.size, size, base, sum(map(len, segments)))
    root = struct.pack("<I", struct.unpack_from("<I", tables)[0] + _HEADER.size)
    program = root + tables[len(root) : _HEADER_POSITION] + header + tables[_HEADER_POSITION:] + _padding(size)
    return [program, *segments, encode_appendix(program, file.appendix)]


def _padding(size: int) -> bytes:
    return bytes(-size % _SEGMENT_ALIGNMENT)


class _Rewriter:
    def __init__(self, data: memoryview) -> None:
        has_header = bytes(data[_HEADER_POSITION:][:2]) == b"eh"
        _, _, size, base, _ = _HEADER.unpack_from(data, _HEADER_POSITION) if has_header else (0, 0, len(data), 0, 0)
        self._old = bytes(span(data, 0, size))
        self._old += bytes(-size % _TABLE_ALIGNMENT)
        self._root = Table(memoryview(self._old))
        self.segments: list[Piece] = [
            span(data, base + segment.scalar(0, "Q"), segment.scalar(1, "Q"))
            for segment in self._root.tables(_SEGMENTS)
        ]
        self._builder = flatbuffers.Builder(len(self._old))
        self._builder.Prep(_TABLE_ALIGNMENT, 0)
        self._builder.CreateByteVector(self._old)

    def program(self, payloads: Mapping[str, Sequence[bytes]], weights: Mapping[str, Piece]) -> bytes:
        root, builder = self._root, self._builder
        methods = [self._method(method, payloads[method.string(0)]) for method in root.tables(_METHODS)]
        named = list(map(self._kept, root.tables(_NAMED_DATA)))
        for key, data in weights.items():
            named.append(self._table({0: builder.CreateString(key)}, {1: ("Uint32", self._add_segment(data))}))
        places, offset = [], 0
        for segment in self.segments:
            places.append(self._table({}, {0: ("Uint64", offset), 1: ("Uint64", len(segment))}))
            offset += len(segment) + len(_padding(len(segment)))
        vectors = {_METHODS: methods, _SEGMENTS: places, _NAMED_DATA: named}
        parts = self._parts(root, range(_VERSION + 1, _PROGRAM_FIELDS))
        parts |= {slot: self._vector(items) for slot, items in vectors.items()}
        builder.Finish(self._table(parts, {_VERSION: ("Uint32", root.scalar(_VERSION, "I"))}), b"ET12")
        return bytes(builder.Output())

    def _method(self, method: Table, payloads: Sequence[bytes]) -> int:
        delegates = method.tables(_DELEGATES)
        instructions = (item for chain in method.tables(_CHAINS) for item in chain.tables(2))
        called = [item.required(1).scalar(0, "i") for item in instructions if item.scalar(0, "B") == _DELEGATE_CALL]
        ours = [n for n in called if delegates[n].string(_BACKEND) in (BACKEND_ID, EXECUTORCH_BACKEND_ID)]
        new = dict(zip(ours, payloads, strict=True))
        tables = [self._delegate(item, new[n]) if n in new else self._kept(item) for n, item in enumerate(delegates)]
        return self._table(self._parts(method, range(_METHOD_FIELDS)) | {_DELEGATES: self._vector(tables)}, {})

    def _delegate(self, delegate: Table, payload: bytes) -> int:
        if (old := delegate.required(_PAYLOAD)).scalar(0, "B"):
            self.segments[old.scalar(1, "I")] = b""
        place = self._table({}, {0: ("Uint8", 1), 1: ("Uint32", self._add_segment(payload))})
        changed = {_BACKEND: self._builder.CreateString(BACKEND_ID), _PAYLOAD: place}
        return self._table(self._parts(delegate, range(_DELEGATE_FIELDS)) | changed, {})

    def _add_segment(self, data: Piece) -> int:
        self.segments.append(data)
        return len(self.segments) - 1

    def _kept(self, table: Table) -> int:
        """A builder counts from the end."""
        return len(self._old) - table.start

    def _parts(self, table: Table, slots: range) -> dict[int, int]:
        """What its fields point at. A later field could be a number, which would not survive."""
        if any(slot >= slots.stop for slot in table.fields):
            raise FormatError("the file is from a newer ExecuTorch than this vkdelegate can pack. Upgrade vkdelegate")
        old = memoryview(self._old)
        return {slot: len(old) - at - unpack(old, at, "I") for slot, at in table.fields.items() if slot in slots}

    def _table(self, parts: Mapping[int, int], numbers: Mapping[int, tuple[str, int]]) -> int:
        self._builder.StartObject(max((*parts, *numbers)) + 1)
        for slot, part in parts.items():
            self._builder.PrependUOffsetTRelativeSlot(slot, part, 0)
        for slot, (kind, number) in numbers.items():
            getattr(self._builder, f"Prepend{kind}Slot")(slot, number, None)
        return int(self._builder.EndObject())

    def _vector(self, tables: Sequence[int]) -> int:
        self._builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self._builder.PrependUOffsetTRelative(table)
        return int(self._builder.EndVector())
