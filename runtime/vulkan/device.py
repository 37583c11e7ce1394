"""A logical device, and scopes that own what is created on it."""

import logging
import threading
from contextlib import ExitStack
from typing import Any

from vkdelegate.runtime.vulkan.adapter import Adapter, pick_adapter
from vkdelegate.runtime.vulkan.api import api

_log = logging.getLogger("vkdelegate")
_open_devices: dict[Adapter, "Device"] = {}
_opening = threading.Lock()


class Device:
    """Shared by every program of the process, and never closed unless it is lost."""

    def __init__(self, adapter: Adapter) -> None:
        vk = self.vk = api()
        self.adapter = adapter
        self.is_lost = False
        self.queue_lock = threading.Lock()
        families = vk.enumerate(vk.vkGetPhysicalDeviceQueueFamilyProperties, "QueueFamilyProperties", adapter.handle)
        self.family = next(n for n, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        self.has_timestamps = bool(families[self.family].timestampValidBits)
        priorities = vk.array("float", [1.0])
        queue = vk.struct(
            "DeviceQueueCreateInfo", queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=priorities
        )
        extensions, features = adapter.creation_request()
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
        queues = vk.ffi.new("VkQueue *")
        vk.vkGetDeviceQueue(self.handle, self.family, 0, queues)
        self.queue = queues[0]
        self.memory = vk.struct("PhysicalDeviceMemoryProperties")
        vk.vkGetPhysicalDeviceMemoryProperties(adapter.handle, self.memory)

    def check(self, result: int, action: str) -> None:
        if result < 0:
            self.is_lost |= result == self.vk.VK_ERROR_DEVICE_LOST
            self.vk.check(result, f"{action} on {self.adapter.name}")


class Scope(ExitStack):
    """Destroys the objects made through it, newest first, when it closes."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def create(self, kind: str, **fields: Any) -> Any:
        """Call `vkCreate<kind>` with a `Vk<kind>CreateInfo` of `fields`."""
        vk, device = self.device.vk, self.device.handle
        created = vk.ffi.new(f"Vk{kind} *")
        result = getattr(vk, f"vkCreate{kind}")(device, vk.struct(f"{kind}CreateInfo", **fields), vk.ffi.NULL, created)
        self.device.check(result, f"create a {kind}")
        return self.adopt(kind, created[0])

    def adopt(self, kind: str, handle: Any) -> Any:
        vk = self.device.vk
        self.callback(getattr(vk, f"vkDestroy{kind}"), self.device.handle, handle, vk.ffi.NULL)
        return handle


def open_device(wanted: int | str | None = None) -> Device:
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
