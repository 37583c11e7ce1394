"""Matmul in registers alone, for mobile GPUs."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.primitives import Matmul
from vkdelegate.compiler.kernels.cost_model import MatmulProblem, Terms, matmul_problem, nanoseconds, occupancy
from vkdelegate.compiler.kernels.family import Costs, Job, Launch
from vkdelegate.compiler.kernels.matmul import as_floats, may_sum_in_half
from vkdelegate.serialization.dtypes import ITEMSIZE
from vkdelegate.serialization.symbolic import Dim, ceil_div, upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("matmul_register",)

_DEFAULT_THREADS = 64
_REGISTERS_FOR_WIDE_VECTORS = 96  # eight halves take eight registers once they are converted
# Where shared memory is fast, this kernel is left to tuning. Its prices do not see how far apart neighbouring threads
# read, and would choose it for a grouped convolution.
_SCATTERED_LOADS = 16
_SHORT_VECTORS = 8  # that are summed in half
_PRODUCTS_AT_ONCE = {"float32": 1, "float16": 2, "int8": 4}


def _operands(variant: Variant) -> str:
    return "float16" if variant.get("half") else "int8" if variant.get("dot") else "float32"


def _width(job: Job, variant: Variant) -> int:
    """The elements of a vector."""
    has_room = job.target.traits.registers >= _REGISTERS_FOR_WIDE_VECTORS
    return job.widest_vector if has_room and _operands(variant) == "float32" else 16 // ITEMSIZE[_operands(variant)]


def _sums(variant: Variant) -> int:
    return int(variant["rows"] * variant["columns"] * (2 if variant.get("half") else 1))


def registers(job: Job, variant: Variant) -> int:
    """Its sums, a vector from each column and from one row, each row's place in a convolution's input, and scales."""
    vectors = (variant["columns"] + 1) * (_width(job, variant) if _operands(variant) == "float32" else 4)
    scales = variant["columns"] if job.primitive(Matmul).scales else 0
    return int(_sums(variant) + vectors + variant["rows"] + scales)


def terms(problem: MatmulProblem, variant: Variant, target: Target) -> Terms:
    rows, columns = variant["rows"], variant["columns"]
    threads = problem.batch * math.ceil(problem.m / rows) * math.ceil(problem.n / columns)
    held = _sums(variant) + (columns + 1) * 4
    groups, rounds = occupancy(threads / _DEFAULT_THREADS, problem.units, _DEFAULT_THREADS, held)
    depth = problem.k / _PRODUCTS_AT_ONCE[_operands(variant)]
    return {
        **problem.streaming,
        # What the threads on a compute unit take turns at.
        "product": groups * _DEFAULT_THREADS * depth * rows * columns,
        "load": groups * _DEFAULT_THREADS * depth * (rows + columns),
        # What a thread waits for.
        "step": rounds * depth,
        "own_product": rounds * depth * rows * columns,
    }


def candidates(job: Job) -> Costs:
    matmul, problem = job.primitive(Matmul), matmul_problem(job)
    if problem.is_normed or problem.matrices > 1:
        return {}
    allowed = ["int8", "float32"] if matmul.is_on_codes else ["float32", *["float16"] * may_sum_in_half(job)]

    def cost(variant: Variant) -> float:
        time = nanoseconds(variant.template, terms(problem, variant, job.target))
        return time * (1 if job.target.register_tile_threads else _SCATTERED_LOADS)

    variants = supported_variants("matmul_register", job.target)
    return {variant: cost(variant) for variant in variants if _operands(variant) in allowed}


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root, operands, width = job.primitive(Matmul), _operands(variant), _width(job, variant)
    (batch, m, n), k = root.shape, root.a.shape[2]
    threads = min(job.target.register_tile_threads or _DEFAULT_THREADS, job.target.max_invocations)
    grid_n = math.gcd(threads, 4 if threads < 64 else 8)
    for name, values in (("load_a", root.a), ("load_b", root.b)):
        if operands == "float32":
            hooks.load(name, as_floats(values) if root.is_on_codes else values, width)
        else:
            hooks.load_vector(name, values, operands)
    hooks.store(variant["columns"])
    constants: dict[str, Dim | str] = {
        "M": m,
        "N": n,
        "K_VECTORS": k // width,
        "WIDTH": width,
        "GRID_N": grid_n,
        "SHORT_VECTORS": _SHORT_VECTORS,
    }
    if root.scales:
        hooks.load("load_scale", root.scales, 1)
        constants["GROUP_VECTORS"] = k // root.scales.shape[2] // width
    options = {
        "width": width,
        "operands": operands,
        "is_grouped": bool(root.scales),
        "sums_integers": root.dtype == "int32",
        "result_type": hooks.bindings.compute_type(root.dtype),
    }
    groups = batch * ceil_div(m, variant["rows"] * threads // grid_n) * ceil_div(n, variant["columns"] * grid_n)
    return Launch(groups, threads, 2 * upper(batch * m * n * k), constants, options)
