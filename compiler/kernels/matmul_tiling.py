"""Which tiles of the shared-memory matmuls fit a target."""

import math
from dataclasses import dataclass
from functools import lru_cache

from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.variants import Variant, supported_variants

OPERAND_DTYPES = {
    "matmul_cooperative": "float16",
    "matmul_half": "float16",
    "matmul_shared": "float32",
    "matmul_integer": "int8",
}
_SMALL_SHARED_VECTORS = 1024
_WORDS_PER_VECTOR = 4
_WORD_BY_WORD = ("matmul_shared", "matmul_half")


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


def transposed_rows(variant: Variant, tiles: Tiling, rows: int) -> int:
    """How many neighbours among an operand's `rows` a thread loads, to transpose them in its registers."""
    loads, rest = divmod(rows * tiles.step_vectors, tiles.threads)
    return math.gcd(loads, _WORDS_PER_VECTOR) if variant.template in _WORD_BY_WORD and not rest else 1


def has_matrix_units(target: Target) -> bool:
    return any(tiling(variant, target) for variant in supported_variants("matmul_cooperative", target))
