"""Times work on the device with its own timestamps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.executable import Executable
from vkdelegate.runtime.options import DEFAULT_TIMEOUT
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.serialization.errors import DeviceError


class Stopwatch:
    """Measures the spans between `count + 1` marks in a recording."""

    def __init__(self, scope: Scope, recording: Recording, count: int) -> None:
        self._device, self._recording, self._marks = scope.device, recording, 0
        if not self._device.timestamp_bits:
            raise DeviceError(f"{self._device.adapter.name} has no timestamps")
        self._pool = scope.create("QueryPool", queryType=scope.device.vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count + 1)
        recording.reset_timestamps(self._pool, count + 1)

    def mark(self) -> None:
        self._recording.timestamp(self._pool, self._marks)
        self._marks += 1

    def seconds(self) -> NDArray[np.float64]:
        """Of the recording's last run."""
        device, vk, ticks = self._device, self._device.vk, np.zeros(self._marks, np.uint64)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        target = vk.ffi.from_buffer(ticks)
        result = vk.vkGetQueryPoolResults(device.handle, self._pool, 0, ticks.size, ticks.nbytes, target, 8, flags)
        device.check(result, "read timestamps")
        spans = np.diff(ticks) & np.uint64((1 << device.timestamp_bits) - 1)
        return spans.astype(np.float64) * float(device.adapter.properties.limits.timestampPeriod) * 1e-9


def time_dispatches(executable: Executable, given: Sequence[Any], repeats: int) -> NDArray[np.float64]:
    """The median seconds of each dispatch, each waiting for the one before it."""
    executable.write_inputs(given)
    with Scope(executable.scope.device) as scope:
        recording, count = Recording(scope), len(executable.plan.dispatches)
        watch = Stopwatch(scope, recording, count)
        for number in range(count):
            watch.mark()
            recording.barrier()
            executable.launches.record_one(recording, number)
        watch.mark()
        recording.finish()
        rounds = []
        for _ in range(repeats):
            recording.run(DEFAULT_TIMEOUT)
            rounds.append(watch.seconds())
    seconds: NDArray[np.float64] = np.median(rounds, axis=0)
    return seconds
