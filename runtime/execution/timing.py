"""Times work on the device."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.executable import Executable
from vkdelegate.runtime.options import DEFAULT_TIMEOUT
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.serialization.errors import DeviceError, InputError

Timer: TypeAlias = Literal["timestamps", "wall"]

_BATCH_SECONDS = 0.005  # long enough to hide a submission's own cost, and far from any watchdog
_LARGEST_BATCH = 1000


class Stopwatch:
    """Measures the spans between `count + 1` marks in a recording."""

    def __init__(self, scope: Scope, recording: Recording, count: int) -> None:
        self._device, self._recording, self._marks = scope.device, recording, 0
        if not self._device.timestamp_bits:
            raise DeviceError(
                f"{self._device.adapter.name} has no timestamps. Time from submit to wait, with the wall timer"
            )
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


def time_dispatches(
    executable: Executable, given: Sequence[Any], seconds: float, teams: Sequence[range] = ()
) -> NDArray[np.float64]:
    """The median time of each dispatch, each waiting for the one before it, over runs for about `seconds`.

    With `teams`, only the dispatches with those numbers run, and each team's run side by side and get one time.
    """
    teams = teams or [range(number, number + 1) for number in range(len(executable.plan.dispatches))]
    record = executable.recorder(given)
    with Scope(executable.scope.device) as scope:
        recording = Recording(scope)
        watch = Stopwatch(scope, recording, len(teams))
        for team in teams:
            watch.mark()
            recording.barrier()
            record(recording, team)
        watch.mark()
        recording.finish()
        rounds, deadline = list[NDArray[np.float64]](), time.perf_counter() + seconds
        while not rounds or time.perf_counter() < deadline:
            recording.run(DEFAULT_TIMEOUT)
            rounds.append(watch.seconds())
    medians: NDArray[np.float64] = np.median(rounds, axis=0)
    return medians


def time_repeated(scope: Scope, record: Callable[[Recording, int], None], seconds: float, timer: Timer | None) -> float:
    """The best time for the work that `record` adds a given number of times. It runs just once if `seconds` is 0."""
    if timer not in (None, *get_args(Timer)):
        raise InputError(f"timer must be 'timestamps' or 'wall', but is {timer!r}")
    uses_timestamps = timer == "timestamps" or (timer is None and scope.device.timestamp_bits)

    def best_of(count: int, duration: float) -> float:
        with Scope(scope.device) as temporary:
            recording = Recording(temporary)
            watch = Stopwatch(temporary, recording, 1) if uses_timestamps else None
            if watch:
                watch.mark()
                recording.transfer_barrier()
            record(recording, count)
            if watch:
                watch.mark()
            recording.finish()
            best, deadline = math.inf, time.perf_counter() + duration
            while best == math.inf or time.perf_counter() < deadline:
                start = time.perf_counter()
                recording.run(DEFAULT_TIMEOUT)
                best = min(best, watch.seconds()[0] if watch else time.perf_counter() - start)
        return float(best) / count

    single = best_of(1, seconds / 4)
    count = min(int(_BATCH_SECONDS / max(single, 1e-9)), _LARGEST_BATCH)
    return best_of(count, seconds * 3 / 4) if seconds and count > 1 else single


def time_whole_plan(executable: Executable, given: Sequence[Any], seconds: float, timer: Timer | None = None) -> float:
    """The dispatches of a run."""
    record_once = executable.recorder(given)

    def record(recording: Recording, count: int) -> None:
        for _ in range(count):
            recording.barrier()
            record_once(recording, None)

    return time_repeated(executable.scope, record, seconds, timer)


def time_submissions(scope: Scope, seconds: float) -> float:
    """The median time to submit nothing and wait for it."""
    recording, times = Recording(scope), [time.perf_counter()]
    recording.finish()
    while len(times) < 4 or times[-1] < times[0] + seconds:
        recording.run(DEFAULT_TIMEOUT)
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))
