"""Products of one vector and quantized weights by integer dot products, since decoding those is slower than reading."""

import math
from typing import NamedTuple

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.expressions import Field, Load, Op
from vkdelegate.compiler.ir.layout import is_read_in_vectors
from vkdelegate.compiler.ir.limits import PORTABLE_THREADS
from vkdelegate.compiler.ir.primitives import Matmul
from vkdelegate.compiler.kernels.cost_model import MatmulProblem, Terms, matmul_problem, nanoseconds, occupancy
from vkdelegate.compiler.kernels.family import Costs, Job, Launch
from vkdelegate.compiler.kernels.matvec import define_scale, exchanged_bytes, factored, matrices_of
from vkdelegate.compiler.passes.few_rows import suits_matvec
from vkdelegate.serialization.symbolic import Dim, ceil_div, upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("matvec_integer",)
_STEP_BITS = 128  # that a thread reads of a row at once
_PIECE = 16  # elements of the vector that share a unit
_PIECE_WORDS = 14  # its three digits for each element, its unit and its squares
_ROW_REGISTERS = 11  # a sum, and the codes and scale of two steps
_OTHER_REGISTERS = 24


class _Matrix(NamedTuple):
    codes: Field
    scale: Field | None


def _width(job: Job) -> int:
    return _STEP_BITS // job.bits_read(job.primitive(Matmul).b)


def _as_stored(job: Job, weights: Field) -> _Matrix | None:
    """None unless they are signed codes, in whole steps that each have one scale."""
    width = _width(job)
    unscaled, scale = factored(weights, width)
    match unscaled.body:
        case Op("float32", "cast", (Load("int8") as load,)):
            codes = Field(weights.shape, load)
            is_whole = job.bits_read(codes) * width == _STEP_BITS and is_read_in_vectors(codes, 2, width, job.storages)
            return _Matrix(codes, scale) if is_whole else None
    return None


def _rows_of_group(variant: Variant) -> int:
    return int(variant["rows"] * PORTABLE_THREADS // variant["lanes"])


def _held(variant: Variant, matrices: int, width: int) -> int:
    return int(variant["rows"] * matrices * _ROW_REGISTERS + width // _PIECE * _PIECE_WORDS)


def registers(job: Job, variant: Variant) -> int:
    return _held(variant, len(job.kernel.stages), _width(job))


def terms(problem: MatmulProblem, variant: Variant, target: Target) -> Terms:
    rows, width = variant["rows"] * problem.matrices, _STEP_BITS // problem.b_bits
    steps, pieces = math.ceil(problem.k / width / variant["lanes"]), math.ceil(problem.k / _PIECE / PORTABLE_THREADS)
    count = problem.batch * problem.m * math.ceil(problem.n / _rows_of_group(variant))
    held = _held(variant, problem.matrices, width) + _OTHER_REGISTERS
    groups, rounds = occupancy(count, problem.units, PORTABLE_THREADS, held)
    return {
        **problem.streaming,
        # What the workgroups on a compute unit take turns at, counted for one of their threads.
        "piece": groups * problem.k / _PIECE / PORTABLE_THREADS,
        "product": groups * steps * rows * width,
        "group": groups,
        # What a thread waits for, side by side with the other workgroups there.
        "start": rounds,
        "memory": rounds * steps,
        "own_piece": rounds * pieces,
        "own_product": rounds * steps * rows * width,
        "own_node": rounds * variant["rows"] * problem.epilogue_nodes,
    }


def candidates(job: Job) -> Costs:
    """An element is exact to 2^-23 of its piece's magnitudes, so this serves only where half would."""
    root, target = job.primitive(Matmul), job.target
    if not suits_matvec(root) or not job.kernel.root.allows_half or target.fast_dot != "signed":
        return {}
    problem = matmul_problem(job)
    is_whole = isinstance(root.depth, int) and root.depth % _width(job) == 0
    if problem.m > 1 or not is_whole or not all(_as_stored(job, matrix) for matrix in matrices_of(job)):
        return {}
    room = target.max_shared_bytes - problem.k // _PIECE * _PIECE_WORDS * 4
    return {
        variant: nanoseconds("matvec_integer", terms(problem, variant, target))
        for variant in supported_variants("matvec_integer", target)
        if exchanged_bytes(job, variant, problem) <= room
    }


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root, width = job.primitive(Matmul), _width(job)
    matrices = list(filter(None, (_as_stored(job, matrix) for matrix in matrices_of(job))))
    (batch, m, n), k = root.shape, root.depth
    hooks.load("load_vector", root.a, _PIECE)
    if root.unnormalized:
        hooks.load("load_unnormalized", root.unnormalized, _PIECE)
    for part, (codes, scale) in enumerate(matrices):
        hooks.load_bits(f"load_codes{part}", codes, width)
        if scale:
            define_scale(hooks, part, scale, width)
    hooks.store(variant["rows"])
    options = {
        "is_scaled": [matrix.scale is not None for matrix in matrices],
        "is_normed": root.unnormalized is not None,
        "shuffle_span": job.shuffle_span(variant),
    }
    constants: dict[str, Dim | str] = {
        "M": m,
        "N": n,
        "STEPS": k // width,
        "PIECE": _PIECE,
        "CODE_BITS": _STEP_BITS // width,
        "EPSILON": literal(root.epsilon, "float32"),
    }
    groups = batch * m * ceil_div(n, _rows_of_group(variant))
    return Launch(groups, PORTABLE_THREADS, 2 * upper(batch * m * n * k) * len(matrices), constants, options)
