"""Peak arithmetic, with every operand in registers."""

from collections.abc import Iterator

import numpy as np

from vkdelegate.tools.probes.rig import THREADS, Measurement, Rig, timed

SINGLE, HALF, INTEGER, MATRIX = (
    "multiply-add, fp32",
    "multiply-add, fp16",
    "dot product, int8",
    "cooperative matrix, fp16",
)
_CHAINS = 8  # independent sums in each thread, so that none waits for the last


def throughput(rig: Rig) -> Iterator[Measurement]:
    """Every operand is 1, which the compiler cannot know."""
    groups, steps, features = rig.by_kind(16, 256, 8192), rig.by_kind(64, 256, 1024), rig.target.features
    threads = groups * THREADS
    counted, doubled = np.arange(_CHAINS) + steps, np.arange(_CHAINS)
    for _ in range(steps):
        doubled += doubled.astype(np.int8)
    for name, kind, feature, expected, unit in (
        (SINGLE, "vec4", None, 4 * counted.sum(), "GFLOP/s"),
        (HALF, "f16vec4", "float16", 4 * counted.sum(), "GFLOP/s"),
        (INTEGER, "int", "integer_dot", doubled.sum(), "GOP/s"),
    ):
        if feature in (None, *features):
            buffers = {"ones": np.ones(4, np.float32), "sums": np.zeros(threads, np.float32)}
            run = rig.run("multiply_add", buffers, groups, type=kind, chains=_CHAINS, steps=steps)
            is_right = (run.outputs["sums"] == expected).all()
            yield timed(name, run.seconds, is_right, operations=threads * steps * _CHAINS * 8, unit=unit)

    if "cooperative_matrix" in features:
        (m, n, k), subgroups = rig.target.matrix_shape, threads // rig.target.subgroup_size
        buffers = {"ones": np.ones(m * n, np.float32), "sums": np.zeros(subgroups * m * n, np.float32)}
        run = rig.run("cooperative", buffers, groups, m=m, n=n, k=k, chains=_CHAINS, steps=steps)
        is_right = (run.outputs["sums"] == sum(chain + 1 + steps * k for chain in range(_CHAINS))).all()
        yield timed(MATRIX, run.seconds, is_right, operations=subgroups * steps * _CHAINS * 2 * m * n * k)
