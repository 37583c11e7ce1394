"""Where a run's time goes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkdelegate.runtime.execution.arguments import solve_sizes
from vkdelegate.runtime.execution.executable import Array, Executable
from vkdelegate.runtime.execution.launches import launches_at
from vkdelegate.runtime.execution.timing import time_dispatches, time_whole_plan
from vkdelegate.runtime.program import Program
from vkdelegate.tools.probes.roofline import Roofline


@dataclass(frozen=True)
class DispatchTime:
    modules: list[str]
    operators: list[str]
    kernel: str
    microseconds: float
    flops: float
    bytes: float
    roofline_share: float | None


@contextmanager
def _watching(program: Program) -> Iterator[list[tuple[Executable, list[Array]]]]:
    """Notes what each partition runs on, which a CPU operator may have computed."""
    calls: list[tuple[Executable, list[Array]]] = []
    partitions = program._session.partitions
    for partition in partitions:
        partition.observer = lambda executable, given: calls.append((executable, list(map(np.array, given))))
    yield calls
    for partition in partitions:
        partition.observer = None


def profile_run(
    program: Program, inputs: Sequence[Any], method: str, roofline: Roofline | None, seconds: float
) -> tuple[list[DispatchTime], float]:
    """Each dispatch when it runs alone, and the seconds of them all when independent ones overlap."""
    program.run(*inputs, method=method)  # an imported call may compile only now
    program.reset()
    with _watching(program) as calls:
        program.run(*inputs, method=method)
    rows, total = [], 0.0
    for executable, given in calls:
        plan, sizes = executable.plan, solve_sizes(executable.plan.inputs, given)
        total += time_whole_plan(executable, given, seconds)
        launches, times = launches_at(plan.dispatches, sizes), time_dispatches(executable, given, seconds)
        for dispatch, launch, spent in zip(plan.dispatches, launches, times):
            kernel, flops, moved = (
                plan.shaders[launch.shader].name,
                dispatch.flops * launch.share,
                dispatch.traffic * launch.share,
            )
            share = float(roofline.least_seconds(kernel, flops, moved) / spent) if roofline and spent else None
            names = dispatch.modules.splitlines(), dispatch.operators.splitlines()
            rows.append(DispatchTime(*names, kernel, float(spent) * 1e6, flops, moved, share))
    return rows, total


def as_trace(rows: Sequence[DispatchTime], device: str) -> dict[str, Any]:
    """In the trace-event format, which Perfetto opens."""
    starts = np.cumsum([0, *(row.microseconds for row in rows)]).tolist()
    place = {"pid": 1, "tid": 1}
    events = [
        {"name": (row.modules or [row.kernel])[0], "ph": "X", "ts": start, "dur": row.microseconds, "args": vars(row)}
        for row, start in zip(rows, starts)
    ]
    title = {"name": "process_name", "ph": "M", "args": {"name": device}}
    return {"traceEvents": [event | place for event in (title, *events)]}
