"""The resources of one shader, and the device features that reaching them takes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vkdelegate.compiler.codegen.images import ImageAccess, Images
from vkdelegate.compiler.ir.expressions import Tensor
from vkdelegate.compiler.ir.layout import Storage, Storages, page_bytes, pages
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.plan import Role
from vkdelegate.serialization.symbolic import Symbol
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.dtypes import GLSL_TYPES

Resource = Tensor | Role

_ELEMENT_BYTES = {"uint8_t": 1, "uint16_t": 2, "uint": 4, "uvec2": 8, "uvec4": 16}


class Binding(NamedTuple):
    resource: Resource
    page: int = 0  # a tensor beyond the device's buffer range takes several bindings


class Surroundings(NamedTuple):
    """What the shaders of a plan share."""

    storages: Storages
    target: Target
    images: Images
    symbols: Sequence[Symbol] = ()
    pushed: Mapping[Symbol, int] = {}  # the place of each among the push constants
    faults: Sequence[str] = ()
    measures: Mapping[Symbol, Tensor] = {}


class Bindings:
    """Resources are named by their number, so that equal layers give equal source and no model text enters it."""

    def __init__(self, surroundings: Surroundings, written: Iterable[Tensor]) -> None:
        self.features: set[str] = set()
        self.uses_longs = False
        self.pushed_numbers: set[int] = set()
        self.measured: dict[Symbol, str] = {}  # how to read each, in the order of their numbers
        self._storages, self.target, self._images, self._symbols, self._pushed, self._faults, self._measures = (
            surroundings
        )
        self._written: set[Resource] = {*written, Role.FAULT}
        self._numbers: dict[Binding, int] = {}
        self._kinds: dict[Binding, str] = {}
        self._declarations: dict[str, str] = {}

    @property
    def bound(self) -> tuple[Binding, ...]:
        return tuple(self._numbers)

    @property
    def kinds(self) -> str:
        return "".join(self._kinds.get(binding, "b") for binding in self._numbers)

    @property
    def declarations(self) -> list[str]:
        return list(self._declarations.values())

    def storage(self, tensor: Tensor) -> Storage:
        return self._storages[tensor]

    def compute_type(self, dtype: str) -> str:
        kind = GLSL_TYPES[dtype]
        self.uses_longs |= dtype in ("int64", "uint64")
        if kind.feature:
            self.features.add(kind.feature)
        return kind.compute

    def size(self, symbol: Symbol) -> str:
        if symbol in self._pushed:
            self.pushed_numbers.add(number := self._pushed[symbol])
            return f"pushed_size{number}"
        if symbol in self._measures:
            # In a branch that is not taken, the tensor may hold anything.
            word = self.read(self._measures[symbol], "uint", "0")
            self.measured[symbol] = f"clamp(int({word}), {symbol.low}, {symbol.high})"
            return f"measured_size{list(self.measured).index(symbol)}"
        return f"{self._array(Binding(Role.SIZES), 'int')}[{self._symbols.index(symbol)}]"

    def fail(self, fault: str) -> str:
        """A statement that fails the run."""
        return f"{self._array(Binding(Role.FAULT), 'uint')}[0] = {self._faults.index(fault) + 1}u;"

    def _sparing_state(self, tensor: Tensor, statement: str) -> str:
        """A run that has failed leaves state alone; see Fault in plan.fbs."""
        if not self._faults or not tensor.state:
            return statement
        words = self._array(Binding(Role.FAULT), "uint")
        return f"if ({words}[0] == 0u) {{ {words}[1] = 1u; {statement} }}"

    def read(self, tensor: Tensor, element: str, at: str) -> str:
        """An expression for entry `at` of the tensor's memory, seen as an array of `element`."""
        if tensor in self._images.layouts:
            return f"{self._image(tensor, 's').reader(element)}({at})"
        arrays = self._arrays(tensor, element)
        if len(arrays) == 1:
            return f"{arrays[0]}[{at}]"
        body = self._by_page(arrays, _ELEMENT_BYTES[element], "return {array}[{at}];")
        self._declarations[f"read_{arrays[0]}"] = f"{element} read_{arrays[0]}(int at) {{\n{body}\n}}"
        return f"read_{arrays[0]}({at})"

    def write(self, tensor: Tensor, element: str, at: str, value: str) -> str:
        """A statement that writes whole words."""
        if self._images.claim(tensor, element, self.kinds.count("i")):
            return f"{self._image(tensor, 'i').writer(element)}({at}, {value});"
        return self._write(tensor, element, _ELEMENT_BYTES[element], "{array}[{at}] = {value};", at, element, value)

    def write_element(self, tensor: Tensor, at: str, bits: str) -> str:
        """A statement that writes one element and leaves its neighbours alone."""
        width = BITS[self.storage(tensor).dtype]
        if width >= 32:
            return self.write(tensor, "uint" if width == 32 else "uvec2", at, bits)
        element, statement = "uint", f"STORE_BITS({{array}}, {{at}}, {width}, {{value}});"
        if f"storage{width}" in self.target.features:
            self.features.add(f"storage{width}")
            element, statement = f"uint{width}_t", f"{{array}}[{{at}}] = uint{width}_t({{value}});"
        return self._write(tensor, element, width / 8, statement, at, "uint", bits)

    def _write(self, tensor: Tensor, element: str, size: float, statement: str, at: str, kind: str, value: str) -> str:
        arrays = self._arrays(tensor, element)
        if len(arrays) == 1:
            return self._sparing_state(tensor, statement.format(array=arrays[0], at=at, value=value))
        body = self._by_page(arrays, size, statement)
        self._declarations[f"write_{arrays[0]}"] = f"void write_{arrays[0]}(int at, {kind} value) {{\n{body}\n}}"
        return self._sparing_state(tensor, f"write_{arrays[0]}({at}, {value});")

    def _by_page(self, arrays: Sequence[str], entry_bytes: float, statement: str) -> str:
        entries = int(page_bytes(self.target) / entry_bytes)
        conditions = [*(f"if (at < {entries * (page + 1)}) " for page in range(len(arrays) - 1)), ""]
        return "  " + "\n  else ".join(
            condition + statement.format(array=array, at=f"at - {entries * page}", value="value")
            for page, (array, condition) in enumerate(zip(arrays, conditions))
        )

    def _arrays(self, tensor: Tensor, element: str) -> list[str]:
        count = pages(self.storage(tensor).size, self.target)
        return [self._array(Binding(tensor, page), element) for page in range(count)]

    def _array(self, binding: Binding, element: str) -> str:
        """The name under which the buffer is an array of `element`. One buffer may have several."""
        resource, number = binding.resource, self._numbers.setdefault(binding, len(self._numbers))
        name = f"{resource.value if isinstance(resource, Role) else f'buffer{number}'}_{element}"
        access = "" if resource in self._written else "readonly "
        self._declarations[name] = f"layout(binding = {number}) {access}buffer Block_{name} {{ {element} {name}[]; }};"
        return name

    def _image(self, tensor: Tensor, kind: str) -> ImageAccess:
        self._kinds[Binding(tensor)] = kind
        number = self._numbers.setdefault(Binding(tensor), len(self._numbers))
        return ImageAccess(self._images.layouts[tensor], number, self._declarations)
