"""A loaded .pte."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.arguments import as_array
from vkdelegate.runtime.executable import Executable
from vkdelegate.runtime.plans import plan_for
from vkdelegate.runtime.vulkan.device import Scope, open_device
from vkdelegate.runtime.weights import Weights
from vkdelegate.serialization.errors import InputError, UnsupportedError
from vkdelegate.serialization.pte import Method, ProgramFile, Source
from vkdelegate.shaders.toolchain import Progress


class LoadedMethod:
    """A method whose every instruction is a call to this delegate."""

    def __init__(self, method: Method, executables: Sequence[Executable]) -> None:
        self.method, self.executables = method, executables
        self._ports = {
            slot: port
            for call, executable in zip(method.calls, executables)
            for slot, port in zip(call.arguments, executable.plan.inputs)
        }

    def input_name(self, number: int) -> str:
        port = self._ports.get(self.method.inputs[number])
        return port.name if port else f"#{number}"

    def run(self, given: Sequence[Any]) -> list[NDArray[Any]]:
        method = self.method
        if len(given) != len(method.inputs):
            names = ", ".join(map(self.input_name, range(len(method.inputs))))
            raise InputError(f"'{method.name}' takes {len(method.inputs)} input(s) ({names}), but got {len(given)}")
        values = dict(zip(method.inputs, given))
        for number, slot in enumerate(method.inputs):
            if slot not in self._ports:
                values[slot] = self._check_undelegated(number, values[slot])

        def value(slot: int) -> Any:
            return values[slot] if slot in values else method.slots[slot].constant

        made: dict[int, NDArray[Any]] = {}
        for call, executable in zip(method.calls, self.executables):
            count = len(executable.plan.inputs)
            made.update(zip(call.arguments[count:], executable.run([value(slot) for slot in call.arguments[:count]])))
            values.update(made)
        # Popping hands out each fresh array once; anything else is copied, so that the caller owns it.
        return [made.pop(slot) if slot in made else np.array(value(slot)) for slot in method.outputs]

    def _check_undelegated(self, number: int, given: Any) -> Any:
        """An input that no kernel reads: it is unused, returned as it is, or a number fixed at export."""
        slot, name = self.method.slots[self.method.inputs[number]], self.input_name(number)
        if slot.dtype is None:
            if slot.constant is not None and not np.array_equal(given, slot.constant):
                raise InputError(f"input '{name}' was fixed to {slot.constant} at export, but is {given!r}")
            return given
        array = as_array(given, name, slot.dtype, slot.shape)
        if array.shape != slot.shape and not slot.is_dynamic:
            raise InputError(f"input '{name}' must have shape {list(slot.shape)}, but has {list(array.shape)}")
        return array


class Program:
    """A model on a Vulkan device. Make one with `load`. Threads may share it; their runs take turns."""

    def __init__(self, file: ProgramFile, device: int | str | None, progress: Progress | None) -> None:
        for method in file.methods.values():
            if method.foreign:
                raise UnsupportedError(
                    f"'{method.name}' in {file.name} is not wholly delegated to vkdelegate. It also needs: "
                    f"{', '.join(dict.fromkeys(method.foreign))}. The export's report says why they stayed on the CPU"
                )
        opened = open_device(device)
        self._device_name = opened.adapter.name
        self._lock = threading.Lock()
        scope = Scope(opened)
        self._release = weakref.finalize(self, scope.close)
        self._weights = Weights(scope, file.weight)

        def executable(graph: memoryview) -> Executable:
            return Executable(plan_for(graph, opened.adapter.target, progress), self._weights, progress)

        try:
            self._methods = {
                name: LoadedMethod(method, [executable(call.payload) for call in method.calls])
                for name, method in file.methods.items()
            }
        except BaseException:
            self._release()
            raise

    @property
    def device_name(self) -> str:
        return self._device_name

    def run(self, *inputs: Any, method: str = "forward") -> list[NDArray[Any]]:
        """Run `method` on numpy arrays. The outputs are new arrays, in the order of the flattened result."""
        with self._lock:
            return self._method(method).run(inputs)

    def close(self) -> None:
        """Free the device's memory. Closing twice does no harm."""
        with self._lock:
            self._release()

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _method(self, name: str) -> LoadedMethod:
        if not self._release.alive:
            raise InputError("the program is closed. Load it again")
        if name not in self._methods:
            raise InputError(f"the program has no method '{name}'. It has: {', '.join(self._methods)}")
        return self._methods[name]


def load(source: Source, *, device: int | str | None = None) -> Program:
    """Load a .pte from a path or from bytes.

    `device` is a device's number, or part of its name. By default a real GPU is preferred to a software one.
    """
    return Program(ProgramFile(source), device, None)
