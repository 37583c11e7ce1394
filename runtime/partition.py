"""One delegate call, compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vkdelegate.runtime.executable import Array, Executable


class Partition:
    """It has a plan for every size, and perhaps faster ones for particular shapes."""

    def __init__(self, executables: Sequence[Executable]) -> None:
        *special, self._general = executables
        self._special = {tuple(port.shape for port in item.plan.inputs): item for item in special}
        self.inputs, self.outputs = self._general.plan.inputs, self._general.plan.outputs
        self.input_count, self.output_count = len(self.inputs), len(self.outputs)
        self.observer: Callable[[Executable, Sequence[Any]], None] | None = None

    def executable(self, given: Sequence[Any]) -> Executable:
        return self._special.get(tuple(map(np.shape, given)), self._general) if self._special else self._general

    def run(self, given: Sequence[Any]) -> list[Array]:
        """The outputs may be the device's own memory, which lasts only until the next run."""
        executable = self.executable(given)
        if self.observer:
            self.observer(executable, given)
        return executable.run(given)
