"""Brings weights from the file to the device, and shares them between the plans of a program."""

import hashlib
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from vkdelegate.runtime.execution.state import State
from vkdelegate.runtime.execution.transfers import Transfers
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate, is_unified
from vkdelegate.serialization.errors import damaged
from vkdelegate.serialization.files import drop_pages
from vkdelegate.serialization.plan import Buffer, Role

_HASHING_THREADS = 8
_UNCHECKED_BYTES = 96 << 20  # bounds how much of the file is in memory at once
_DIGEST_LENGTH = 64


class Weights:
    def __init__(self, scope: Scope, read: Callable[[str], memoryview]) -> None:
        self.scope = scope
        self.state = State(scope)
        self._read = read
        self._regions: dict[Buffer, Region] = {}
        self._placement = Placement.HOST_WRITES if is_unified(scope.device) else Placement.DEVICE

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self._regions

    def place(self, buffers: Sequence[Buffer], lasting: Collection[Buffer], temporary: Scope) -> dict[Buffer, Region]:
        """Regions for `buffers`, filled if the file has their data. Those not `lasting` end with `temporary`."""
        new = [buffer for buffer in dict.fromkeys(buffers) if buffer not in self._regions]
        kept, passing = [b for b in new if b in lasting], [b for b in new if b not in lasting]
        regions = dict(self._regions)
        for scope, group in ((self.scope, kept), (temporary, passing)):
            regions.update(zip(group, allocate(scope, [buffer.size for buffer in group], self._placement)))
        self._upload([(buffer, regions[buffer]) for buffer in new if buffer.role != Role.PACKED])
        return regions

    def keep(self, filled: Mapping[Buffer, Region]) -> None:
        """Offer lasting regions to later plans. One from a load that was cut short is never offered."""
        for buffer in (buffer for buffer in filled if buffer not in self._regions):
            if buffer.role == Role.STATE:
                self.state.add(filled[buffer], np.frombuffer(data := self._read(buffer.key), np.uint8))
                drop_pages(data)
            self._regions[buffer] = filled[buffer]

    def close(self) -> None:
        self._regions.clear()
        self.scope.close()

    def _upload(self, targets: Sequence[tuple[Buffer, Region]]) -> None:
        """Each weight is checked while it is sent. The largest goes first, since its check takes longest."""
        unchecked: deque[tuple[Future[None], memoryview]] = deque()

        def finish_oldest() -> None:
            check, data = unchecked.popleft()
            check.result()
            drop_pages(data)

        with Scope(self.scope.device) as scope, ThreadPoolExecutor(_HASHING_THREADS) as pool:
            transfers = Transfers(scope, sum(region.size for _, region in targets))
            for buffer, region in sorted(targets, key=lambda target: -target[0].size):
                while unchecked and (
                    unchecked[0][0].done() or sum(len(data) for _, data in unchecked) + buffer.size > _UNCHECKED_BYTES
                ):
                    finish_oldest()
                data = self._read(buffer.key)
                if not buffer.size - 16 <= len(data) <= buffer.size:
                    raise damaged(f"weight {buffer.key} has the wrong size")
                unchecked.append((pool.submit(_verify, buffer.key, data), data))
                transfers.write(np.frombuffer(data, np.uint8), region)
            transfers.flush()
            while unchecked:
                finish_oldest()


def _verify(key: str, data: memoryview) -> None:
    if len(key) == _DIGEST_LENGTH and hashlib.sha256(data).hexdigest() != key:
        raise damaged(f"the checksum of weight {key} is wrong")
