"""The raw API. The `vulkan` package's wrappers are slow and some of its constants are wrong, so only its
`lib` and `ffi` are used."""

import os
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from vkdelegate.serialization.errors import DeviceError

INSTALL_DRIVER = (
    "Install your GPU's Vulkan driver (Debian and Ubuntu: `sudo apt install mesa-vulkan-drivers`, which also has "
    "a software one)"
)
_ADVICE = {
    "VK_ERROR_OUT_OF_DEVICE_MEMORY": 'Close other programs, or export with precision="fp16" or smaller shapes',
    "VK_ERROR_DEVICE_LOST": "Load the program again",
    "VK_ERROR_INCOMPATIBLE_DRIVER": INSTALL_DRIVER,
    "VK_ERROR_LAYER_NOT_PRESENT": "Install the validation layers (`sudo apt install vulkan-validationlayers`)",
}


class Api:
    """Attributes are Vulkan's functions and constants, by their C names."""

    def __init__(self) -> None:
        try:
            import vulkan
        except OSError as error:
            raise DeviceError(
                "the Vulkan loader is not installed. Install it (Debian and Ubuntu: `sudo apt install libvulkan1`)"
            ) from error
        self.ffi, self.lib = vulkan.ffi, vulkan.lib
        self._referents: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._structure_types = {
            name.removeprefix("VK_STRUCTURE_TYPE_").replace("_", ""): value
            for name, value in self.ffi.typeof("VkStructureType").relements.items()
        }

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.lib, name)
        setattr(self, name, value)
        return value

    def struct(self, kind: str, **fields: Any) -> Any:
        """A new `Vk<kind>` with its `sType` set. It keeps alive whatever its fields point at."""
        pointer = self.ffi.new(f"Vk{kind} *", {**self._structure_type(kind), **fields})
        self._referents[pointer] = fields
        return pointer

    def array(self, kind: str, items: Any) -> Any:
        array = self.ffi.new(f"{kind}[]", items)
        self._referents[array] = items
        return array

    def strings(self, names: list[str]) -> Any:
        return self.array("char *", [self.ffi.new("char[]", name.encode()) for name in names])

    def text(self, characters: Any) -> str:
        return str(self.ffi.string(characters), "utf-8", "replace")

    def check(self, result: int, action: str) -> None:
        if result < 0:
            name = self.ffi.string(self.ffi.cast("VkResult", result))
            raise DeviceError(". ".join(filter(None, (f"Vulkan failed to {action}: {name}", _ADVICE.get(name)))))

    def enumerate(self, function: Callable[..., int | None], kind: str, *arguments: Any) -> list[Any]:
        """Call a function that reports a count first and then fills an array."""
        count = self.ffi.new("uint32_t *")
        self.check(function(*arguments, count, self.ffi.NULL) or 0, f"list each {kind}")
        items = self.ffi.new(f"Vk{kind}[]", count[0])
        if header := self._structure_type(kind):
            for item in items:
                item.sType = header["sType"]
        self.check(function(*arguments, count, items) or 0, f"list each {kind}")
        # Copies, because an element of a cffi array does not keep the array alive.
        return [self.ffi.new(f"Vk{kind} *", item)[0] for item in items[0 : count[0]]]

    def extension_function(self, instance: Any, name: str) -> Any:
        return self.ffi.cast(f"PFN_{name}", self.vkGetInstanceProcAddr(instance, name.encode()))

    def _structure_type(self, kind: str) -> dict[str, int]:
        value = self._structure_types.get(kind.upper())
        return {} if value is None else {"sType": value}


_forked: list[None] = []


@cache
def api() -> Api:
    loaded = Api()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _forked.append(None))
    return loaded


def is_forked() -> bool:
    """Whether this process was forked from one that had started Vulkan. The driver's threads stayed behind."""
    return bool(_forked)


def refuse_after_fork() -> None:
    if _forked:
        raise DeviceError(
            "this process was forked after Vulkan had started, and a driver does not survive a fork. "
            'Start workers with multiprocessing\'s "spawn" method, or fork before the first `load`'
        )
