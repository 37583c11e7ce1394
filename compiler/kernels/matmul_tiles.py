"""Which tiles of the shared-memory matmuls fit a target, and how long each should take."""

import math
from dataclasses import dataclass
from functools import lru_cache

from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.variants import Variant, supported_variants

OPERAND_DTYPES = {"matmul_cooperative": "float16", "matmul_shared": "float32", "matmul_integer": "int8"}
_SMALL_SHARED_VECTORS = 1024
_UNIT_REGISTERS = 65536
_OTHER_REGISTERS = 56  # of a thread, beside its sums and the vectors on their way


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
    per_vector = 128 // BITS[OPERAND_DTYPES[variant.template]]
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
    # Room for what matmul_moments.glsl keeps of a folded norm, in pairs of floats.
    moments = tile_m * (math.ceil(step_vectors / target.subgroup_size) + 1) + 2 if is_cooperative else 0
    if needed * 16 + moments * 8 > target.max_shared_bytes:
        return None
    return Tiling(is_cooperative, block, tile, threads, step_vectors, passes, needed)


def has_matrix_units(target: Target) -> bool:
    return any(tiling(variant, target) for variant in supported_variants("matmul_cooperative", target))


@dataclass(frozen=True)
class Problem:
    sizes: tuple[int, ...]  # batch, m, n and k
    units: float  # the compute units that it can count on
    is_padded: bool  # whether loads of A have conditions, as in most convolutions
    epilogue_nodes: int


@dataclass(frozen=True)
class _Costs:
    """Nanoseconds, fitted on an H200 to the time of every tile in each wave of whole models."""

    # What the workgroups on a compute unit take turns at: for each vector or element.
    load: float
    shared_read: float
    product: float
    partial_sum: float
    # What a thread waits for, side by side with the other workgroups there.
    start: float
    step: float
    memory: float  # hidden in part by a greater depth
    own_load: float
    own_padding: float
    own_result: float
    own_node: float


_COOPERATIVE = _Costs(
    load=0.054, shared_read=0.069, product=0.00087, partial_sum=0.11,
    start=640, step=40, memory=170, own_load=13, own_padding=11, own_result=0, own_node=1.9,
)  # fmt: skip
_PLAIN = _Costs(
    load=0.12, shared_read=0, product=0.022, partial_sum=0.043,
    start=510, step=0, memory=0, own_load=63, own_padding=0, own_result=24, own_node=0,
)  # fmt: skip


def estimated_time(variant: Variant, tiles: Tiling, problem: Problem) -> float:
    """Large tiles move less. Small ones fill the device, and several on one unit hide each other's waits."""
    (batch, m, n, k), (tile_m, tile_n, tile_k) = problem.sizes, tiles.tile
    costs = _COOPERATIVE if tiles.is_cooperative else _PLAIN
    steps, area, loads = math.ceil(k / tile_k), tile_m * tile_n, (tile_m + tile_n) * tiles.step_vectors
    reads = (tile_m * variant["grid_n"] + tile_n * variant["grid_m"]) * tiles.step_vectors
    sums = area * variant["slices"]

    step_work = loads * costs.load + reads * costs.shared_read + area * tiles.step_vectors * costs.product
    work = steps * step_work + sums * costs.partial_sum
    load_wait = costs.own_load + problem.is_padded * costs.own_padding
    step_wait = costs.step + costs.memory / variant["depth"] + loads / tiles.threads * load_wait
    result_wait = costs.own_result + problem.epilogue_nodes * costs.own_node
    wait = costs.start + steps * step_wait + area / tiles.threads * result_wait

    groups = math.ceil(batch * math.ceil(m / tile_m) * math.ceil(n / tile_n) / problem.units)
    resident = max(_UNIT_REGISTERS // (sums + 4 * variant["depth"] * loads + _OTHER_REGISTERS * tiles.threads), 1)
    return float(groups * work + math.ceil(groups / resident) * wait)
