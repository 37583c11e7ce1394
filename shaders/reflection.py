"""Reads what a compute shader declares from its SPIR-V. Numbers are those of the SPIR-V specification."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class _Op(IntEnum):
    NAME = 5
    MEMBER_NAME = 6
    EXECUTION_MODE = 16
    CAPABILITY = 17
    BOOL = 20
    INT = 21
    FLOAT = 22
    VECTOR = 23
    MATRIX = 24
    IMAGE = 25
    ARRAY = 28
    RUNTIME_ARRAY = 29
    STRUCT = 30
    POINTER = 32
    CONSTANT = 43
    SPEC_TRUE = 48
    SPEC_FALSE = 49
    SPEC_CONSTANT = 50
    FUNCTION = 54
    VARIABLE = 59
    DECORATE = 71
    MEMBER_DECORATE = 72


_SPEC_ID, _BUILT_IN, _NON_WRITABLE, _BINDING, _SET, _OFFSET = 1, 11, 24, 33, 34, 35  # decorations
_UNIFORM, _WORKGROUP, _PUSH_CONSTANT, _STORAGE_BUFFER = 2, 4, 9, 12  # storage classes
_LOCAL_SIZE, _WORKGROUP_SIZE, _SPEC_OPERATION = 17, 25, 52
_SPEC_ARITHMETIC = {128: int.__add__, 130: int.__sub__, 132: int.__mul__, 134: int.__floordiv__, 135: int.__floordiv__}
_FEATURES = {
    **{9: "float16", 10: "float64", 11: "int64", 4433: "storage16", 4448: "storage8", 4466: "special_floats"},
    **{6018: "integer_dot", 6019: "integer_dot", 6022: "cooperative_matrix"},
    **dict.fromkeys(range(61, 69), "subgroups"),
}


@dataclass(frozen=True)
class Resource:
    name: str
    set: int
    binding: int
    kind: str  # "b" storage buffer, "u" uniform buffer, "s" sampled image, "i" storage image, "?" anything else
    dtype: str | None  # of a buffer that is one array of scalars or vectors
    is_read_only: bool


@dataclass(frozen=True)
class Constant:
    dtype: str
    count: int
    place: int  # a push constant's offset, or a specialization constant's id


@dataclass(frozen=True)
class Reflection:
    workgroup: tuple[int, ...]
    shared_bytes: int
    features: frozenset[str]
    resources: tuple[Resource, ...]
    push_constants: Mapping[str, Constant]
    spec_constants: Mapping[str, Constant]


def _instructions(spirv: bytes) -> Iterator[tuple[int, list[int]]]:
    """Everything before the first function."""
    words, at = np.frombuffer(spirv, "<u4"), 5
    while at < len(words) and (opcode := int(words[at]) & 0xFFFF) != _Op.FUNCTION:
        length = int(words[at]) >> 16
        yield opcode, words[at + 1 : at + length].tolist()
        at += max(length, 1)


def _text(words: list[int]) -> str:
    return np.array(words, "<u4").tobytes().partition(b"\0")[0].decode()


class _Module:
    def __init__(self, spirv: bytes, specialized: Mapping[int, int]) -> None:
        self.names: dict[int | tuple[int, int], str] = defaultdict(str)
        self.marks: dict[int | tuple[int, int], dict[int, int]] = defaultdict(dict)
        self.types: dict[int, tuple[int, list[int]]] = {}
        self.values: dict[int, int] = {}
        self.variables: list[tuple[int, int, int]] = []  # id, type and storage class
        self.spec_constants: dict[str, Constant] = {}
        self.capabilities: set[int] = set()
        self.workgroup: tuple[int, ...] = ()
        for opcode, operands in _instructions(spirv):
            self._read(opcode, operands, specialized)

    def _read(self, opcode: int, operands: list[int], specialized: Mapping[int, int]) -> None:
        match opcode, operands:
            case _Op.CAPABILITY, [capability]:
                self.capabilities.add(capability)
            case _Op.EXECUTION_MODE, [_, mode, *size] if mode == _LOCAL_SIZE:
                self.workgroup = tuple(size)
            case _Op.NAME, [target, *text]:
                self.names[target] = _text(text)
            case _Op.MEMBER_NAME, [target, member, *text]:
                self.names[target, member] = _text(text)
            case _Op.DECORATE, [target, mark, *value]:
                self.marks[target][mark] = value[0] if value else 0
            case _Op.MEMBER_DECORATE, [target, member, mark, *value]:
                self.marks[target, member][mark] = value[0] if value else 0
            case _, [result, *rest] if _Op.BOOL <= opcode <= _Op.POINTER:
                self.types[result] = opcode, rest
            case _Op.CONSTANT, [_, result, value, *_]:
                self.values[result] = value
            case _Op.SPEC_TRUE | _Op.SPEC_FALSE | _Op.SPEC_CONSTANT, [kind, result, *value]:
                number = self.marks[result].get(_SPEC_ID, 0)
                name = self.names[result] or f"constant_{number}"
                self.spec_constants[name] = Constant(self.element(kind)[0] or "", 1, number)
                self.values[result] = specialized.get(number, value[0] if value else opcode == _Op.SPEC_TRUE)
            case _Op.VARIABLE, [pointer, result, storage, *_]:
                self.variables.append((result, self.types[pointer][1][1], storage))
            case _, [_, result, operation, left, right] if opcode == _SPEC_OPERATION and operation in _SPEC_ARITHMETIC:
                if left in self.values and self.values.get(right):
                    self.values[result] = _SPEC_ARITHMETIC[operation](self.values[left], self.values[right])
            case _, [_, result, *parts] if len(parts) == 3 and self.marks[result].get(_BUILT_IN) == _WORKGROUP_SIZE:
                self.workgroup = tuple(self.values[part] for part in parts)

    def element(self, kind: int) -> tuple[str | None, int]:
        """The dtype and count of a scalar or a vector."""
        match self.types.get(kind):
            case _Op.BOOL, _:
                return "bool", 1
            case _Op.INT, [bits, is_signed]:
                return f"{'int' if is_signed else 'uint'}{bits}", 1
            case _Op.FLOAT, [bits, *_]:
                return f"float{bits}", 1
            case _Op.VECTOR, [part, count]:
                return self.element(part)[0], count
        return None, 0

    def size(self, kind: int) -> int:
        match self.types[kind]:
            case _Op.INT | _Op.FLOAT, [bits, *_]:
                return bits // 8
            case _Op.VECTOR | _Op.MATRIX, [part, count]:
                return self.size(part) * (4 if count == 3 else count)
            case _Op.ARRAY, [part, length]:
                return self.size(part) * self.values.get(length, 1)
            case _Op.STRUCT, members:
                return sum(map(self.size, members))
        return 4

    def resource(self, variable: int, kind: int, storage: int) -> Resource:
        (opcode, parts), marks = self.types[kind], self.marks[variable]
        letter, dtype, name, is_read_only = "?", None, self.names[variable], _NON_WRITABLE in marks
        if opcode == _Op.IMAGE:
            letter = "s" if parts[5] == 1 else "i"
        elif opcode == _Op.STRUCT:
            letter, name = "b" if storage == _STORAGE_BUFFER else "u", name or self.names[kind, 0]
            is_read_only |= storage == _UNIFORM or all(_NON_WRITABLE in self.marks[kind, n] for n in range(len(parts)))
            if len(parts) == 1 and self.types[parts[0]][0] == _Op.RUNTIME_ARRAY:
                dtype = self.element(self.types[parts[0]][1][0])[0]
        return Resource(name, marks.get(_SET, 0), marks[_BINDING], letter, dtype, is_read_only)

    def members(self, block: int) -> dict[str, Constant]:
        elements = enumerate(map(self.element, self.types[block][1]))
        return {
            self.names[block, number]: Constant(dtype or "", count, self.marks[block, number][_OFFSET])
            for number, (dtype, count) in elements
        }


def reflect(spirv: bytes, specialized: Mapping[int, int] | None = None) -> Reflection:
    """`specialized` gives integer specialization constants by their ids, on which sizes may depend."""
    module = _Module(spirv, specialized or {})
    resources = [module.resource(*variable) for variable in module.variables if _BINDING in module.marks[variable[0]]]
    blocks = [kind for _, kind, storage in module.variables if storage == _PUSH_CONSTANT]
    return Reflection(
        module.workgroup,
        sum(module.size(kind) for _, kind, storage in module.variables if storage == _WORKGROUP),
        frozenset(_FEATURES[number] for number in module.capabilities if number in _FEATURES),
        tuple(sorted(resources, key=lambda resource: (resource.set, resource.binding))),
        module.members(blocks[0]) if blocks else {},
        module.spec_constants,
    )
