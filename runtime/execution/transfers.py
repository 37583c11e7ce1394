"""Moves bytes between the host and memory that it may not be able to reach."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.options import DEFAULT_TIMEOUT
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate, is_unified

_STAGING_BYTES = 16 << 20
# One core fills a fraction of the bus. Below this share, waking a thread costs more than it saves.
_BYTES_PER_THREAD = 1 << 20
_THREADS = min(os.cpu_count() or 1, 4)
_helpers = ThreadPoolExecutor(_THREADS)


def copy_on_host(target: NDArray[Any], source: NDArray[Any]) -> None:
    """`target` is contiguous, and has the shape of `source`."""
    if target.nbytes < 2 * _BYTES_PER_THREAD or not source.flags.c_contiguous:
        target[...] = source
        return
    count = min(target.nbytes // _BYTES_PER_THREAD, _THREADS)
    own, *others = zip(*(np.array_split(array.reshape(-1), count) for array in (target, source)))
    copies = [_helpers.submit(np.copyto, *pair) for pair in others]
    try:
        np.copyto(*own)
    finally:
        for copy in copies:  # even after Ctrl-C, since the caller may free `target`
            copy.result()


class Transfers:
    """Through one small staging buffer, which is made only if it is needed. Writes last until `flush`."""

    def __init__(self, scope: Scope, most: int, borrow: Callable[[int], Region] | None = None) -> None:
        self._scope, self._size = scope, min(most, _STAGING_BYTES)
        self._make_staging = borrow or (lambda size: allocate(scope, [size], Placement.HOST)[0])
        self._staging: Region | None = None
        self._copies: list[tuple[Region, Region]] = []
        self._used = 0

    def _take(self, wanted: int) -> Region:
        if self._used == self._size:
            self.flush()
        self._staging = self._staging or self._make_staging(self._size)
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
            copy_on_host(piece.host, data[done : done + piece.size])
            self._copies.append((piece, target.part(done, piece.size)))
            done += piece.size

    def copy(self, source: Region, target: Region) -> None:
        if source.size:
            self._copies.append((source, target))

    def read(self, source: Region) -> NDArray[np.uint8]:
        if source.host.size and is_unified(self._scope.device):
            return source.host.copy()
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
