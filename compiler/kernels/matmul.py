"""Tiled matmul and implicit-GEMM convolution, on matrix units, integer dot products or plain multiply-adds."""

from collections.abc import Sequence

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.primitives import Field, IntegerMatmul, NormalizedMatmul, field
from vkdelegate.compiler.ir.scalar import Scalar, cast, loads
from vkdelegate.compiler.kernels import matmul_register
from vkdelegate.compiler.kernels.family import Job, Launch
from vkdelegate.compiler.kernels.matmul_tiles import OPERAND_DTYPES, Problem, estimated_time, has_matrix_units, tiling
from vkdelegate.serialization.symbolic import Dim, ceil_div, upper
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant, supported_variants

_EXACT_DEPTH = 1024  # up to here, sums of products of 8-bit codes are exact in single


def _problem(job: Job) -> Problem:
    stage = job.kernel.root
    return Problem(
        tuple(map(upper, (*stage.tensor.shape, stage.fields[0].shape[2]))),
        job.target.compute_units * job.share,
        any(load.mask for load in loads(stage.fields[0].body)),
        job.kernel.epilogue_nodes,
    )


def candidates(job: Job) -> list[Variant]:
    stage, problem = job.kernel.root, _problem(job)
    is_integer = isinstance(stage.tensor, IntegerMatmul)
    # Half holds 8-bit codes exactly, and matrix units are several times faster than dot products.
    allows_half = (is_integer and len(stage.fields) == 2 and problem.sizes[3] <= _EXACT_DEPTH) or (
        stage.allows_half and stage.tensor.dtype != "int32"
    )
    templates = ["matmul_cooperative"] * allows_half + ["matmul_integer" if is_integer else "matmul_shared"]
    ranks = {
        variant: (preference, -len(variant.features), estimated_time(variant, tiles, problem))
        for preference, template in enumerate(templates)
        for variant in supported_variants(template, job.target)
        if (tiles := tiling(variant, job.target))
    }
    tiled, in_registers = sorted(ranks, key=ranks.__getitem__), [] if is_integer else matmul_register.candidates(job)
    if isinstance(stage.tensor, NormalizedMatmul):
        return [variant for variant in tiled if variant.template == "matmul_cooperative"]
    prefers_registers = job.target.register_tile_threads and not (allows_half and has_matrix_units(job.target))
    return in_registers + tiled if prefers_registers else tiled + in_registers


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
    tiles, operand_dtype = tiling(variant, job.target), OPERAND_DTYPES[variant.template]
    assert tiles
    if isinstance(root, IntegerMatmul) and tiles.is_cooperative:
        a, b, scales = _as_floats(a), _as_floats(b, scales), []
    hooks.load_vector("load_a", a, operand_dtype)
    hooks.load_vector("load_b", b, operand_dtype)
    width = max(job.vector_width(n), 4)
    hooks.store(width)
    constants: dict[str, Dim | str] = {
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
    if isinstance(root, NormalizedMatmul):
        constants["EPSILON"] = literal(root.epsilon, "float32")
    options = {
        "normalizes": isinstance(root, NormalizedMatmul),
        "passes": tiles.passes,
        "is_grouped": bool(scales),
        "sums_integers": root.dtype == "int32" and not tiles.is_cooperative,
        "result_type": hooks.bindings.compute_type(root.dtype),
    }
    groups = batch * ceil_div(m, tiles.tile[0]) * ceil_div(n, tiles.tile[1])
    return Launch(groups, tiles.threads, 2 * upper(batch * m * n * k), constants, options)
