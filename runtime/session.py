"""What the delegated parts of one program share: a device, weights and state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vkdelegate.runtime.executable import Array, Executable
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.plans import plans_for, winners_for
from vkdelegate.runtime.vulkan.device import Scope, open_device
from vkdelegate.runtime.weights import Weights
from vkdelegate.serialization.payload import Payload
from vkdelegate.serialization.tuning import Winners


class Partition:
    """One delegate call. It has a plan for every size, and perhaps faster ones for particular shapes."""

    def __init__(self, executables: Sequence[Executable]) -> None:
        *special, self._general = executables
        self._special = {tuple(port.shape for port in item.plan.inputs): item for item in special}
        self.inputs, self.outputs = self._general.plan.inputs, self._general.plan.outputs
        self.observer: Callable[[Executable, Sequence[Any]], None] | None = None

    def executable(self, given: Sequence[Any]) -> Executable:
        return self._special.get(tuple(map(np.shape, given)), self._general) if self._special else self._general

    def run(self, given: Sequence[Any]) -> list[Array]:
        """The outputs are the device's own memory, and last only until the next run."""
        executable = self.executable(given)
        if self.observer:
            self.observer(executable, given)
        return executable.run(given)


class Session:
    def __init__(
        self, read: Callable[[str], memoryview], options: Options, tuning: Mapping[str, Winners] | None = None
    ) -> None:
        self.device, self.options = open_device(options.device), options
        self.target = options.restrict(self.device.adapter.target)
        self.weights = Weights(Scope(self.device), read)
        self._partitions: dict[str, Partition] = {}
        self._tuning = tuning or {}

    @property
    def partitions(self) -> list[Partition]:
        return list(self._partitions.values())

    def partition(self, payload: Payload) -> Partition:
        key = payload.identity
        if key not in self._partitions:
            plans = plans_for(
                payload, self.target, self.options, winners_for(payload, self.device.adapter.name, self._tuning)
            )
            self._partitions[key] = Partition([Executable(p, self.weights, self.target, self.options) for p in plans])
        return self._partitions[key]

    def close(self) -> None:
        self._partitions.clear()
        self.weights.close()
