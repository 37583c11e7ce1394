"""Buffers and the memory behind them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.vulkan.device import Device, Scope
from vkdelegate.runtime.vulkan.instance import instance
from vkdelegate.serialization.errors import DeviceError
from vkdelegate.serialization.plan import BINDING_ALIGNMENT

_DEVICE_LOCAL, _HOST_VISIBLE, _HOST_COHERENT, _HOST_CACHED = 1, 2, 4, 8
_MAPPED = _HOST_VISIBLE | _HOST_COHERENT
_BLOCK_BYTES = 256 << 20  # every device allows four times as much


class Placement(Enum):
    """The memory flags to try, best first."""

    DEVICE = (_DEVICE_LOCAL, 0)
    HOST_WRITES = (_DEVICE_LOCAL | _MAPPED, _MAPPED)
    # Reading uncached memory from the host is about ten times slower.
    HOST = (_MAPPED | _HOST_CACHED, _MAPPED)


@dataclass(frozen=True, eq=False)
class Region:
    buffer: Any
    offset: int
    size: int
    host: NDArray[np.uint8]  # its bytes, or none of them if the memory is not mapped
    is_on_device: bool

    def part(self, offset: int, size: int) -> "Region":
        return Region(self.buffer, self.offset + offset, size, self.host[offset : offset + size], self.is_on_device)


def is_unified(device: Device) -> bool:
    """Whether the device's memory is the host's, so that a staging copy would gain nothing."""
    return device.adapter.kind in ("integrated", "software")


def allocate(scope: Scope, sizes: Sequence[int], placement: Placement) -> list[Region]:
    """One region for each size. They share a few large blocks, since a device may allow only 4,096 allocations."""
    blocks: list[int] = []
    places = []
    for size in sizes:
        if not blocks or blocks[-1] + size > _BLOCK_BYTES:
            blocks.append(0)
        places.append((len(blocks) - 1, blocks[-1], size))
        blocks[-1] += -(-size // BINDING_ALIGNMENT) * BINDING_ALIGNMENT
    whole = [_allocate_block(scope, size, placement) for size in blocks]
    return [whole[block].part(offset, size) for block, offset, size in places]


def _allocate_block(scope: Scope, size: int, placement: Placement) -> Region:
    device, vk = scope.device, scope.device.vk
    if size > (most := device.adapter.target.max_allocation):
        raise DeviceError(
            f"a buffer needs {size:,} bytes, and {device.adapter.name} allows {most:,} in one allocation. "
            'Export with precision="fp16", quantized weights or smaller shapes'
        )
    usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    usage |= vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    usage |= vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    buffer = scope.create("Buffer", size=size, usage=usage)
    needs = vk.struct("MemoryRequirements")
    vk.vkGetBufferMemoryRequirements(device.handle, buffer, needs)
    memory, flags = allocate_memory(scope, needs, placement)
    device.check(vk.vkBindBufferMemory(device.handle, buffer, memory, 0), "bind memory")

    host = np.empty(0, np.uint8)
    if flags & _MAPPED == _MAPPED:
        address = vk.ffi.new("void **")
        device.check(vk.vkMapMemory(device.handle, memory, 0, size, 0, address), "map memory")
        host = np.frombuffer(vk.ffi.buffer(address[0], size), np.uint8)
    return Region(buffer, 0, size, host, bool(flags & _DEVICE_LOCAL) or is_unified(device))


def import_host_memory(scope: Scope, pages: NDArray[np.uint8]) -> Region:
    """A region for the device to copy into, whose bytes are `pages`. They outlive the scope."""
    device, vk = scope.device, scope.device.vk
    kind, address = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT, vk.ffi.from_buffer(pages)
    scope.on_close(lambda: pages)  # holds them until the driver has let go
    external = vk.struct("ExternalMemoryBufferCreateInfo", handleTypes=kind)
    buffer = scope.create("Buffer", pNext=external, size=pages.size, usage=vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT)
    needs, offered = vk.struct("MemoryRequirements"), vk.struct("MemoryHostPointerPropertiesEXT")
    vk.vkGetBufferMemoryRequirements(device.handle, buffer, needs)
    query = vk.extension_function(instance().handle, "vkGetMemoryHostPointerPropertiesEXT")
    device.check(query(device.handle, kind, address, offered), "import memory")
    needs.memoryTypeBits &= offered.memoryTypeBits if needs.size <= pages.size else 0
    needs.size = pages.size
    source = vk.struct("ImportMemoryHostPointerInfoEXT", handleType=kind, pHostPointer=address)
    memory, _ = allocate_memory(scope, needs, Placement.HOST, pNext=source)
    device.check(vk.vkBindBufferMemory(device.handle, buffer, memory, 0), "bind memory")
    return Region(buffer, 0, pages.size, pages, is_on_device=False)


def allocate_memory(scope: Scope, needs: Any, placement: Placement, **fields: Any) -> tuple[Any, int]:
    """Memory that meets a VkMemoryRequirements, and its flags."""
    device, vk = scope.device, scope.device.vk
    flags_of = [device.memory.memoryTypes[number].propertyFlags for number in range(device.memory.memoryTypeCount)]
    allowed = [number for number in range(len(flags_of)) if needs.memoryTypeBits >> number & 1]
    memory, result = vk.ffi.new("VkDeviceMemory *"), vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
    # A full heap, such as a small window of host-visible device memory, falls through to the next best.
    for number in dict.fromkeys(n for wanted in placement.value for n in allowed if flags_of[n] & wanted == wanted):
        info = vk.struct("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=number, **fields)
        fits = needs.size <= device.memory.memoryHeaps[device.memory.memoryTypes[number].heapIndex].size
        result = (
            vk.vkAllocateMemory(device.handle, info, vk.ffi.NULL, memory) if fits else vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
        )
        if result == vk.VK_SUCCESS:
            break
    device.check(result, f"allocate {needs.size:,} bytes")
    return scope.adopt("Memory", memory[0]), flags_of[number]
