"""The buffers that runs mutate, and whether their contents can be trusted."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.transfers import Transfers
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Region
from vkdelegate.serialization.errors import InputError

_Result = TypeVar("_Result")


class State:
    def __init__(self, scope: Scope) -> None:
        self.version = 0  # rises whenever the contents may have changed
        self.is_spoiled = False
        self._scope = scope
        self._starts: list[tuple[Region, NDArray[np.uint8]]] = []

    def add(self, region: Region, start: NDArray[np.uint8]) -> None:
        """`start` is copied, since its file may change. A cache's zeros take no memory."""
        self._starts.append((region, start.copy() if start.any() else np.broadcast_to(np.uint8(0), start.shape)))

    def change_whole_or_spoil(self, run: Callable[..., _Result], *arguments: Any) -> _Result:
        """A run that fails after a change has left contents that no sequence of whole runs gives."""
        if self.is_spoiled:
            raise InputError("an earlier run failed after it had changed the model's state. Call `reset()` first")
        before = self.version
        try:
            return run(*arguments)
        except BaseException:
            self.is_spoiled = self.version != before
            raise

    def reset(self) -> None:
        self._scope.device.settle()
        self.version, self.is_spoiled = self.version + 1, True
        with Scope(self._scope.device) as scope:
            transfers = Transfers(scope, sum(region.size for region, _ in self._starts))
            for region, start in self._starts:
                transfers.write(start, region)
            transfers.flush()
        self.is_spoiled = False
