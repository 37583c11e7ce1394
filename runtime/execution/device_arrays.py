"""Arrays that stay on the device between runs, and the memory that they live in."""

import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkdelegate.runtime.execution.transfers import Transfers
from vkdelegate.runtime.vulkan.api import refuse_after_fork
from vkdelegate.runtime.vulkan.device import Device, Scope
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate
from vkdelegate.serialization.errors import DeviceError
from vkdelegate.serialization.plan import BINDING_ALIGNMENT

# Small arrays share an allocation of this size, since a device may allow only 4,096 allocations.
_SLAB_BYTES = 1 << 20
# Allocating takes longer than a small run, so an open program keeps this much for its next results.
_MOST_SPARE_BYTES = 16 << 20


class DeviceArray:
    """A result that stays on the GPU. Any program on that device takes it as an input. It is freed when dropped."""

    def __init__(self, pool: "ArrayPool", memory: Region, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._pool, self._device, self._memory, self._dtype, self._shape = pool, pool.device, memory, dtype, shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        region = self._region()
        self._device.settle()
        with Scope(self._device) as scope:
            data = Transfers(scope, region.size, self._pool.staging).read(region)
        return data.view(self._dtype).reshape(self._shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceArray reaches the host only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __repr__(self) -> str:
        return f"DeviceArray({self._dtype}{list(self._shape)} on {self._device.adapter.name})"

    def _region(self) -> Region:
        """Its bytes, for as long as it lives."""
        self._check_alive()
        return self._memory.part(0, self.nbytes)

    def _check_alive(self) -> None:
        refuse_after_fork()
        if self._device.is_lost:
            raise DeviceError(
                f"{self!r} is gone: its device was lost, or a run on it timed out. "
                "Load the program again, and compute the array anew"
            )

    def _assign(self, source: "DeviceArray | NDArray[Any]") -> None:
        """`source` has the same dtype and shape."""
        region = self._region()
        self._device.settle()
        with Scope(self._device) as scope:
            transfers = Transfers(scope, region.size, self._pool.staging)
            if isinstance(source, DeviceArray):
                transfers.copy(source._region(), region)
            else:
                transfers.write(np.ascontiguousarray(source).reshape(-1).view(np.uint8), region)
            transfers.flush()


class _Slab:
    """One allocation, in slots of one size."""

    def __init__(self, device: Device, slot_bytes: int, placement: Placement) -> None:
        self.scope, self.slot_bytes, self.placement = Scope(device), slot_bytes, placement
        try:
            (self.whole,) = allocate(self.scope, [max(slot_bytes, _SLAB_BYTES)], placement)
        except BaseException:
            self.scope.close()
            raise
        self.free = list(range(0, self.whole.size, slot_bytes))

    @property
    def is_empty(self) -> bool:
        return len(self.free) * self.slot_bytes == self.whole.size


def _slot_bytes(needed: int) -> int:
    if needed > _SLAB_BYTES:
        return needed + -needed % _SLAB_BYTES
    return max(1 << (needed - 1).bit_length(), BINDING_ALIGNMENT)


class ArrayPool:
    """Makes arrays, which outlive `scope`. Only its spare memory ends with that."""

    def __init__(self, scope: Scope) -> None:
        self.device = scope.device
        self._with_room: dict[tuple[int, Placement], list[_Slab]] = defaultdict(list)
        self._spare_bytes, self._most_spare_bytes = 0, _MOST_SPARE_BYTES
        self._dropped: deque[tuple[_Slab, int]] = deque()
        self._lock = threading.Lock()
        scope.on_close(self._close)

    def empty(self, dtype: np.dtype[Any], shape: Sequence[int]) -> DeviceArray:
        return DeviceArray(self, self._slot(math.prod(shape) * dtype.itemsize, Placement.DEVICE), dtype, tuple(shape))

    def staging(self, size: int) -> Region:
        return self._slot(size, Placement.HOST)

    def _slot(self, needed: int, placement: Placement) -> Region:
        """It is taken back when the region is dropped."""
        size = _slot_bytes(needed)
        with self._lock:
            slabs = self._with_room[size, placement]
            if not slabs:
                slabs.append(_Slab(self.device, size, placement))
            elif slabs[-1].is_empty:
                self._spare_bytes -= slabs[-1].whole.size
            slab = slabs[-1]
            offset = slab.free.pop()
            if not slab.free:
                slabs.pop()
        memory = slab.whole.part(offset, size)
        weakref.finalize(memory, self._drop, slab, offset).atexit = False
        self._collect()
        return memory

    def copy_of(self, source: DeviceArray | NDArray[Any]) -> DeviceArray:
        array = self.empty(source.dtype, source.shape)
        array._assign(source)
        return array

    def _drop(self, slab: _Slab, offset: int) -> None:
        self._dropped.append((slab, offset))
        self._collect()

    def _collect(self) -> None:
        """The garbage collector may drop an array while this very thread holds the lock, so it never waits for it."""
        while self._has_work() and self._lock.acquire(blocking=False):
            try:
                while self._dropped:
                    self._take_back(*self._dropped.popleft())
                if self._spare_bytes > self._most_spare_bytes:
                    self._free_spares()
            finally:
                self._lock.release()

    def _has_work(self) -> bool:
        return bool(self._dropped) or self._spare_bytes > self._most_spare_bytes

    def _take_back(self, slab: _Slab, offset: int) -> None:
        if not slab.free:
            self._with_room[slab.slot_bytes, slab.placement].append(slab)
        slab.free.append(offset)
        if slab.is_empty:
            self._spare_bytes += slab.whole.size

    def _free_spares(self) -> None:
        for slabs in self._with_room.values():
            for slab in [slab for slab in slabs if slab.is_empty]:
                slabs.remove(slab)
                slab.scope.close()
        self._spare_bytes = 0

    def _close(self) -> None:
        self._most_spare_bytes = 0
        self._collect()
