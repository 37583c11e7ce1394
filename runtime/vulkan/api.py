"""The raw API. The `vulkan` package's wrappers are slow and some of its constants are wrong, so only its
`lib` and `ffi` are used."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from vkdelegate.serialization.errors import DeviceError
from vkdelegate.serialization.systems import how_to_install

# The package knows only the names that Linux and Windows give the loader, and macOS's default folders.
_OTHER_LOADERS = (
    "libvulkan.so",  # Android
    *(
        f"{prefix}/lib/libvulkan.1.dylib"
        for prefix in filter(None, (os.environ.get("HOMEBREW_PREFIX"), "/opt/homebrew", "/usr/local"))
    ),
)


def install_driver() -> str:
    return f"For a Vulkan driver, {how_to_install('driver')}"


def _advice(result: str) -> str | None:
    return {
        "VK_ERROR_OUT_OF_DEVICE_MEMORY": 'Close other programs, or export with precision="fp16" or smaller shapes',
        "VK_ERROR_DEVICE_LOST": "Load the program again",
        "VK_ERROR_INCOMPATIBLE_DRIVER": install_driver(),
        "VK_ERROR_LAYER_NOT_PRESENT": f"For the validation layers, {how_to_install('validation layers')}",
    }.get(result)


def _open_loader() -> tuple[Any, Any]:
    """The package's declarations, and the library."""
    if sys.maxsize < 1 << 32:
        raise DeviceError(
            "this Python is 32-bit, and there the `vulkan` package gives Vulkan's handles the wrong size. "
            "Install a 64-bit Python, on a 64-bit system"
        )
    try:
        import vulkan
    except OSError as error:
        declarations = sys.modules.get("vulkan._vulkancache")  # which the package imports before it fails
        for name in _OTHER_LOADERS:
            with contextlib.suppress(OSError):
                if declarations:
                    return declarations.ffi, declarations.ffi.dlopen(name)
        raise DeviceError(f"the Vulkan loader is not installed. To get it, {how_to_install('loader')}") from error
    return vulkan.ffi, vulkan.lib


class Api:
    """Attributes are Vulkan's functions and constants, by their C names."""

    def __init__(self) -> None:
        self.ffi, self.lib = _open_loader()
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
            raise DeviceError(". ".join(filter(None, (f"Vulkan failed to {action}: {name}", _advice(name)))))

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
