"""Reads a `VulkanBackend` delegate's data: a VH00 header, a VK00 FlatBuffer, and perhaps constants.

The numbers passed to `Table` are field positions in that backend's schema.
"""

from dataclasses import dataclass
from typing import TypeAlias

from vkdelegate.serialization.errors import FormatError, damaged
from vkdelegate.serialization.graph import MAX_NODES, MAX_RANK
from vkdelegate.serialization.tables import Table, span, unpack

_DTYPES = ("bool", "uint8", "int8", "int32", "float16", "float32", "float64", "int64")
_NULL, _INT, _DOUBLE, _BOOL, _TENSOR, _INTS, _DOUBLES, _BOOLS, _VALUES, _STRING, _SYMINT = range(1, 12)
_CODES = {_INT: "q", _DOUBLE: "d", _BOOL: "?", _INTS: "q", _DOUBLES: "d", _BOOLS: "?"}


@dataclass(frozen=True)
class TensorEntry:
    dtype: str  # as the model has it
    stored_dtype: str  # half under force_fp16
    shape: tuple[int, ...]  # the upper bounds, if it is dynamic
    key: str | None  # of a constant's data


@dataclass(frozen=True)
class ListEntry:
    members: tuple[int, ...]


class IntegerEntry:
    """Known only in a run."""


Plain: TypeAlias = bool | int | float | str | None
Entry: TypeAlias = TensorEntry | ListEntry | IntegerEntry | Plain | tuple[Plain, ...]


@dataclass(frozen=True)
class Call:
    op: str
    arguments: tuple[int, ...]
    result: int


class Blob:
    def __init__(self, data: memoryview, name: str) -> None:
        """`name` sets this blob's own constants apart from those of others."""
        if bytes(data[4:8]) != b"VH00":
            raise FormatError(
                "its Vulkan delegate has an unknown header. Upgrade vkdelegate, or export the model again"
            )
        graph = span(data, unpack(data, 10, "I"), unpack(data, 14, "I"))
        if bytes(graph[4:8]) != b"VK00":
            raise FormatError("its Vulkan graph has an unknown version. Upgrade vkdelegate, or export the model again")
        root, self.constants = Table(graph), dict[str, memoryview]()
        keys = []
        for number, constant in enumerate(root.tables(5)):
            keys.append(constant.string(2) or f"{name}/{number}")
            if not constant.string(2):
                start = unpack(data, 18, "I") + constant.scalar(0, "Q")
                self.constants[keys[-1]] = (
                    span(data, start, constant.scalar(1, "Q")) if constant.scalar(1, "Q") else data[:0]
                )
        try:
            self.entries = [_entry(value, keys) for value in root.tables(2)]
            self.calls = [Call(c.string(1), c.scalars(2, "i")[:-1], c.scalars(2, "i")[-1]) for c in root.tables(1)]
        except LookupError as error:
            raise damaged("its Vulkan graph refers to a missing part") from error
        self.inputs: tuple[int, ...] = root.scalars(3, "I")
        self.outputs: tuple[int, ...] = root.scalars(4, "I")
        self._check()

    def _check(self) -> None:
        if len(self.calls) > MAX_NODES:
            raise FormatError(f"the graph has {len(self.calls):,} nodes, and the limit is {MAX_NODES:,}")
        members = [member for entry in self.entries if isinstance(entry, ListEntry) for member in entry.members]
        named = (
            *self.inputs,
            *self.outputs,
            *members,
            *(n for call in self.calls for n in (*call.arguments, call.result)),
        )
        if not all(0 <= number < len(self.entries) for number in named):
            raise damaged("its Vulkan graph refers to a missing value")
        if any(isinstance(self.entries[member], ListEntry) for member in members):
            raise damaged("its Vulkan graph has lists within lists")

    @property
    def is_forced_to_half(self) -> bool:
        return any(isinstance(entry, TensorEntry) and entry.dtype != entry.stored_dtype for entry in self.entries)


def _entry(value: Table, keys: list[str]) -> Entry:
    kind = value.scalar(0, "B")
    if kind == _NULL:
        return None
    body = value.required(1)
    if kind == _TENSOR:
        stored, constant, shape = _DTYPES[body.scalar(0, "B")], body.scalar(2, "i"), body.scalars(1, "I")
        if len(shape) > MAX_RANK:
            raise FormatError(f"a tensor has rank {len(shape)}, and the limit is {MAX_RANK}")
        is_halved = stored == "float16" and body.scalar(6, "B") == _DTYPES.index("float32")
        return TensorEntry("float32" if is_halved else stored, stored, shape, keys[constant] if constant >= 0 else None)
    if kind in (_INT, _DOUBLE, _BOOL):
        number: bool | int | float = body.scalar(0, _CODES[kind])
        # The exporter stores 1 and 1.0 as one value, in the type of whichever came first.
        return int(number) if kind == _DOUBLE and abs(number) < 1 << 31 and number == int(number) else number
    if kind == _VALUES:
        return ListEntry(body.scalars(0, "i"))
    if kind == _STRING:
        return body.string(0)
    return IntegerEntry() if kind == _SYMINT else body.scalars(0, _CODES[kind])
