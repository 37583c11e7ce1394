"""Matrix-vector products, which are bound by reading the weights."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.layout import vector_of
from vkdelegate.compiler.ir.primitives import Field, Matvec, axes, tensors_read
from vkdelegate.compiler.ir.scalar import Op
from vkdelegate.compiler.kernels.family import PORTABLE_THREADS, Job, Launch
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.symbolic import ceil_div, exact_divide, upper
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant, supported_variants

MAX_DEPTH = 1 << 16
_LOADS_IN_FLIGHT = 16


def _matrices(job: Job) -> list[Field]:
    return [stage.fields[1] for stage in job.kernel.stages]


def _width(job: Job) -> int:
    """The elements in 16 bytes of weights, or fewer if a row is no multiple of that. More than 16 were slower."""
    weights = _matrices(job)[0]
    largest = max(tensors_read([weights]), key=lambda tensor: upper(tensor.numel), default=None)
    widest = max(128 // BITS[job.storages[largest].dtype], 4) if largest else 4
    return next(w for w in (16, 8, 4) if w <= widest and exact_divide(weights.shape[2], w) is not None)


def _factored(weights: Field, width: int) -> tuple[Field, Field | None]:
    """A quantized weight's scale is the same across a vector, so it multiplies their sum just once."""
    body, (last, lane) = weights.body, vector_of(weights.shape[2], width)
    if isinstance(body, Op) and body.name == "mul":
        codes, scale = (Field(weights.shape, operand) for operand in body.arguments)
        if lane not in scale.at((*axes(weights.shape)[:2], last)).indices:
            return codes, scale
    return weights, None


def candidates(job: Job) -> list[Variant]:
    batch, _, n = map(upper, job.kernel.root.tensor.shape)
    parts, width = len(_matrices(job)), _width(job)
    steps = upper(_matrices(job)[0].shape[2]) // width

    def rank(variant: Variant) -> tuple[bool, float]:
        rows, lanes = variant["rows"], variant["lanes"]
        rounds, threads = math.ceil(steps / lanes), batch * math.ceil(n / rows) * lanes
        # In units of one weight: all threads' work, shared out, and then one thread's chain of waits.
        work = threads * (rounds * (rows * parts * (width + 16) + 2 * width) + rows * parts * 4 * math.log2(lanes))
        return not variant["shuffle"], work / min(threads, 2 * job.resident_threads) + 256 * rounds

    return sorted(supported_variants("matvec", job.target), key=rank)


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root, (vector, weights, *normed) = job.kernel.root.tensor, job.kernel.root.fields
    assert isinstance(root, Matvec)
    (batch, n, k), width = weights.shape, _width(job)
    hooks.load("load_vector", vector, width)
    if normed:
        hooks.load("load_normed", normed[0], width)
    is_scaled = []
    for part, matrix in enumerate(_matrices(job)):
        codes, scale = _factored(matrix, width)
        hooks.load(f"load_weights{part}", codes, width)
        if scale:
            hooks.load(f"load_scale{part}", scale, 1, (batch, n, k // width), lambda *at: (*at[:2], at[2] * width))
        is_scaled.append(scale is not None)
    hooks.store(variant["rows"])
    rounds, in_flight = (
        ceil_div(upper(k) // width, variant["lanes"]),
        _LOADS_IN_FLIGHT // (variant["rows"] * len(is_scaled)),
    )
    options = {
        "is_scaled": is_scaled,
        "is_normed": bool(normed),
        "unrolled": max(count for count in range(1, max(in_flight, 1) + 1) if rounds % count == 0),
        "shuffle_span": job.shuffle_span(variant),
    }
    constants = {"BATCH": batch, "N": n, "STEPS": k // width, "WIDTH": width}
    groups = ceil_div(batch * ceil_div(n, variant["rows"]), PORTABLE_THREADS // variant["lanes"])
    work = 2 * upper(batch * n * k) * len(is_scaled)
    return Launch(groups, PORTABLE_THREADS, work, {**constants, "EPSILON": literal(root.epsilon, "float32")}, options)
