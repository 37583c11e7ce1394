"""Tiled matmul and implicit-GEMM convolution, on matrix units, integer dot products or plain multiply-adds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from vkdelegate.compiler.hooks import Hooks
from vkdelegate.compiler.ir import Field, IntegerMatmul, field
from vkdelegate.compiler.kernels import matmul_register
from vkdelegate.compiler.kernels.family import Job, Launch
from vkdelegate.compiler.scalar import Scalar, cast
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.symbolic import Dim, ceil_div, upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.variants import Variant, supported_variants

_SMALL_SHARED_VECTORS = 1024
_STEP_LATENCY = 512
_OPERAND_DTYPES = {"matmul_cooperative": "float16", "matmul_shared": "float32", "matmul_integer": "int8"}
_EXACT_DEPTH = 1024  # up to here, sums of products of 8-bit codes are exact in single


@dataclass(frozen=True)
class Tiling:
    """What follows from a variant on a target. Shared memory is counted in 16-byte vectors."""

    is_cooperative: bool
    block: tuple[int, ...]
    tile: tuple[int, ...]
    threads: int
    step_vectors: int
    passes: int
    shared_vectors: int


@lru_cache(maxsize=1024)
def tiling(variant: Variant, target: Target) -> Tiling | None:
    """None if the variant does not fit the target."""
    is_cooperative = variant.template == "matmul_cooperative"
    per_vector = 128 // BITS[_OPERAND_DTYPES[variant.template]]
    block, slices = target.matrix_shape if is_cooperative else (4, 4, per_vector), variant["slices"]
    tile = tile_m, tile_n, tile_k = tuple(variant[f"tile_{axis}"] * size for axis, size in zip("mnk", block))
    grid = (variant["grid_m"], variant["grid_n"], slices)
    threads = math.prod(grid) * (target.subgroup_size if is_cooperative else 1)
    step_vectors = tile_k // per_vector
    if threads > target.max_invocations or threads % step_vectors:
        return None

    rows, blocks_m = tile_m + tile_n, tile_m // (grid[0] * block[0])
    operands = rows * step_vectors + (rows if is_cooperative else rows // 4)
    # Results reuse the operands' memory, in several passes if they are larger.
    results = slices * tile_m * (tile_n // 4 + 1)
    counts = (count for count in range(1, blocks_m) if blocks_m % count == 0)
    passes = next((count for count in counts if results // count <= max(operands, _SMALL_SHARED_VECTORS)), blocks_m)
    needed = max(operands, results // passes)
    if needed * 16 > target.max_shared_bytes:
        return None
    return Tiling(is_cooperative, block, tile, threads, step_vectors, passes, needed)


def estimated_time(variant: Variant, tiles: Tiling, sizes: tuple[int, ...], units: int) -> float:
    """In units of one loaded element. The weights were fitted on an H200 to the timings of `vkdelegate tune --json`."""
    (batch, m, n, k), (tile_m, tile_n, tile_k) = sizes, tiles.tile
    multiply_add, result, start_up = (1 / 64, 8, 4096) if tiles.is_cooperative else (1 / 4, 0, 32768)
    element = 1 / 4 if variant.template == "matmul_integer" else 1
    steps, area = math.ceil(k / tile_k), tile_m * tile_n
    main_loop = steps * tile_k * element * (tile_m + tile_n + area * multiply_add)
    epilogue = area * (result + variant["slices"] / 2)
    waves = math.ceil(batch * math.ceil(m / tile_m) * math.ceil(n / tile_n) / units)
    return float(waves * (start_up + main_loop + epilogue) + steps * _STEP_LATENCY)


def candidates(job: Job) -> list[Variant]:
    stage = job.kernel.root
    sizes = tuple(map(upper, (*stage.tensor.shape, stage.fields[0].shape[2])))
    is_integer = isinstance(stage.tensor, IntegerMatmul)
    # Half holds 8-bit codes exactly, and matrix units are several times faster than dot products.
    allows_half = (is_integer and len(stage.fields) == 2 and sizes[3] <= _EXACT_DEPTH) or (
        stage.allows_half and stage.tensor.dtype != "int32"
    )
    templates = ["matmul_cooperative"] * allows_half + ["matmul_integer" if is_integer else "matmul_shared"]
    ranks = {
        variant: (preference, -len(variant.features), estimated_time(variant, tiles, sizes, job.target.compute_units))
        for preference, template in enumerate(templates)
        for variant in supported_variants(template, job.target)
        if (tiles := tiling(variant, job.target))
    }
    tiled, in_registers = sorted(ranks, key=ranks.__getitem__), [] if is_integer else matmul_register.candidates(job)
    has_matrix_units = any(variant.template == "matmul_cooperative" for variant in tiled)
    return in_registers + tiled if job.target.register_tile_threads and not has_matrix_units else tiled + in_registers


def _as_floats(codes: Field, scales: Sequence[Field] = ()) -> Field:
    def element(at: tuple[Dim, ...]) -> Scalar:
        value = cast(codes.at(at), "float32")
        return value * scales[0].at((*at[:2], at[2] // (codes.shape[2] // scales[0].shape[2]))) if scales else value

    return field(codes.shape, element)


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    if variant.template == "matmul_register":
        return matmul_register.launch(job, variant, hooks)
    root, (a, b, *scales) = job.kernel.root.tensor, job.kernel.root.fields
    (batch, m, n), k = root.shape, a.shape[2]
    tiles, operand_dtype = tiling(variant, job.target), _OPERAND_DTYPES[variant.template]
    assert tiles
    if isinstance(root, IntegerMatmul) and tiles.is_cooperative:
        a, b, scales = _as_floats(a), _as_floats(b, scales), []
    hooks.load_vector("load_a", a, operand_dtype)
    hooks.load_vector("load_b", b, operand_dtype)
    width = max(job.vector_width(n), 4)
    hooks.store(width)
    constants = {
        **dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), tiles.block)),
        "M": m,
        "N": n,
        "K_VECTORS": k // (tiles.tile[2] // tiles.step_vectors),
        "STEP_VECTORS": tiles.step_vectors,
        "SHARED_VECTORS": tiles.shared_vectors,
        "WIDTH": width,
    }
    if scales:
        hooks.load("load_scale", scales[0], 1)
        constants["GROUP_VECTORS"] = k // scales[0].shape[2] // 16
    options = {
        "passes": tiles.passes,
        "is_grouped": bool(scales),
        "sums_integers": root.dtype == "int32" and not tiles.is_cooperative,
        "result_type": hooks.bindings.compute_type(root.dtype),
    }
    groups = batch * ceil_div(m, tiles.tile[0]) * ceil_div(n, tiles.tile[1])
    return Launch(groups, tiles.threads, 2 * upper(batch * m * n * k), constants, options)
