"""Moves bytes between the host and memory that it may not be able to reach."""

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.options import DEFAULT_TIMEOUT
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate

_STAGING_BYTES = 16 << 20


class Transfers:
    """Through one small staging buffer, which is made only if it is needed. Writes last until `flush`."""

    def __init__(self, scope: Scope, most: int) -> None:
        self._scope, self._size = scope, min(most, _STAGING_BYTES)
        self._staging: Region | None = None
        self._copies: list[tuple[Region, Region]] = []
        self._used = 0

    def _take(self, wanted: int) -> Region:
        if self._used == self._size:
            self.flush()
        self._staging = self._staging or allocate(self._scope, [self._size], Placement.HOST)[0]
        piece = self._staging.part(self._used, min(wanted, self._size - self._used))
        self._used += piece.size
        return piece

    def write(self, data: NDArray[np.uint8], target: Region) -> None:
        if target.host.size:
            target.host[: data.size] = data
            return
        done = 0
        while done < data.size:
            piece = self._take(data.size - done)
            piece.host[:] = data[done : done + piece.size]
            self._copies.append((piece, target.part(done, piece.size)))
            done += piece.size

    def read(self, source: Region) -> NDArray[np.uint8]:
        data, done = np.empty(source.size, np.uint8), 0
        while done < data.size:
            piece = self._take(data.size - done)
            self._copies.append((source.part(done, piece.size), piece))
            self.flush()
            data[done : done + piece.size] = piece.host
            done += piece.size
        return data

    def flush(self) -> None:
        if self._copies:
            with Scope(self._scope.device) as scope:
                recording = Recording(scope)
                for source, target in self._copies:
                    recording.copy(source, target)
                recording.finish()
                recording.run(DEFAULT_TIMEOUT)
        self._copies, self._used = [], 0
