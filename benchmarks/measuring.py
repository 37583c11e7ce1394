"""Times a runner and checks its result."""

import itertools
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

Run = Callable[[], np.ndarray]

SPAWN = multiprocessing.get_context("spawn")  # Vulkan and CUDA do not survive a fork
_moves = itertools.count()


def relative_error(result: np.ndarray, reference: np.ndarray) -> float:
    if result.size != reference.size:
        return math.inf
    return float(np.linalg.norm(result.ravel() - reference.ravel()) / np.linalg.norm(reference))


def move_to_next_core() -> None:
    """Between rounds. A process keeps to its core, and on some hosts one core waits longer for the GPU."""
    if sys.platform == "linux":
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {allowed[next(_moves) % len(allowed)]})
        os.sched_setaffinity(0, allowed)


def measure(run: Run, reference: np.ndarray, seconds: float) -> dict[str, float]:
    error = relative_error(run(), reference)
    times: list[float] = []
    deadline = time.perf_counter() + 1.5 * seconds
    while len(times) < 6 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return {"ms": statistics.median(times[len(times) // 3 :]) * 1e3, "error": error}  # the first third warms up
