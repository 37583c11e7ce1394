"""Copies device arrays into a plan's inputs and out of its outputs, in the submission of the run itself.

A plan's own recordings name fixed buffers. These copies have short ones, which go before and after them.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from vkdelegate.runtime.execution.device_arrays import ArrayPool, DeviceArray
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Region

# In a loop, the same few slots take turns.
_REMEMBERED_COPIES = 4
_Copies: TypeAlias = Sequence[tuple[Region, Region]]


class _Recorder:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        # The copies are kept so that no later buffer gets the identity of one that they name.
        self._known: dict[Hashable, tuple[Recording, _Copies]] = {}

    def recording_of(self, copies: _Copies) -> Recording:
        key = tuple((id(a.buffer), a.offset, a.size, id(b.buffer), b.offset) for a, b in copies)
        if key not in self._known:
            is_full = len(self._known) == _REMEMBERED_COPIES
            recording = self._known.pop(next(iter(self._known)))[0] if is_full else Recording(self._scope)
            recording.restart()
            for source, target in copies:
                if source.size:
                    recording.copy(source, target)
            recording.finish()
            self._known[key] = recording, copies
        return self._known[key][0]


class Courier:
    def __init__(self, scope: Scope, inputs: Sequence[Region], outputs: Sequence[Region]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._pool, self._before, self._after = ArrayPool(scope), _Recorder(scope), _Recorder(scope)

    def bring(self, given: Sequence[Any]) -> Recording:
        """The copies of those inputs that are device arrays."""
        pairs = zip(given, self._inputs)
        return self._before.recording_of([(x._region(), region) for x, region in pairs if isinstance(x, DeviceArray)])

    def fetch(self, outputs: Sequence[NDArray[Any]]) -> tuple[Recording, list[DeviceArray]]:
        """New arrays like `outputs`, and the copies that fill them."""
        arrays = [self._pool.empty(output.dtype, output.shape) for output in outputs]
        copies = [(region.part(0, x.nbytes), x._region()) for x, region in zip(arrays, self._outputs)]
        return self._after.recording_of(copies), arrays


def trimmed(array: DeviceArray, like: NDArray[Any]) -> DeviceArray:
    """The start of an array that had room for the most that a size from data allows."""
    return DeviceArray(array._pool, array._memory, like.dtype, like.shape)
