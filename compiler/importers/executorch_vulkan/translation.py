"""Turns a blob into one of our graphs."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vkdelegate.compiler.importers.executorch_vulkan.shapes import result_shapes
from vkdelegate.compiler.ops import LOWERINGS
from vkdelegate.serialization.errors import UnsupportedError, damaged
from vkdelegate.serialization.executorch_blob import Blob, Call, IntegerEntry, ListEntry, TensorEntry
from vkdelegate.serialization.graph import Graph, Node, Precision, Value, WeightData
from vkdelegate.serialization.symbolic import Dim, Shape, Symbol, atoms, lower, maximum, minimum

TRAINING = ("adamw_step", "fused_ce", "linear_dW", "linear_q4gsw_backward", "q4gsw_requant")

_ARITHMETIC: dict[str, Callable[[Any, Any], Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "sym_min": minimum,
    "sym_max": maximum,
}
# These only feed assertions about sizes, which the shape rules stand in for.
_CHECKS = (
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "_check",
    "_assert_scalar",
    "sym_constrain_range_for_size",
    "sym_constrain_range",
)
_OWN = ("prepack", "sym_size", "select_as_symint", "update_cache", "custom_sdpa", "sdpa_with_kv_cache")
_POSITION_ARGUMENTS = {"update_cache": 2, "custom_sdpa": 3, "sdpa_with_kv_cache": 5, "apply_rotary_emb_hf": 4}


def short_name(op: str) -> str:
    """Some names have a namespace and an overload, some only one of them, and Python's own have neither."""
    parts = op.rpartition("::")[2].split(".")
    return parts[1] if len(parts) > 2 or parts[0] == "llama" else parts[0]


def _full_name(op: str) -> str:
    return op if op.count(".") == 2 else f"et_vk.{short_name(op)}.default"


def refusal(op: str) -> str | None:
    name = short_name(op)
    if name in TRAINING:
        return "it is a training operator, and vkdelegate only runs inference"
    is_known = name in _OWN or _full_name(op) in LOWERINGS or (op.count(".") < 2 and name in (*_ARITHMETIC, *_CHECKS))
    return None if is_known else "this vkdelegate does not know it. Upgrade vkdelegate"


def check_operators(blob: Blob) -> None:
    for call in blob.calls:
        if reason := refusal(call.op):
            raise UnsupportedError(f"cannot run {call.op}: {reason}")


def size_inputs(blob: Blob) -> set[int]:
    """The integer inputs that may set shapes. The others are positions in a cache, which stay data."""
    integers = {number for number in blob.inputs if isinstance(blob.entries[number], IntegerEntry)}
    positions = {
        c.arguments[_POSITION_ARGUMENTS[name]] for c in blob.calls if (name := short_name(c.op)) in _POSITION_ARGUMENTS
    }
    return (
        integers - positions - {call.arguments[0] for call in blob.calls if short_name(call.op) == "select_as_symint"}
    )


@dataclass(frozen=True)
class _Position:
    """An integer that is read from a tensor of one element, plus a size."""

    source: Value
    offset: Dim = 0


class BlobTranslator:
    """`sizes` has each tensor input's shape and each size input's value. Without it, shapes are as recorded."""

    def __init__(self, blob: Blob, name: str, sizes: Mapping[int, Any] | None) -> None:
        self._blob, self._name, self._sizes = blob, name, sizes
        self._current: dict[int, Any] = {}
        self._states: dict[int, Value] = {}  # constants that are written to
        self._constants: dict[int, int] = {}  # from a prepacked tensor's number to its constant's
        self._nodes: list[Node] = []
        self._values: list[Value] = []
        self._is_halved = blob.is_forced_to_half
        self._size_inputs = size_inputs(blob)

    def graph(self) -> Graph:
        blob = self._blob
        inputs = tuple(self._input(position, number) for position, number in enumerate(blob.inputs))
        for call in blob.calls:
            self._translate(call)
        outputs = tuple(self._output(self._read(number)) for number in blob.outputs)
        dims = (dim for value in inputs for dim in (*value.shape, value.equals or 0))
        symbols = sorted({atom for dim in dims for atom in atoms(dim) if isinstance(atom, Symbol)}, key=repr)
        updates = tuple((state, self._current[number]) for number, state in self._states.items())
        precision: Precision = "fp16" if self._is_halved else "fp32"
        return Graph(precision, tuple(symbols), tuple(self._values), tuple(self._nodes), inputs, outputs, updates)

    def _value(self, dtype: str, shape: Shape, name: str = "", **rest: Any) -> Value:
        self._values.append(Value(name or f"value{len(self._values)}", dtype, tuple(shape), **rest))
        return self._values[-1]

    def _state_name(self, number: int) -> str:
        """Unlike ours, these files share no state between their delegate calls."""
        return f"{self._name}/{number}"

    def _input(self, position: int, number: int) -> Value:
        entry, name, given = self._blob.entries[number], f"input_{position}", (self._sizes or {}).get(number)
        if isinstance(entry, TensorEntry):
            value = self._current[number] = self._value(entry.dtype, entry.shape if given is None else given, name)
        elif number in self._size_inputs:
            self._current[number] = 1 if given is None else given
            value = self._value("int64", (), name, equals=self._current[number])
        else:
            value = self._value("int64", (), name)
            self._current[number] = _Position(value)
        return value

    def _output(self, result: Any) -> Value:
        if isinstance(result, _Position):
            return self._emit("aten.add.Scalar", "int64", (), result.source, result.offset, 1)
        return result if isinstance(result, Value) else self._value("int64", (), equals=result)

    def _read(self, number: int) -> Any:
        number = self._constants.get(number, number)
        entry = self._blob.entries[number]
        if number in self._current:
            return self._current[number]
        if isinstance(entry, ListEntry):
            return tuple(map(self._read, entry.members))
        if isinstance(entry, TensorEntry) and entry.key:
            dtype = "float32" if self._is_halved and entry.dtype == "float16" else entry.dtype
            self._current[number] = self._value(
                dtype, entry.shape, self._state_name(number), data=WeightData(entry.key, entry.stored_dtype)
            )
            return self._current[number]
        if isinstance(entry, TensorEntry | IntegerEntry):
            raise damaged("its Vulkan graph uses a value before making it")
        return entry

    def _emit(self, op: str, dtype: str, shape: Shape, *arguments: Any) -> Value:
        result = self._value(dtype, shape)
        self._nodes.append(Node(op, {str(n): argument for n, argument in enumerate(arguments)}, (result,)))
        return result

    def _start(self, position: Any) -> Value:
        """A position as a tensor of one element."""
        if isinstance(position, _Position):
            return self._emit("aten.add.Scalar", "int64", (1,), position.source, position.offset, 1)
        return self._emit("aten.full.default", "int64", (1,), (1,), position)

    def _writable(self, number: int) -> int:
        """A constant that is written to becomes state."""
        number = self._constants.get(number, number)
        entry = self._blob.entries[number]
        if isinstance(entry, TensorEntry) and entry.key and number not in self._states:
            self._states[number] = self._read(number)
        return number

    def _update_cache(self, new: Value, number: int, position: Any) -> Value:
        number = self._writable(number)
        cache, length = self._read(number), new.shape[1]
        if (new.shape[0], *new.shape[2:]) != (cache.shape[0], *cache.shape[2:]):
            raise ValueError(f"{list(new.shape)} does not fit a cache of {list(cache.shape)}")
        steps = self._emit("aten.arange.start_step", "int64", (length,), 0, length, 1)
        places = self._emit("aten.add.Tensor", "int64", (length,), steps, self._start(position), 1)
        updated = self._emit("aten.index_put.default", cache.dtype, cache.shape, cache, (None, places), new, False)
        self._current[number] = updated
        return updated

    def _translate(self, call: Call) -> None:
        name, numbers = short_name(call.op), call.arguments
        if name == "prepack":
            self._constants[call.result] = self._constants.get(numbers[0], numbers[0])
        elif name == "update_cache":
            self._update_cache(self._read(numbers[0]), numbers[1], self._read(numbers[2]))
            self._current[call.result] = None
        elif name == "sdpa_with_kv_cache":
            query, key, value, position, _, *options = map(self._read, (*numbers[:3], *numbers[5:]))
            caches = [self._update_cache(new, number, position) for new, number in zip((key, value), numbers[3:5])]
            self._operator("et_vk.custom_sdpa.default", [query, *caches, position, *options], call.result)
        elif isinstance(self._blob.entries[call.result], TensorEntry | ListEntry):
            op = _full_name(name if name == "custom_sdpa" else call.op)
            self._operator(op, list(map(self._read, numbers)), call.result)
        else:
            self._current[call.result] = None if name in _CHECKS else self._integer(name, *map(self._read, numbers))

    def _integer(self, name: str, first: Any, *rest: Any) -> Any:
        if name == "sym_size":
            return first.shape[rest[0]]
        if name in ("select_as_symint", "select_copy"):
            if isinstance(first, _Position):
                return first
            picked = self._emit(
                "aten.select.int",
                first.dtype,
                result_shapes("aten.select_copy.int", (), [first, *rest])[0],
                first,
                *rest,
            )
            return _Position(self._emit("aten.view.default", first.dtype, (), picked))
        (second,) = rest
        if not isinstance(first, _Position) and not isinstance(second, _Position):
            return _ARITHMETIC[name](first, second)
        if name == "add" and not isinstance(first, _Position):
            first, second = second, first
        if name in ("add", "sub") and not isinstance(second, _Position):
            return replace(first, offset=_ARITHMETIC[name](first.offset, second))
        if name == "sub" and isinstance(first, _Position) and first.source is second.source:
            return first.offset - second.offset
        raise UnsupportedError(f"cannot run {name} on an integer that is read from a tensor. Export the model again")

    def _with_positions(self, op: str, arguments: list[Any]) -> tuple[str, list[Any]]:
        """Operators take a position as a tensor."""
        name = short_name(op)
        if name in _POSITION_ARGUMENTS:
            at = _POSITION_ARGUMENTS[name]
            arguments[at] = self._start(arguments[at])
        elif name == "slice_copy" and all(isinstance(end, _Position) for end in arguments[2:4]) and arguments[4] == 1:
            length = self._integer("sub", arguments[3], arguments[2])
            return "et_vk.narrow_at.default", [*arguments[:2], self._start(arguments[2]), length]
        elif name in ("scalar_tensor", "full") and isinstance(filled := arguments[name == "full"], _Position):
            return "aten.expand_copy.default", [self._output(filled), arguments[0] if name == "full" else ()]
        if any(isinstance(x, _Position) for item in arguments for x in (item if isinstance(item, tuple) else [item])):
            raise UnsupportedError(f"cannot run {op} on an integer that is read from a tensor. Export the model again")
        return op, arguments

    def _operator(self, op: str, arguments: list[Any], result: int) -> None:
        declared = self._blob.entries[result]
        numbers = declared.members if isinstance(declared, ListEntry) else (result,)
        entries = [entry for number in numbers if isinstance(entry := self._blob.entries[number], TensorEntry)]
        op, arguments = self._with_positions(op, arguments)
        if short_name(op) == "choose_qparams_affine":
            arguments[3] = "int8"  # the files hold no dtypes, and their backend quantizes to no other
        recorded: Sequence[Shape] = [entry.shape for entry in entries]
        is_fixed = self._sizes is None or (short_name(op) == "arange" and any(isinstance(x, float) for x in arguments))
        shapes = recorded if is_fixed else result_shapes(op, recorded[0], arguments)
        if any(lower(size) < 0 for shape in shapes for size in shape):
            raise ValueError(f"the input of {op} is too small")
        results = tuple(self._value(entry.dtype, shape) for entry, shape in zip(entries, shapes))
        self._nodes.append(Node(op, {str(n): argument for n, argument in enumerate(arguments)}, results))
        # A result that takes a constant's place is how `alias_buffer_mutations` writes to a buffer.
        self._current.update((self._writable(number), value) for number, value in zip(numbers, results))
