"""What the delegated parts of one program share: a device, weights and state."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vkdelegate.runtime.executable import Array, Executable
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.plans import plans_for
from vkdelegate.runtime.vulkan.device import Scope, open_device
from vkdelegate.runtime.weights import Weights
from vkdelegate.serialization.payload import Payload


class Partition:
    """One delegate call. It has a plan for every size, and perhaps faster ones for particular shapes."""

    def __init__(self, executables: Sequence[Executable]) -> None:
        *special, self._general = executables
        self._special = {tuple(port.shape for port in item.plan.inputs): item for item in special}
        self.inputs, self.outputs = self._general.plan.inputs, self._general.plan.outputs

    def executable(self, given: Sequence[Any]) -> Executable:
        return self._special.get(tuple(map(np.shape, given)), self._general) if self._special else self._general

    def run(self, given: Sequence[Any]) -> list[Array]:
        """The outputs are the device's own memory, and last only until the next run."""
        return self.executable(given).run(given)


class Session:
    def __init__(self, read: Callable[[str], memoryview], options: Options) -> None:
        self.device, self.options = open_device(options.device), options
        self.target = options.restrict(self.device.adapter.target)
        self.weights = Weights(Scope(self.device), read)
        self._partitions: dict[bytes, Partition] = {}

    def partition(self, payload: Payload) -> Partition:
        key = payload.graph_bytes
        if key not in self._partitions:
            plans = plans_for(payload, self.target, self.options)
            self._partitions[key] = Partition([Executable(p, self.weights, self.target, self.options) for p in plans])
        return self._partitions[key]

    def close(self) -> None:
        self._partitions.clear()
        self.weights.close()
