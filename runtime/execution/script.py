"""The recordings of one run. There is just one, unless a loop goes on until its data says so."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from numpy.typing import NDArray

from vkdelegate.runtime.execution.faults import Fault
from vkdelegate.runtime.execution.launches import Repetition, Turn
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.serialization.errors import DeviceError


class _Repeated(NamedTuple):
    flag: int
    parts: "list[Recording | _Repeated]"


class Script:
    def __init__(
        self, scope: Scope, turns: Iterable[Turn | Repetition], record: Callable[[Recording, Sequence[Turn]], None]
    ) -> None:
        """The caller adds whatever else the run needs to `ending`, and finishes that."""
        recordings: list[Recording] = []

        def recorded(turns: Iterable[Turn | Repetition]) -> list[Recording | _Repeated]:
            parts: list[Recording | _Repeated] = []
            for kind, alike in groupby(turns, type):
                group: list[Any] = list(alike)
                if kind is Repetition:
                    parts += [_Repeated(item.flag, recorded(item.turns)) for item in group]
                else:
                    recordings.append(Recording(scope))
                    record(recordings[-1], group)
                    parts.append(recordings[-1])
            return parts

        self._parts = recorded(turns)
        if not self._parts or isinstance(self._parts[-1], _Repeated):
            recordings.append(Recording(scope))
            self._parts.append(recordings[-1])
        *earlier, self.ending = recordings
        for recording in earlier:
            recording.finish()

    def run(self, timeout: float, reports: Mapping[int, NDArray[Any]], fault: Fault) -> None:
        if len(self._parts) == 1:
            return self.ending.run(timeout)
        deadline = time.perf_counter() + timeout

        def run_part(part: Recording | _Repeated) -> None:
            if isinstance(part, Recording):
                return part.run(timeout)
            flag = reports[part.flag]
            while fault.message() is None:
                if time.perf_counter() > deadline:
                    raise DeviceError(
                        f"a loop in the model had not ended after {timeout:g} s. "
                        "Check its condition, or load the program with a longer timeout"
                    )
                flag[0] = 0
                for inner in part.parts:
                    run_part(inner)
                if not flag[0]:
                    break

        for part in self._parts:
            run_part(part)
