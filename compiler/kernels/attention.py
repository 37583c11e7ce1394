"""Flash attention, on matrix units or on plain multiply-adds."""

import math
from dataclasses import dataclass, replace
from typing import Any

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.limits import ROW_ALIGNMENT
from vkdelegate.compiler.ir.primitives import Attention
from vkdelegate.compiler.kernels.cost_model import AttentionProblem, Terms, attention_problem, nanoseconds, occupancy
from vkdelegate.compiler.kernels.family import FALLBACK_PENALTY, Costs, Job, Launch, shuffle_span
from vkdelegate.serialization.symbolic import Dim, ceil_div, upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("attention_cooperative", "attention_shared")

_QUERIES_AND_OUTPUTS = 1.5  # registers for each output, with the half of a query
_OTHER_REGISTERS = 72  # of a thread, beside those, its scores and the vectors on their way
_SOFTMAX_REGISTERS = 7  # for each query of a thread: its largest score, sum and scale, and a vector of it


@dataclass(frozen=True)
class _Tiling:
    """Shared memory is counted in 16-byte vectors."""

    rows: int
    columns: int
    threads: int
    vector_elements: int
    key_vectors: int
    value_vectors: int
    tile_vectors: int
    other_vectors: int


def _round_up(value: Dim, multiple: int) -> int:
    return -(-upper(value) // multiple) * multiple


def _tiling(key_size: Dim, value_size: Dim, variant: Variant, target: Target) -> _Tiling | None:
    if variant.template == "attention_cooperative":
        block_rows, block, splits = target.matrix_shape[0], max(target.matrix_shape[1:]), variant["splits"]
        rows, own_columns = variant["query_blocks"] * block_rows, variant["key_blocks"] * block
        lanes = target.subgroup_size // block_rows
        if not lanes or own_columns % (8 * lanes):
            return None
        keys, values = _round_up(key_size, block) // 8, _round_up(value_size, block) // 8
        tile = max(rows * (keys + 1), splits * own_columns * (keys + values + 2))
        other = splits * rows * (own_columns // 4 + 2)
        tiles = _Tiling(rows, splits * own_columns, splits * rows * lanes, 8, keys, values, tile, other)
    else:
        rows, columns = variant["rows"], variant["columns"]
        threads = rows // 4 * variant["lanes"]
        if "subgroups" in variant.features and threads % target.subgroup_size:
            return None
        keys, values = upper(key_size) // 4, _round_up(value_size, 4 * variant["lanes"]) // 4
        tile = rows * (keys + 1) + columns * (max(keys, values) + 1)
        exchange = 2 * threads if variant["lanes"] > shuffle_span(variant, target) else 0
        tiles = _Tiling(rows, columns, threads, 4, keys, values, tile, columns * (rows // 4 + 1) + exchange)
    shared_bytes = (tiles.tile_vectors + tiles.other_vectors) * 16
    return tiles if tiles.threads <= target.max_invocations and shared_bytes <= target.max_shared_bytes else None


def largest_head(attention: Attention) -> int:
    return max(upper(attention.keys.shape[3]), upper(attention.values.shape[3]))


def _held(tiles: _Tiling, size: int, variant: Variant) -> float:
    """The registers for a thread's queries, scores and outputs, and for the keys and values on their way."""
    outputs, scores = tiles.rows * size * variant.get("splits", 1), 2 * tiles.rows * tiles.columns
    fetched = 4 * tiles.columns * (tiles.key_vectors + tiles.value_vectors)
    return float(_QUERIES_AND_OUTPUTS * outputs + scores + fetched) / tiles.threads


def registers(job: Job, variant: Variant) -> int:
    size = largest_head(job.primitive(Attention))
    tiles = _tiling(size, size, variant, job.target)
    assert tiles
    queries = 4 if variant.template == "attention_shared" else 1
    return math.ceil(_held(tiles, size, variant)) + queries * _SOFTMAX_REGISTERS


def terms(problem: AttentionProblem, variant: Variant, target: Target) -> Terms:
    size = _round_up(problem.size, ROW_ALIGNMENT)
    tiles = _tiling(size, size, variant, target)
    assert tiles
    steps, scores = math.ceil(problem.keys / problem.splits / tiles.columns), tiles.rows * tiles.columns
    count = problem.heads * problem.splits * math.ceil(problem.queries / tiles.rows)
    groups, rounds = occupancy(count, problem.units, tiles.threads, _held(tiles, size, variant) + _OTHER_REGISTERS)
    return {
        "dispatch": 1,
        # What the workgroups on a compute unit take turns at, for each element.
        "load": groups * steps * tiles.columns * size,
        "product": groups * steps * scores * size,
        "score": groups * steps * scores,
        "bias": groups * steps * scores * problem.has_bias,
        "rescaling": groups * steps * tiles.threads * size,
        "result": groups * tiles.threads * size,
        # What a thread waits for, side by side with the other workgroups there.
        "start": rounds,
        "step": rounds * steps,
        "own_load": rounds * steps * tiles.columns * size / tiles.threads,
        "own_product": rounds * steps * scores * size / tiles.threads,
        "own_score": rounds * steps * scores / tiles.threads,
    }


def candidates(job: Job) -> Costs:
    attention, problem, target = job.primitive(Attention), attention_problem(job), job.target
    if attention.newest_row:
        return {}
    size = largest_head(attention)

    def cost(variant: Variant) -> float:
        time = nanoseconds(variant.template, terms(replace(problem, size=size), variant, target))
        return time * (1 if "subgroups" in variant.features else FALLBACK_PENALTY) * job.shared_memory_penalty

    templates = TEMPLATES if job.kernel.root.allows_half else ("attention_shared",)
    variants = (variant for template in templates for variant in supported_variants(template, target))
    return {variant: cost(variant) for variant in variants if _tiling(size, size, variant, target)}


def scoring(job: Job, hooks: Hooks, bias_width: int) -> tuple[dict[str, Dim | str], dict[str, Any]]:
    """Define what attention_scores.glsl needs, and give its constants and options."""
    root = job.primitive(Attention)
    hooks.load("load_offset", root.offset, 1)
    if root.sinks:
        hooks.load("load_sink", root.sinks, 1)
    if root.bias:
        hooks.load("load_bias", root.bias, bias_width)
    constants: dict[str, Dim | str] = {
        "HEADS": root.shape[2],
        "QUERIES": root.queries.shape[2],
        "KEYS": root.keys.shape[2],
        "KEY_SPLITS": root.splits,
        "WINDOW": root.scoring.window,
        "CHUNK": root.scoring.chunk,
        "SCALE": literal(root.scoring.scale, "float32"),
        "SOFTCAP": literal(root.scoring.softcap, "float32"),
        "FILL": literal(root.scoring.fill, "float32"),
        "HIDDEN_ROW": literal(math.nan if root.scoring.hidden_row_is_nan else 0, "float32"),
    }
    options = {
        "is_causal": root.scoring.is_causal,
        "has_softcap": bool(root.scoring.softcap),
        "has_bias": root.bias is not None,
        "has_fill": bool(root.scoring.fill),
        "has_sinks": root.sinks is not None,
    }
    return constants, options


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Attention)
    (batch, heads, queries, key_size), value_size = root.queries.shape, root.values.shape[3]
    tiles = _tiling(key_size, value_size, variant, job.target)
    assert tiles
    is_cooperative = variant.template == "attention_cooperative"
    for name, values in (("query", root.queries), ("key", root.keys), ("value", root.values)):
        hooks.load_vector(f"load_{name}", values, "float16" if is_cooperative else "float32")
    constants, options = scoring(job, hooks, bias_width=8 if is_cooperative else 1)
    hooks.store(tiles.vector_elements)
    constants |= {
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "VALUE_SIZE": value_size if root.splits > 1 else root.shape[3],
        "KEY_VECTORS": tiles.key_vectors,
        "VALUE_VECTORS": tiles.value_vectors,
        "REAL_KEY_VECTORS": key_size // tiles.vector_elements,
        "REAL_VALUE_VECTORS": value_size // tiles.vector_elements,
        "TILE_VECTORS": tiles.tile_vectors,
    }
    options |= {"shuffle_span": job.shuffle_span(variant), "key_vectors": tiles.key_vectors}
    if is_cooperative:
        (block_m, block_n, _), own_keys = job.target.matrix_shape, tiles.columns // variant["splits"]
        constants |= dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), job.target.matrix_shape))
        options |= {
            "value_blocks": tiles.value_vectors * 8 // block_n,
            "blocks_in_scores": own_keys // block_n,
            "chunks": own_keys * block_m // (8 * job.target.subgroup_size),
        }
    groups = batch * heads * root.splits * ceil_div(queries, tiles.rows)
    work = 4 * upper(batch * heads * queries * root.keys.shape[2] * value_size)
    return Launch(groups, tiles.threads, work, constants, options)
