"""Matmul in registers alone, for mobile GPUs."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.kernels.family import Job, Launch
from vkdelegate.serialization.symbolic import ceil_div, upper
from vkdelegate.shaders.variants import Variant, supported_variants

_DEFAULT_THREADS = 64
_ROOMY_REGISTERS = 64  # Mali halves its threads for a shader that needs more, and then spills


def candidates(job: Job) -> list[Variant]:
    batch, m, n = map(upper, job.kernel.root.tensor.shape)
    width = job.widest_vector

    def estimated_time(variant: Variant) -> float:
        rows, columns = variant["rows"], variant["columns"]
        threads = batch * math.ceil(m / rows) * math.ceil(n / columns)
        is_cramped = rows * columns + (columns + 1) * 4 > _ROOMY_REGISTERS
        step = rows * columns * width + 16 * (rows + columns)
        return float(step * max(threads / job.resident_threads, 1) * (2 if is_cramped else 1))

    return sorted(supported_variants("matmul_register", job.target), key=estimated_time)


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    a, b = job.kernel.root.fields
    (batch, m, n), k, width = job.kernel.root.tensor.shape, a.shape[2], job.widest_vector
    threads = min(job.target.register_tile_threads or _DEFAULT_THREADS, job.target.max_invocations)
    grid_n = math.gcd(threads, 4 if threads < 64 else 8)
    hooks.load("load_a", a, width)
    hooks.load("load_b", b, width)
    hooks.store(variant["columns"])
    groups = batch * ceil_div(m, variant["rows"] * threads // grid_n) * ceil_div(n, variant["columns"] * grid_n)
    constants = {"M": m, "N": n, "K_VECTORS": k // width, "WIDTH": width, "GRID_N": grid_n}
    return Launch(groups, threads, 2 * upper(batch * m * n * k), constants, {"width": width})
