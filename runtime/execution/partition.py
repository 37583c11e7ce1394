"""One delegate call, compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vkdelegate.runtime.execution.executable import Array, Executable
from vkdelegate.serialization.plan import Port
from vkdelegate.serialization.symbolic import Expr


def _has_fixed_sizes(given: Any, port: Port) -> bool:
    shape = np.shape(given)
    return shape == port.shape or (
        len(shape) == len(port.shape)
        and all(size == actual or isinstance(size, Expr) for size, actual in zip(port.shape, shape))
    )


class Partition:
    """It has a plan for every size, and perhaps others for particular sizes."""

    def __init__(self, executables: Sequence[Executable]) -> None:
        *self._special, self._general = executables
        self.inputs, self.outputs = self._general.plan.inputs, self._general.plan.outputs
        self.input_count, self.output_count = len(self.inputs), len(self.outputs)
        self.observer: Callable[[Executable, Sequence[Any]], None] | None = None

    def executable(self, given: Sequence[Any]) -> Executable:
        for special in self._special:
            if all(map(_has_fixed_sizes, given, special.plan.inputs)):
                return special
        return self._general

    def run(self, given: Sequence[Any]) -> list[Array]:
        """The outputs may be the device's own memory, which lasts only until the next run."""
        executable = self.executable(given)
        if self.observer:
            self.observer(executable, given)
        return executable.run(given)
