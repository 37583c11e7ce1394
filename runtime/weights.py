"""Brings weights from the file to the device, and shares them between the plans of a program."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from vkdelegate.runtime.transfers import Transfers
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate, is_unified
from vkdelegate.serialization.errors import damaged
from vkdelegate.serialization.files import drop_pages
from vkdelegate.serialization.plan import Buffer, Role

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
        with Scope(self.scope.device) as scope, ThreadPoolExecutor(_HASHING_THREADS) as pool:
            transfers = Transfers(scope, sum(region.size for _, region in targets))
            # Only a few weights are checked ahead, so that little of the file is in memory at once.
            waiting = (pool.submit(self._verified, buffer, self._read(buffer.key)) for buffer, _ in targets)
            checks = list(islice(waiting, _HASHING_THREADS))
            for _, region in targets:
                data = checks.pop(0).result()
                checks += islice(waiting, 1)
                transfers.write(np.frombuffer(data, np.uint8), region)
                drop_pages(data)
            transfers.flush()
