"""A small plan that works on another plan's result in the same submission, so that the host waits only once."""

from collections.abc import Sequence

import numpy as np

from vkdelegate.runtime.execution.executable import Executable
from vkdelegate.runtime.options import DEFAULT_TIMEOUT
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.memory import Region
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.symbolic import upper


class Sequel:
    """That result is its first input. `inputs` and `outputs` are the device's own memory.

    The plan must have static shapes, small outputs, and no way to fail.
    """

    def __init__(self, executable: Executable, order: Sequence[int]) -> None:
        """`order` has a number for each input of the plan: its place in `inputs`."""
        ports = [executable.plan.inputs[order.index(number)] for number in range(len(order))]
        blanks = [np.zeros(list(map(upper, x.shape)), NUMPY_DTYPES[x.dtype]) for x in executable.plan.inputs]
        self._scope, self._record = executable.scope, executable.recorder(blanks)
        self._destination = executable.region_of(ports[0])
        self.inputs = [executable.view(port, {}) for port in ports]
        self.outputs = [executable.view(port, {}) for port in executable.plan.outputs]
        # A result is kept so that no later buffer gets its identity.
        self._recordings: dict[tuple[int, int], tuple[Recording, Region]] = {}
        self._alone = self._recorded(None)

    def after(self, result: Region) -> Recording:
        key = id(result.buffer), result.offset
        if key not in self._recordings:
            self._recordings[key] = self._recorded(result), result
        return self._recordings[key][0]

    def run(self) -> None:
        """On its inputs as they are."""
        self._alone.run(DEFAULT_TIMEOUT)

    def _recorded(self, result: Region | None) -> Recording:
        recording = Recording(self._scope)
        if result:
            recording.copy(result.part(0, self.inputs[0].nbytes), self._destination)
            recording.transfer_barrier()
        self._record(recording, None)
        recording.finish()
        return recording
