"""Copies device arrays into a plan's inputs and out of its outputs, in the submission of the run itself.

A plan's own recordings name fixed buffers. These copies are recorded anew for each run, to go before and after them.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from vkdelegate.runtime.execution.device_arrays import ArrayPool, DeviceArray
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Region


class Courier:
    def __init__(self, scope: Scope, inputs: Sequence[Region], outputs: Sequence[Region]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._pool, self._before, self._after = ArrayPool(scope), Recording(scope), Recording(scope)

    def bring(self, given: Sequence[Any]) -> Recording:
        """The copies of those inputs that are device arrays."""
        pairs = zip(given, self._inputs)
        return _recorded(self._before, [(x._region(), region) for x, region in pairs if isinstance(x, DeviceArray)])

    def fetch(self, outputs: Sequence[NDArray[Any]]) -> tuple[Recording, list[DeviceArray]]:
        """New arrays like `outputs`, and the copies that fill them."""
        arrays = [self._pool.empty(output.dtype, output.shape) for output in outputs]
        copies = [(region.part(0, x.nbytes), x._region()) for x, region in zip(arrays, self._outputs)]
        return _recorded(self._after, copies), arrays


def trimmed(array: DeviceArray, like: NDArray[Any]) -> DeviceArray:
    """The start of an array that had room for the most that a size from data allows."""
    return DeviceArray(array._device, array._memory, like.dtype, like.shape)


def _recorded(recording: Recording, copies: Sequence[tuple[Region, Region]]) -> Recording:
    recording.restart()
    for source, target in copies:
        if source.size:
            recording.copy(source, target)
    recording.finish()
    return recording
