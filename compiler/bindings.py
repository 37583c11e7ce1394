"""The buffers of one shader, and the device features that reaching them takes."""

from collections.abc import Iterable, Sequence

from vkdelegate.compiler.ir import Tensor
from vkdelegate.compiler.layout import Storage, Storages
from vkdelegate.serialization.dtypes import ITEMSIZE
from vkdelegate.serialization.plan import Role
from vkdelegate.serialization.symbolic import Symbol
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.dtypes import GLSL_TYPES

Resource = Tensor | Role


class Bindings:
    """Buffers are named by their number, so that equal layers give equal source and no model text enters it."""

    def __init__(
        self, storages: Storages, written: Iterable[Tensor], symbols: Sequence[Symbol], target: Target
    ) -> None:
        self.features: set[str] = set()
        self._storages, self._symbols, self._target = storages, symbols, target
        self._written: set[Resource] = {*written, Role.FAULT}
        self._numbers: dict[Resource, int] = {}
        self._declarations: dict[str, str] = {}

    @property
    def resources(self) -> tuple[Resource, ...]:
        return tuple(self._numbers)

    @property
    def declarations(self) -> list[str]:
        return list(self._declarations.values())

    def storage(self, tensor: Tensor) -> Storage:
        return self._storages[tensor]

    def compute_type(self, dtype: str) -> str:
        kind = GLSL_TYPES[dtype]
        if kind.feature:
            self.features.add(kind.feature)
        return kind.compute

    def array(self, resource: Resource, element: str) -> str:
        """The name under which the buffer is an array of `element`. One buffer may have several."""
        number = self._numbers.setdefault(resource, len(self._numbers))
        name = f"{resource.value if isinstance(resource, Role) else f'buffer{number}'}_{element}"
        access = "" if resource in self._written else "readonly "
        self._declarations[name] = f"layout(binding = {number}) {access}buffer Block_{name} {{ {element} {name}[]; }};"
        return name

    def size(self, symbol: Symbol) -> str:
        return f"{self.array(Role.SIZES, 'int')}[{self._symbols.index(symbol)}]"

    def fault(self) -> str:
        return f"{self.array(Role.FAULT, 'uint')}[0]"

    def store_element(self, tensor: Tensor, address: str, bits: str) -> str:
        """A statement that writes one element and leaves its neighbours alone."""
        width = ITEMSIZE[self.storage(tensor).dtype] * 8
        if width >= 32:
            return f"{self.array(tensor, 'uint' if width == 32 else 'uvec2')}[{address}] = {bits};"
        if f"storage{width}" in self._target.features:
            self.features.add(f"storage{width}")
            return f"{self.array(tensor, f'uint{width}_t')}[{address}] = uint{width}_t({bits});"
        return f"STORE_BITS({self.array(tensor, 'uint')}, {address}, {width}, {bits});"
