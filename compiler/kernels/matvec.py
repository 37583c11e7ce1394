"""Products of one or a few vectors and a matrix, which are bound by reading the weights."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.expressions import Field, Op
from vkdelegate.compiler.ir.layout import vector_of
from vkdelegate.compiler.ir.limits import PORTABLE_THREADS
from vkdelegate.compiler.ir.positions import axes
from vkdelegate.compiler.ir.primitives import Matmul
from vkdelegate.compiler.kernels.cost_model import MatmulProblem, Terms, matmul_problem, nanoseconds, occupancy
from vkdelegate.compiler.kernels.family import FALLBACK_PENALTY, Costs, Job, Launch
from vkdelegate.compiler.passes.few_rows import suits_matvec
from vkdelegate.serialization.symbolic import Dim, ceil_div, exact_divide, upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("matvec",)
_LOADS_IN_FLIGHT = 8  # of one thread
_MOST_VECTORS = 64  # tiles are faster well before this, and the prices are fitted no further
_WIDEST_VECTOR = 16  # elements; more were slower
_LEAN_VECTOR = 8
_OTHER_REGISTERS = 32  # of a thread, beside its sums and the vectors on their way


def _width(bits: int, depth: Dim) -> int:
    """The elements in 16 bytes of weights, or fewer if a row is no multiple of that."""
    return next(w for w in (_WIDEST_VECTOR, 8, 4) if w <= max(128 // bits, 4) and exact_divide(depth, w) is not None)


def _vectors(variant: Variant) -> int:
    return int(variant.get("vectors", 1))


def _unrolled(rounds: int, variant: Variant, matrices: int) -> int:
    """The rounds whose loads are issued together."""
    most = max(_LOADS_IN_FLIGHT // (variant["rows"] * matrices + _vectors(variant) - 1), 1)
    return max(count for count in range(1, most + 1) if rounds % count == 0)


def terms(problem: MatmulProblem, variant: Variant, target: Target) -> Terms:
    lanes, vectors, rows = variant["lanes"], _vectors(variant), variant["rows"] * problem.matrices
    width = _width(problem.b_bits, problem.k + -problem.k % 4)
    steps = math.ceil(problem.k / width / lanes)
    unrolled = _unrolled(steps, variant, problem.matrices)
    teams = problem.batch * math.ceil(problem.m / vectors) * math.ceil(problem.n / variant["rows"])
    held = vectors * (rows + unrolled * width) + unrolled * rows * width * problem.b_bits / 32 + _OTHER_REGISTERS
    groups, rounds = occupancy(teams * lanes / PORTABLE_THREADS, problem.units, PORTABLE_THREADS, held)
    exchanges = vectors * (rows + problem.is_normed) + math.log2(lanes)
    return {
        **problem.streaming,
        # What the workgroups on a compute unit take turns at, counted for one of their threads.
        "weight_load": groups * steps * rows,
        "weight_bit": groups * steps * rows * width * problem.b_bits,
        "decoding": groups * steps * rows * width * (problem.b_bits < 16),
        "product": groups * steps * rows * width * vectors,
        "vector_element": groups * steps * width * vectors,
        "normed_element": groups * steps * width * vectors * problem.is_normed,
        "padding": groups * steps * vectors * problem.is_padded,
        "exchange": groups * exchanges,
        "group": groups,
        # What a thread waits for, side by side with the other workgroups there.
        "start": rounds,
        "memory": rounds * steps / unrolled,
        "own_weight_load": rounds * steps * rows,
        "own_decoding": rounds * steps * rows * width * (problem.b_bits < 16),
        "own_normed_element": rounds * steps * width * vectors * problem.is_normed,
        "own_product": rounds * steps * rows * width * vectors,
        "own_exchange": rounds * exchanges,
        "own_barrier": rounds * (lanes > target.subgroup_size),
        "own_node": rounds * variant["rows"] * vectors * problem.epilogue_nodes,
    }


def exchanged_bytes(job: Job, variant: Variant, problem: MatmulProblem) -> int:
    """The shared memory in which a team adds up its sums."""
    sums, span = _vectors(variant) * (variant["rows"] * problem.matrices + problem.is_normed), job.shuffle_span(variant)
    return int(4 * math.ceil(sums / span) * PORTABLE_THREADS * (variant["lanes"] > span))


def candidates(job: Job) -> Costs:
    if not suits_matvec(job.kernel.primitive):
        return {}
    problem, most_rows = matmul_problem(job), upper(job.kernel.primitive.shape[1])
    if problem.m > _MOST_VECTORS:
        return {}

    def cost(variant: Variant) -> float:
        time = nanoseconds("matvec", terms(problem, variant, job.target))
        return time * (1 if variant["shuffle"] else FALLBACK_PENALTY)

    def fits(variant: Variant) -> bool:
        has_room = exchanged_bytes(job, variant, problem) <= job.target.max_shared_bytes
        return has_room and _vectors(variant) < 2 * most_rows

    return {variant: cost(variant) for variant in supported_variants("matvec", job.target) if fits(variant)}


def _shape_of_loop(job: Job, variant: Variant) -> tuple[int, int]:
    """The elements of a vector, and the rounds that are unrolled."""
    matmul = job.primitive(Matmul)
    width = _width(job.bits_read(matmul.b), matmul.depth)
    if job.target.traits.is_lean:
        return min(width, _LEAN_VECTOR), 1
    return width, _unrolled(math.ceil(upper(matmul.depth) // width / variant["lanes"]), variant, len(job.kernel.stages))


def registers(job: Job, variant: Variant) -> int:
    """Its sums, its vectors, the weights on their way, and one vector of those decoded."""
    (width, unrolled), rows = _shape_of_loop(job, variant), variant["rows"] * len(job.kernel.stages)
    words = math.ceil(width * job.bits_read(job.primitive(Matmul).b) / 32) + 1
    return int(_vectors(variant) * (rows + 1 + width) + unrolled * rows * words + width)


def factored(weights: Field, width: int) -> tuple[Field, Field | None]:
    """A quantized weight's scale is the same across a vector, so it multiplies their sum just once."""
    body, (last, lane) = weights.body, vector_of(weights.shape[2], width)
    if isinstance(body, Op) and body.name == "mul":
        codes, scale = (Field(weights.shape, operand) for operand in body.arguments)
        if lane not in scale.at((*axes(weights.shape)[:2], last)).indices:
            return codes, scale
    return weights, None


def matrices_of(job: Job) -> list[Field]:
    return [stage.primitive.operands["b"] for stage in job.kernel.stages]


def define_scale(hooks: Hooks, part: int, scale: Field, width: int) -> None:
    """The hook that loads one for each step of `width` weights."""
    batch, n, k = scale.shape
    hooks.load(f"load_scale{part}", scale, 1, (batch, n, k // width), lambda *at: (*at[:2], at[2] * width))


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root, matrices = job.primitive(Matmul), matrices_of(job)
    (batch, m, n), k = root.shape, root.depth
    width, unrolled = _shape_of_loop(job, variant)
    hooks.load("load_vector", root.a, width)
    if root.unnormalized:
        hooks.load("load_unnormalized", root.unnormalized, width)
    is_scaled = []
    for part, matrix in enumerate(matrices):
        codes, scale = factored(matrix, width)
        hooks.load(f"load_weights{part}", codes, width)
        if scale:
            define_scale(hooks, part, scale, width)
        is_scaled.append(scale is not None)
    hooks.store(variant["rows"])
    options = {
        "vectors": _vectors(variant),
        "is_scaled": is_scaled,
        "is_normed": root.unnormalized is not None,
        "unrolled": unrolled,
        "awaits": variant["rows"] * len(matrices) <= _LOADS_IN_FLIGHT and job.target.traits.delays_loads,
        "shuffle_span": job.shuffle_span(variant),
    }
    epsilon = literal(root.epsilon, "float32")
    constants: dict[str, Dim | str] = {
        "BATCH": batch,
        "M": m,
        "N": n,
        "STEPS": k // width,
        "WIDTH": width,
        "EPSILON": epsilon,
    }
    teams = batch * ceil_div(m, _vectors(variant)) * ceil_div(n, variant["rows"])
    groups = ceil_div(teams, PORTABLE_THREADS // variant["lanes"])
    return Launch(groups, PORTABLE_THREADS, 2 * upper(batch * m * n * k) * len(matrices), constants, options)
