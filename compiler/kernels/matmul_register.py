"""Matmul in registers alone, for mobile GPUs."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.primitives import Matmul
from vkdelegate.compiler.kernels.cost_model import MatmulProblem, Terms, matmul_problem, nanoseconds, occupancy
from vkdelegate.compiler.kernels.family import Costs, Job, Launch
from vkdelegate.serialization.symbolic import ceil_div, upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("matmul_register",)

_DEFAULT_THREADS = 64
_ROOMY_REGISTERS = 64  # Mali halves its threads for a shader that needs more, and then spills


def terms(problem: MatmulProblem, variant: Variant, target: Target) -> Terms:
    rows, columns = variant["rows"], variant["columns"]
    threads = problem.batch * math.ceil(problem.m / rows) * math.ceil(problem.n / columns)
    groups, rounds = occupancy(threads / _DEFAULT_THREADS, problem.units, _DEFAULT_THREADS, _registers(variant))
    elements = groups * _DEFAULT_THREADS * problem.k
    return {
        **problem.streaming,
        # What the threads on a compute unit take turns at.
        "product": elements * rows * columns,
        "load": elements * (rows + columns),
        # What a thread waits for.
        "step": rounds * problem.k,
        "own_product": rounds * problem.k * rows * columns,
    }


def _registers(variant: Variant) -> int:
    """Its sums, and vectors of four from each column and from one row."""
    return int(variant["rows"] * variant["columns"] + (variant["columns"] + 1) * 4)


def candidates(job: Job) -> Costs:
    matmul, problem = job.primitive(Matmul), matmul_problem(job)
    if matmul.is_on_codes or problem.is_normed or problem.matrices > 1:
        return {}

    def cost(variant: Variant) -> float:
        is_cramped = _registers(variant) > _ROOMY_REGISTERS
        return nanoseconds(variant.template, terms(problem, variant, job.target)) * (2 if is_cramped else 1)

    return {variant: cost(variant) for variant in supported_variants("matmul_register", job.target)}


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    a, b = job.primitive(Matmul).a, job.primitive(Matmul).b
    (batch, m, n), k, width = job.kernel.root.tensor.shape, a.shape[2], job.widest_vector
    threads = min(job.target.register_tile_threads or _DEFAULT_THREADS, job.target.max_invocations)
    grid_n = math.gcd(threads, 4 if threads < 64 else 8)
    hooks.load("load_a", a, width)
    hooks.load("load_b", b, width)
    hooks.store(variant["columns"])
    groups = batch * ceil_div(m, variant["rows"] * threads // grid_n) * ceil_div(n, variant["columns"] * grid_n)
    constants = {"M": m, "N": n, "K_VECTORS": k // width, "WIDTH": width, "GRID_N": grid_n}
    return Launch(groups, threads, 2 * upper(batch * m * n * k), constants, {"width": width})
