"""Reads the parts of an ExecuTorch program that a delegate-only runtime needs, without copying weights.

The numbers passed to `Table` are field positions in ExecuTorch's program schema, which only ever appends.
"""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.serialization.appendix import decode_appendix, encode_appendix
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.errors import FormatError, InputError, damaged
from vkdelegate.serialization.external import read_ptd
from vkdelegate.serialization.files import check_still_mapped, map_file
from vkdelegate.serialization.graph import BACKEND_ID, EXECUTORCH_BACKEND_ID, MAX_RANK
from vkdelegate.serialization.numbers import NUMBER_OPERATORS
from vkdelegate.serialization.tables import Table, span, unpack

Source = str | os.PathLike[str] | bytes | bytearray | memoryview
DataPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None

SCALAR_TYPES = {
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    9: "complex64",
    11: "bool",
    15: "bfloat16",
    27: "uint16",
    28: "uint32",
    29: "uint64",
}
_IDENTIFIER = b"ET12"
_TENSOR = 5
_NUMBER_CODES = {2: "q", 3: "?", 4: "d"}
_KERNEL_CALL, _DELEGATE_CALL, _FREE_CALL = 1, 2, 5
_SEGMENT_BASE_POSITION = 24


@dataclass(frozen=True)
class Slot:
    """An entry of a method's value table. `shape` holds upper bounds when `is_dynamic`."""

    dtype: str | None = None
    shape: tuple[int, ...] = ()
    dim_order: tuple[int, ...] = ()
    is_dynamic: bool = False
    constant: NDArray[Any] | None = None

    @property
    def is_computed(self) -> bool:
        return self.dtype is not None and self.constant is None


@dataclass(frozen=True)
class DelegateCall:
    backend: str
    payload: memoryview
    arguments: tuple[int, ...]  # slots of the inputs, then of the outputs


@dataclass(frozen=True)
class NumberCall:
    operator: str  # one of NUMBER_OPERATORS
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Method:
    name: str
    slots: tuple[Slot, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    calls: tuple[DelegateCall, ...]
    foreign: tuple[str, ...]  # CPU operators, other delegates and control flow
    writes: tuple[tuple[int, int], ...]  # the slot of each input that it mutates, and that of the new value
    numbers: Mapping[int, NumberCall]  # by the slot of the result
    keeps_state: bool  # whether ExecuTorch holds a buffer that it mutates
    structure: tuple[str, ...]  # ExecuTorch's notes on how the arguments nest, and the result


class ProgramFile:
    def __init__(self, source: Source, external: DataPaths = ()) -> None:
        """`external` are .ptd files. By default it is the one with the program's own name, if there is one."""
        if isinstance(source, bytes | bytearray | memoryview):
            self.path, self.data = None, memoryview(source)
        else:
            self.path, self.data = os.fspath(source), map_file(os.fspath(source))
        self.name = self.path or "the given data"
        if bytes(self.data[4:6]) == _IDENTIFIER[:2] and bytes(self.data[4:8]) != _IDENTIFIER:
            raise FormatError(
                f"{self.name} is damaged, or is an ExecuTorch program of another format than {_IDENTIFIER.decode()}. "
                "Export it again with ExecuTorch 1.5 or 1.6"
            )
        if bytes(self.data[4:8]) != _IDENTIFIER:
            raise FormatError(f"{self.name} is not an ExecuTorch program. Make one with `vkdelegate export`")
        paths = [external] if isinstance(external, str | os.PathLike) else list(external or ())
        beside = [Path(self.path).with_suffix(".ptd")] if self.path else []
        self.external_paths = [os.fspath(path) for path in paths or filter(Path.is_file, beside)]
        self._external = {key: data for path in self.external_paths for key, data in read_ptd(path).items()}
        try:
            self._read()
        except (LookupError, ValueError) as error:
            raise FormatError(f"{self.name}: {damaged('it refers to a missing part')}") from error
        except FormatError as error:
            raise FormatError(f"{self.name}: {error}") from error

    def method(self, name: str) -> Method:
        if name not in self.methods:
            raise InputError(f"the program has no method '{name}'. It has: {', '.join(self.methods)}")
        return self.methods[name]

    def weight(self, key: str) -> memoryview:
        found = self.named_data.get(key, self._external.get(key))
        if found is None:
            raise FormatError(
                f"{self.name} lacks the data of weight {key}. If it was exported with its weights in .ptd files, "
                "name those with `data=` or `--data`"
            )
        check_still_mapped(found)
        return found

    def with_appendix(self, entries: Mapping[str, bytes]) -> list[bytes | memoryview]:
        """The pieces of this file, with `entries` in place of its appendix."""
        appendix = encode_appendix(self.data[: self._base], entries) if self._base else b""
        return [self.data[: self._end], appendix]

    def _read(self) -> None:
        self._root = Table(self.data)
        has_segments = bytes(self.data[8:10]) == b"eh"
        self._base = unpack(self.data, _SEGMENT_BASE_POSITION, "Q") if has_segments else 0
        places = [(self._base + segment.scalar(0, "Q"), segment.scalar(1, "Q")) for segment in self._root.tables(4)]
        self._segments = [span(self.data, *place) for place in places]
        self._end = max(map(sum, places), default=self._base) if self._base else len(self.data)
        self.appendix = decode_appendix(self.data[: self._base], self.data[self._end :])
        self.named_data: dict[str, memoryview] = {
            item.string(0): self._segments[item.scalar(1, "I")] for item in self._root.tables(7)
        }
        self.methods = {method.name: method for method in map(self._method, self._root.tables(1))}
        for method in self.methods.values():
            _check_references(method)

    def _method(self, plan: Table) -> Method:
        operators = [".".join(filter(None, (op.string(0), op.string(1)))) for op in plan.tables(6)]
        delegates = plan.tables(7)
        inputs, outputs = plan.scalars(3, "i"), plan.scalars(4, "i")
        calls, foreign, written, numbers, kept = [], [], {}, {}, []
        for instruction in (item for chain in plan.tables(5) for item in chain.tables(2)):
            kind, body = instruction.scalar(0, "B"), instruction.required(1)
            if kind == _KERNEL_CALL:
                name, arguments = operators[body.scalar(0, "i")], body.scalars(1, "i")
                if name == "aten::copy_" and arguments[0] in inputs:
                    written[arguments[0]] = arguments[1]
                elif name == "aten::copy_":
                    kept.append(arguments[0])
                elif name in NUMBER_OPERATORS:
                    numbers[arguments[-1]] = NumberCall(name, arguments[:-1])
                else:
                    foreign.append(name)
            elif kind == _DELEGATE_CALL:
                delegate = delegates[body.scalar(0, "i")]
                if delegate.string(0) in (BACKEND_ID, EXECUTORCH_BACKEND_ID):
                    calls.append(
                        DelegateCall(delegate.string(0), self._payload(delegate.required(1)), body.scalars(1, "i"))
                    )
                else:
                    foreign.append(f"the {delegate.string(0)} delegate")
            elif kind != _FREE_CALL:
                foreign.append("control flow")
        slots = tuple(map(self._slot, plan.tables(2)))
        # ExecuTorch lists the mutated inputs before the model's own results.
        writes = tuple((slot, written[slot]) for slot in outputs[: len(written)])
        results = outputs[len(writes) :]
        # A copy of no elements is the anchor of backend/anchor.py.
        state = ["aten::copy_" for slot in kept if 0 not in slots[slot].shape]
        structure = (notes.string(0), notes.string(1)) if (notes := plan.table(1)) else ()
        return Method(
            plan.string(0),
            slots,
            inputs,
            results,
            tuple(calls),
            (*foreign, *state),
            writes,
            numbers,
            bool(state),
            structure,
        )

    def _payload(self, reference: Table) -> memoryview:
        index = reference.scalar(1, "I")
        payload: memoryview = self._segments[index] if reference.scalar(0, "B") else self._root.tables(3)[index].blob(0)
        return payload

    def _slot(self, value: Table) -> Slot:
        kind = value.scalar(0, "B")
        if kind in _NUMBER_CODES:
            number = np.array(value.required(1).scalar(0, _NUMBER_CODES[kind]))
            return Slot(constant=number)
        if kind != _TENSOR:
            return Slot()
        tensor = value.required(1)
        dtype, shape = SCALAR_TYPES.get(tensor.scalar(0, "B")), tensor.scalars(2, "i")
        order = tensor.scalars(3, "B")
        if len(shape) > MAX_RANK:
            raise FormatError(f"a tensor has rank {len(shape)}, and the limit is {MAX_RANK}")
        if sorted(order) != list(range(len(shape))) or min(shape, default=0) < 0:
            raise damaged("a tensor's shape is impossible")
        data_index, is_mutable = tensor.scalar(5, "I"), tensor.table(6) is not None
        extra = tensor.table(9)
        external_key = extra.string(1) if extra and extra.scalar(2, "B") else None
        if dtype is None or is_mutable or not (data_index or external_key in self._external):
            return Slot(dtype, shape, order, tensor.scalar(8, "B") != 0)
        if external_key:
            segment, offset = self._external[external_key], 0
        else:
            constants = self._root.required(5)
            segment, offset = self._segments[constants.scalar(0, "I")], constants.scalars(1, "Q")[data_index]
        stored = span(segment, offset, math.prod(shape) * NUMPY_DTYPES[dtype].itemsize)
        array = np.frombuffer(stored, NUMPY_DTYPES[dtype]).reshape([shape[axis] for axis in order])
        return Slot(dtype, shape, order, constant=array.copy().transpose(np.argsort(order)))


def _check_references(method: Method) -> None:
    """Every slot that is named exists, and a method that only we run defines each before it is read."""
    defined = {*method.inputs, *(number for number, slot in enumerate(method.slots) if not slot.is_computed)}
    results = (
        *(source for _, source in method.writes),
        *method.outputs,
        *(slot for number in method.numbers.values() for slot in number.operands),
    )
    named = (*method.inputs, *results, *(slot for call in method.calls for slot in call.arguments))
    if not all(0 <= slot < len(method.slots) for slot in named):
        raise LookupError
    defined.update(slot for call in method.calls for slot in call.arguments)
    if not method.foreign and not defined.issuperset(results):
        raise LookupError
