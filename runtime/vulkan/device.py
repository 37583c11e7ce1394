"""A logical device, and scopes that own what is created on it."""

import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vkdelegate.runtime.vulkan.adapter import Adapter, pick_adapter
from vkdelegate.runtime.vulkan.api import api, is_forked, refuse_after_fork
from vkdelegate.serialization.errors import DeviceError, InputError
from vkdelegate.serialization.gpu_families import GpuFamily

_log = logging.getLogger("vkdelegate")
_open_devices: dict[Adapter, "Device"] = {}
_opening = threading.Lock()


def _destroy_device(handle: Any) -> None:
    if not is_forked():
        api().vkDestroyDevice(handle, api().ffi.NULL)


def pick_queue_family(abilities: Sequence[int], gpu: GpuFamily) -> int:
    """`abilities` has the VkQueueFlags of each."""
    computing = [number for number, flags in enumerate(abilities) if flags & api().VK_QUEUE_COMPUTE_BIT]
    only_computing = [number for number in computing if not abilities[number] & api().VK_QUEUE_GRAPHICS_BIT]
    return only_computing[0] if gpu.prefers_compute_queue and only_computing else computing[0]


class Device:
    """Shared by every program of the process, and closed only once it is lost and no longer used."""

    def __init__(self, adapter: Adapter, with_statistics: bool = False) -> None:
        vk = self.vk = api()
        self.adapter = adapter
        self.is_lost = False
        self.queue_lock = threading.Lock()
        self._release_lock = threading.RLock()
        self._drains: list[threading.Thread] = []
        self._deferred: list[Callable[[], None]] = []
        families = vk.enumerate(vk.vkGetPhysicalDeviceQueueFamilyProperties, "QueueFamilyProperties", adapter.handle)
        self.family = pick_queue_family([family.queueFlags for family in families], adapter.target.traits)
        self.timestamp_bits: int = families[self.family].timestampValidBits
        priorities = vk.array("float", [1.0])
        queue = vk.struct(
            "DeviceQueueCreateInfo", queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=priorities
        )
        extensions, features = adapter.creation_request(with_statistics)
        info = vk.struct(
            "DeviceCreateInfo",
            pNext=features,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=vk.strings(extensions),
        )
        created = vk.ffi.new("VkDevice *")
        self.check(vk.vkCreateDevice(adapter.handle, info, vk.ffi.NULL, created), "open the device")
        self.handle = created[0]
        weakref.finalize(self, _destroy_device, self.handle).atexit = False
        queues = vk.ffi.new("VkQueue *")
        vk.vkGetDeviceQueue(self.handle, self.family, 0, queues)
        self.queue = queues[0]
        self.memory = vk.struct("PhysicalDeviceMemoryProperties")
        vk.vkGetPhysicalDeviceMemoryProperties(adapter.handle, self.memory)

    def check(self, result: int, action: str) -> None:
        if result < 0:
            self.is_lost |= result == self.vk.VK_ERROR_DEVICE_LOST
            self.vk.check(result, f"{action} on {self.adapter.name}")

    def abandon_work(self) -> None:
        """Stop waiting for what was submitted. Until it ends, `when_idle` frees nothing that it might be using."""
        with self._release_lock:
            drain = threading.Thread(target=self._drain, daemon=self.is_lost)  # which may never end
            self._drains.append(drain)
            drain.start()

    def abandon_work_after(self, error: BaseException) -> None:
        """When that error has cut a run short."""
        if not isinstance(error, InputError):  # which comes before the device has work, or after it
            self.abandon_work()

    def _drain(self) -> None:
        with self.queue_lock:
            self.vk.vkQueueWaitIdle(self.queue)
        with self._release_lock:
            self._drains.remove(threading.current_thread())
            while self._deferred and not self._drains:
                self._deferred.pop(0)()

    def when_idle(self, release: Callable[[], None]) -> None:
        with self._release_lock:
            if self._drains:
                self._deferred.append(release)
            else:
                release()

    def settle(self) -> None:
        """Wait for abandoned work, before touching memory that it may use."""
        if self.is_lost:
            raise DeviceError(f"{self.adapter.name} was lost, or a run on it timed out. Load the program again")
        for drain in self._drains[:]:
            drain.join()


class Scope:
    """Destroys the objects made through it, newest first, when it closes."""

    def __init__(self, device: Device) -> None:
        refuse_after_fork()
        self.device = device
        self._releases: list[Callable[[], object]] = []

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not is_forked():  # the objects are the parent's
            self.device.when_idle(self._destroy)

    def _destroy(self) -> None:
        while self._releases:
            self._releases.pop()()

    def on_close(self, release: Callable[[], object]) -> None:
        self._releases.append(release)

    def create(self, kind: str, **fields: Any) -> Any:
        """Call `vkCreate<kind>` with a `Vk<kind>CreateInfo` of `fields`."""
        vk, device = self.device.vk, self.device.handle
        created = vk.ffi.new(f"Vk{kind} *")
        result = getattr(vk, f"vkCreate{kind}")(device, vk.struct(f"{kind}CreateInfo", **fields), vk.ffi.NULL, created)
        self.device.check(result, f"create a {kind}")
        return self.adopt(kind, created[0])

    def adopt(self, kind: str, handle: Any) -> Any:
        destroy = getattr(self.device.vk, "vkFreeMemory" if kind == "Memory" else f"vkDestroy{kind}")
        self.on_close(partial(destroy, self.device.handle, handle, self.device.vk.ffi.NULL))
        return handle


def open_device(wanted: int | str | None = None) -> Device:
    refuse_after_fork()
    with _opening:
        adapter = pick_adapter(wanted)
        if adapter not in _open_devices or _open_devices[adapter].is_lost:
            if adapter.kind == "software" and wanted is None and adapter not in _open_devices:
                _log.warning(
                    "Only a software Vulkan device was found (%s), so runs will be slow. "
                    "Install your GPU's Vulkan driver to use the GPU.",
                    adapter.name,
                )
            _open_devices[adapter] = Device(adapter)
        return _open_devices[adapter]
