"""Ways for threads to combine their values."""

from collections.abc import Iterator

import numpy as np

from vkdelegate.runtime.execution.executable import Array
from vkdelegate.tools.probes.rig import THREADS, Measurement, Rig, timed

_PER_THREAD = 32


def _values(rig: Rig, most: int = 1 << 30) -> Array:
    return np.random.default_rng(0).integers(-99, 99, min(rig.large_bytes // 16, most), np.int32)


def _has_arithmetic(rig: Rig) -> bool:
    return "subgroups" in rig.target.features and rig.device.adapter.has_subgroup_arithmetic


def subgroup_against_loop(rig: Rig) -> Iterator[Measurement]:
    values, size = _values(rig), rig.target.subgroup_size if _has_arithmetic(rig) else 16
    buffers = {"values": values, "sums": np.zeros(values.size // size, np.int32)}
    for name in ("subgroupAdd", "loop") if _has_arithmetic(rig) else ("loop",):
        run = rig.run("subgroup", buffers, rig.rows(values.size // THREADS), size=size, loops=name == "loop")
        is_right = np.array_equal(run.outputs["sums"], values.reshape(-1, size).sum(1))
        yield timed(f"sums of {size}, {name}", run.seconds, is_right, moved=values.nbytes)


def sums(rig: Rig) -> Iterator[Measurement]:
    values = _values(rig)
    seconds, level = 0.0, values
    while level.size > 1:
        each = min(_PER_THREAD, max(level.size // THREADS, 1))
        buffers = {"values": level, "sums": np.zeros(max(level.size // (THREADS * each), 1), np.int32)}
        run = rig.run("sum", buffers, buffers["sums"].size, each=each, is_atomic=False)
        seconds, level = seconds + run.seconds, run.outputs["sums"]
    yield timed("tree of dispatches", seconds, level[0] == values.sum(), moved=values.nbytes)

    few = _values(rig, 1 << 20)
    for name, data, each in (("atomic", values, _PER_THREAD), ("one workgroup", few, few.size // THREADS)):
        buffers = {"values": data, "sums": np.zeros(1, np.int32)}
        run = rig.run("sum", buffers, data.size // (THREADS * each), each=each, is_atomic=name == "atomic")
        yield timed(name, run.seconds, run.outputs["sums"][0] == data.sum(), moved=data.nbytes)


def argmax(rig: Rig) -> Iterator[Measurement]:
    values = np.random.default_rng(0).standard_normal(1 << 17, np.float32)
    for name in ("subgroup", "shared memory") if _has_arithmetic(rig) else ("shared memory",):
        run = rig.run("argmax", {"values": values, "best": np.zeros(1, np.int32)}, 1, uses_subgroups=name == "subgroup")
        is_right = run.outputs["best"][0] == values.argmax()
        yield timed(f"{values.size:,} values, one workgroup, {name}", run.seconds, is_right, moved=values.nbytes)
