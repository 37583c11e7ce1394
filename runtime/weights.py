"""Brings weights from the file to the device, and shares them between the plans of a program."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from vkdelegate.runtime.options import DEFAULT_TIMEOUT
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate, is_unified
from vkdelegate.serialization.errors import damaged
from vkdelegate.serialization.files import drop_pages
from vkdelegate.serialization.plan import Buffer, Role

_STAGING_BYTES = 16 << 20
_HASHING_THREADS = 4
_DIGEST_LENGTH = 64


class Weights:
    def __init__(self, scope: Scope, read: Callable[[str], memoryview]) -> None:
        self.scope = scope
        self._read = read
        self._regions: dict[Buffer, Region] = {}
        self._placement = Placement.HOST_WRITES if is_unified(scope.device) else Placement.DEVICE

    def place(self, buffers: Sequence[Buffer], lasting: Collection[Buffer], temporary: Scope) -> dict[Buffer, Region]:
        """Regions for `buffers`, filled if the file has their data. Those not `lasting` end with `temporary`."""
        new = [buffer for buffer in dict.fromkeys(buffers) if buffer not in self._regions]
        kept, passing = [b for b in new if b in lasting], [b for b in new if b not in lasting]
        self._regions.update(zip(kept, allocate(self.scope, [buffer.size for buffer in kept], self._placement)))
        regions = self._regions | dict(zip(passing, allocate(temporary, [b.size for b in passing], self._placement)))
        self._upload([(buffer, regions[buffer]) for buffer in new if buffer.role != Role.PACKED])
        return regions

    def close(self) -> None:
        self._regions.clear()
        self.scope.close()

    def reset_state(self) -> None:
        self.scope.device.settle()
        self._upload([(buffer, region) for buffer, region in self._regions.items() if buffer.role == Role.STATE])

    @staticmethod
    def _verified(buffer: Buffer, data: memoryview) -> memoryview:
        if not buffer.size - 16 <= len(data) <= buffer.size:
            raise damaged(f"weight {buffer.key} has the wrong size")
        if len(buffer.key) == _DIGEST_LENGTH and hashlib.sha256(data).hexdigest() != buffer.key:
            raise damaged(f"the checksum of weight {buffer.key} is wrong")
        return data

    def _upload(self, targets: Sequence[tuple[Buffer, Region]]) -> None:
        staged_bytes = sum(region.size for _, region in targets if not region.host.size)
        with Scope(self.scope.device) as scope, ThreadPoolExecutor(_HASHING_THREADS) as pool:
            staging = _Staging(scope, min(staged_bytes, _STAGING_BYTES)) if staged_bytes else None
            # Only a few weights are checked ahead, so that little of the file is in memory at once.
            waiting = (pool.submit(self._verified, buffer, self._read(buffer.key)) for buffer, _ in targets)
            checks = list(islice(waiting, _HASHING_THREADS))
            for _, region in targets:
                data = checks.pop(0).result()
                checks += islice(waiting, 1)
                if staging and not region.host.size:
                    staging.write(data, region)
                else:
                    region.host[: len(data)] = np.frombuffer(data, np.uint8)
                drop_pages(data)
            if staging:
                staging.flush()


class _Staging:
    """Carries bytes to memory that the host cannot reach, through one small buffer."""

    def __init__(self, scope: Scope, size: int) -> None:
        self._scope = scope
        (self._buffer,) = allocate(scope, [size], Placement.HOST)
        self._copies: list[tuple[Region, Region]] = []
        self._used = 0

    def write(self, data: memoryview, target: Region) -> None:
        done = 0
        while done < len(data):
            piece = self._buffer.part(self._used, min(len(data) - done, self._buffer.size - self._used))
            piece.host[:] = np.frombuffer(data[done : done + piece.size], np.uint8)
            self._copies.append((piece, target.part(done, piece.size)))
            done, self._used = done + piece.size, self._used + piece.size
            if self._used == self._buffer.size:
                self.flush()

    def flush(self) -> None:
        with Scope(self._scope.device) as scope:
            recording = Recording(scope)
            for source, target in self._copies:
                recording.copy(source, target)
            recording.finish()
            recording.run(DEFAULT_TIMEOUT)
        self._copies, self._used = [], 0
