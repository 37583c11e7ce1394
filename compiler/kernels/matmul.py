"""Tiled matmul and implicit-GEMM convolution, on matrix units, integer dot products or plain multiply-adds."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.expressions import Field, Scalar, cast
from vkdelegate.compiler.ir.primitives import Matmul, field
from vkdelegate.compiler.kernels.cost_model import (
    MatmulProblem,
    Terms,
    matmul_problem,
    nanoseconds,
    occupancy,
    price_list,
)
from vkdelegate.compiler.kernels.family import FALLBACK_PENALTY, Costs, Job, Launch
from vkdelegate.compiler.kernels.matmul_tiling import OPERAND_DTYPES, Tiling, tiling, transposed_rows
from vkdelegate.compiler.passes.few_rows import suits_matvec
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.symbolic import Dim, ceil_div, upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("matmul_cooperative", "matmul_half", "matmul_shared", "matmul_integer")

_EXACT_DEPTH = 1024  # up to here, sums of products of 8-bit codes are exact in single
_OTHER_REGISTERS = 56  # of a thread, beside its sums and the vectors on their way
_UNPACKED_BYTES = 32  # registers for a vector of each operand, where there is no dot product
_FEW_STEPS = 8  # more, written out, cost more in fetching instructions than they save
_CROWDED = 1.5  # workgroups for each compute unit
_LARGEST_SMALL_TILE = 64 * 64  # of which a compute unit holds several


def _held(tiles: Tiling, variant: Variant, depth: int) -> float:
    """The registers for a thread's sums, and for the vectors on their way."""
    tile_m, tile_n, tile_k = tiles.tile
    sums = tile_m * tile_n * variant["slices"] * (2 if variant.template == "matmul_half" else 1)
    held_steps = min(2 * variant["depth"] - 1, math.ceil(depth / tile_k))
    return float(sums + 4 * held_steps * (tile_m + tile_n) * tiles.step_vectors) / tiles.threads


def _held_columns(tiles: Tiling, variant: Variant, target: Target) -> int:
    """Of those of one thread, in matmul_shared.glsl."""
    if variant.template == "matmul_shared" and not target.traits.is_lean:
        return int(tiles.tile[1] // variant["grid_n"])
    return transposed_rows(variant, tiles, tiles.tile[1])


def registers(job: Job, variant: Variant) -> int:
    tiles, matmul = tiling(variant, job.target), job.primitive(Matmul)
    assert tiles
    rows, columns = tiles.tile[0] // variant["grid_m"], tiles.tile[1] // variant["grid_n"]
    if tiles.is_cooperative:  # RDNA3 holds each operand twice
        operands = (columns + tiles.block[0]) * tiles.block[2] / job.target.subgroup_size
    else:
        held_columns = max(_held_columns(tiles, variant, job.target), tiles.block[1])
        operands = 4 * (rows + held_columns) + (_UNPACKED_BYTES if variant.get("dot") is False else 0)
    addresses = 2 * sum(tiles.tile[:2]) * tiles.step_vectors / tiles.threads
    return math.ceil(_held(tiles, variant, upper(matmul.depth)) + float(operands + addresses))


def _tile_count(problem: MatmulProblem, tiles: Tiling) -> int:
    return problem.batch * math.ceil(problem.m / tiles.tile[0]) * math.ceil(problem.n / tiles.tile[1])


def terms(problem: MatmulProblem, variant: Variant, target: Target) -> Terms:
    """Large tiles move less. Small ones fill the device, and several on one unit hide each other's waits."""
    tiles = tiling(variant, target)
    assert tiles
    (tile_m, tile_n, tile_k), vectors = tiles.tile, tiles.step_vectors
    steps, area, loads = math.ceil(problem.k / tile_k), tile_m * tile_n, (tile_m + tile_n) * vectors
    operand_bits, sums = BITS[OPERAND_DTYPES[variant.template]], area * variant["slices"]
    converted = (tile_m * (problem.a_bits != operand_bits) + tile_n * (problem.b_bits != operand_bits)) * tile_k
    count = _tile_count(problem, tiles)
    held = _held(tiles, variant, problem.k) + _OTHER_REGISTERS
    step_bytes = (tile_m * problem.a_bits + tile_n * problem.b_bits) * tile_k / 8
    groups, rounds = occupancy(count, problem.units, tiles.threads, held)
    return {
        **problem.streaming,
        # What all compute units take turns at: the cache that they share.
        "cached_byte": count * steps * step_bytes / problem.units,
        # What the workgroups on a compute unit take turns at: for each vector, or for each element.
        "load": groups * steps * loads,
        "conversion": groups * steps * converted,
        "shared_read": groups * steps * (tile_m * variant["grid_n"] + tile_n * variant["grid_m"]) * vectors,
        "product": groups * steps * area * vectors,
        "partial_sum": groups * sums,
        # What a thread waits for, side by side with the other workgroups there.
        "start": rounds,
        "step": rounds * steps,
        "memory": rounds * math.ceil(steps / variant["depth"]),
        "own_load": rounds * steps * loads / tiles.threads,
        "own_conversion": rounds * steps * converted / tiles.threads,
        "own_padding": rounds * steps * tile_m * vectors / tiles.threads * problem.is_padded,
        "own_product": rounds * steps * area * vectors / tiles.threads,
        "own_partial_sum": rounds * sums / tiles.threads,
        "own_result": rounds * area / tiles.threads,
        "own_node": rounds * area / tiles.threads * problem.epilogue_nodes,
    }


def may_sum_in_half(job: Job) -> bool:
    return job.allows_half_sums and job.kernel.root.allows_half and not job.primitive(Matmul).is_on_codes


def _templates(job: Job) -> list[str]:
    matmul = job.primitive(Matmul)
    if matmul.unnormalized or len(job.kernel.stages) > 1:
        return []
    if matmul.divides_by_deviation:
        return ["matmul_cooperative"]
    # Half holds 8-bit codes exactly.
    is_exact = matmul.is_on_codes and not matmul.scales and upper(matmul.depth) <= _EXACT_DEPTH
    allows_half = is_exact or (job.kernel.root.allows_half and matmul.dtype != "int32")
    plain = ["matmul_integer"] if matmul.is_on_codes else ["matmul_shared", *["matmul_half"] * may_sum_in_half(job)]
    return ["matmul_cooperative"] * allows_half + plain


def candidates(job: Job) -> Costs:
    problem, target = matmul_problem(job), job.target

    # No tile has been measured to win for one row, though the prices say so for the smallest.
    is_for_matvec = problem.m == 1 and suits_matvec(job.kernel.primitive)

    def cost(variant: Variant) -> float:
        time = nanoseconds(price_list(variant.template, problem), terms(problem, variant, target))
        time *= FALLBACK_PENALTY if is_for_matvec else 1
        if variant.template == "matmul_cooperative":
            return time
        is_emulated = variant.template == "matmul_integer" and not variant["dot"]
        return time * (FALLBACK_PENALTY if is_emulated else 1) * job.shared_memory_penalty

    variants = (variant for template in _templates(job) for variant in supported_variants(template, target))
    return {variant: cost(variant) for variant in variants if tiling(variant, target)}


def as_floats(codes: Field, scales: Field | None = None) -> Field:
    def element(at: tuple[Dim, ...]) -> Scalar:
        value = cast(codes.at(at), "float32")
        return value * scales.at((*at[:2], at[2] // (codes.shape[2] // scales.shape[2]))) if scales else value

    return field(codes.shape, element)


def _kind_of_loop(job: Job, variant: Variant, tiles: Tiling) -> str:
    """Over K. Two kinds need no branch to fetch ahead, and so fewer copies between registers, but more registers."""
    matmul, is_deep = job.primitive(Matmul), variant["depth"] > 1
    is_short = upper(matmul.depth) <= _FEW_STEPS * tiles.tile[2]
    if job.target.traits.is_lean:
        return "plain"
    if tiles.is_cooperative:
        is_small = is_short and job.bits_read(matmul.b) == BITS["float16"]  # decoding weights takes much code
        return "unrolled" if is_small and is_deep and isinstance(matmul.depth, int) else "plain"
    if is_short or is_deep or matmul.is_on_codes:
        return "plain"
    # The driver then fetches late, so other workgroups on the same unit have to hide the wait.
    problem, (tile_m, tile_n, _) = matmul_problem(job), tiles.tile
    is_crowded = _tile_count(problem, tiles) > _CROWDED * problem.units and tile_m * tile_n <= _LARGEST_SMALL_TILE
    return "always fetching" if is_crowded and not problem.is_padded else "plain"


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Matmul)
    a, b, scales = root.a, root.b, root.scales
    (batch, m, n), k = root.shape, a.shape[2]
    tiles, operand_dtype = tiling(variant, job.target), OPERAND_DTYPES[variant.template]
    assert tiles
    if root.is_on_codes and tiles.is_cooperative:
        a, b, scales = as_floats(a), as_floats(b, scales), None
    hooks.load_vector("load_a", a, operand_dtype)
    hooks.load_vector("load_b", b, operand_dtype)
    width = max(job.vector_width(n), 4)
    hooks.store(width)
    constants: dict[str, Dim | str] = {
        **dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), tiles.block)),
        "BATCH": batch,
        "M": m,
        "N": n,
        "K_VECTORS": k // (tiles.tile[2] // tiles.step_vectors),
        "STEP_VECTORS": tiles.step_vectors,
        "SHARED_VECTORS": tiles.shared_vectors,
        "RUN_A": transposed_rows(variant, tiles, tiles.tile[0]),
        "RUN_B": transposed_rows(variant, tiles, tiles.tile[1]),
        "HELD_COLUMNS": _held_columns(tiles, variant, job.target),
        "WIDTH": width,
    }
    if scales:
        hooks.load("load_scale", scales, 1)
        constants["GROUP_VECTORS"] = k // scales.shape[2] // 16
    if root.divides_by_deviation:
        constants["EPSILON"] = literal(root.epsilon, "float32")
    options = {
        "kind_of_loop": _kind_of_loop(job, variant, tiles),
        "is_padded": matmul_problem(job).is_padded,
        "normalizes": root.divides_by_deviation,
        "passes": tiles.passes,
        "is_grouped": bool(scales),
        "sums_integers": root.dtype == "int32" and not tiles.is_cooperative,
        "result_type": hooks.bindings.compute_type(root.dtype),
    }
    groups = batch * ceil_div(m, tiles.tile[0]) * ceil_div(n, tiles.tile[1])
    return Launch(groups, tiles.threads, 2 * upper(batch * m * n * k), constants, options)
