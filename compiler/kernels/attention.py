"""Flash attention, on matrix units or on plain multiply-adds."""

import math
from dataclasses import dataclass
from typing import Any

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.primitives import Attention
from vkdelegate.compiler.kernels.family import Job, Launch
from vkdelegate.serialization.symbolic import Dim, ceil_div, upper
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant, supported_variants

MAX_HEAD_SIZE = 256  # the smallest tile of this size fits the shared memory of every device
MAX_QUICK_HEAD_SIZE = 128
MAX_KEYS = 32768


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


def _tiling(job: Job, variant: Variant) -> _Tiling | None:
    target = job.target
    key_size, value_size = (values.shape[3] for values in job.kernel.root.fields[1:3])
    if variant.template == "attention_cooperative":
        block, splits = target.matrix_shape[0], variant["splits"]
        rows, own_columns = variant["query_blocks"] * block, variant["key_blocks"] * block
        lanes = target.subgroup_size // block
        if len(set(target.matrix_shape)) > 1 or not lanes or own_columns % (8 * lanes):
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
        exchange = 2 * threads if variant["lanes"] > job.shuffle_span(variant) else 0
        tiles = _Tiling(rows, columns, threads, 4, keys, values, tile, columns * (rows // 4 + 1) + exchange)
    shared_bytes = (tiles.tile_vectors + tiles.other_vectors) * 16
    return tiles if tiles.threads <= target.max_invocations and shared_bytes <= target.max_shared_bytes else None


def _groups(job: Job, tiles: _Tiling) -> Dim:
    batch, queries, heads, _ = job.kernel.root.tensor.shape
    return batch * heads * ceil_div(queries, tiles.rows)


def _estimated_time(job: Job, tiles: _Tiling) -> float:
    keys = upper(job.kernel.root.fields[1].shape[2])
    waves = math.ceil(upper(_groups(job, tiles)) / job.target.compute_units)
    return waves * math.ceil(keys / tiles.columns) * (tiles.columns * (tiles.rows + 32) + 2048)


def candidates(job: Job) -> list[Variant]:
    templates = ("attention_cooperative", "attention_shared") if job.kernel.root.allows_half else ("attention_shared",)

    ranks = {
        variant: (preference, "subgroups" not in variant.features, _estimated_time(job, tiles))
        for preference, template in enumerate(templates)
        for variant in supported_variants(template, job.target)
        if (tiles := _tiling(job, variant))
    }
    return sorted(ranks, key=ranks.__getitem__)


def scoring(job: Job, hooks: Hooks, bias_width: int) -> tuple[dict[str, Dim | str], dict[str, Any]]:
    """Define what attention_scores.glsl needs, and give its constants and options."""
    root = job.kernel.root.tensor
    assert isinstance(root, Attention)
    _, key, _, offset, *bias = job.kernel.root.fields[: len(root.fields)]
    hooks.load("load_offset", offset, 1)
    if root.scoring.has_sinks:
        hooks.load("load_sink", bias.pop(), 1)
    if bias:
        hooks.load("load_bias", bias[0], bias_width)
    constants: dict[str, Dim | str] = {
        "HEADS": root.shape[2],
        "KEYS": key.shape[2],
        "WINDOW": root.scoring.window,
        "CHUNK": root.scoring.chunk,
        "SCALE": literal(root.scoring.scale, "float32"),
        "SOFTCAP": literal(root.scoring.softcap, "float32"),
    }
    options = {
        "is_causal": root.scoring.is_causal,
        "has_softcap": bool(root.scoring.softcap),
        "has_bias": bool(bias),
        "has_sinks": root.scoring.has_sinks,
    }
    return constants, options


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root, (query, key, value, *_) = job.kernel.root.tensor, job.kernel.root.fields
    tiles = _tiling(job, variant)
    assert tiles
    is_cooperative = variant.template == "attention_cooperative"
    for name, values in (("query", query), ("key", key), ("value", value)):
        hooks.load_vector(f"load_{name}", values, "float16" if is_cooperative else "float32")
    constants, options = scoring(job, hooks, bias_width=8 if is_cooperative else 1)
    hooks.store(tiles.vector_elements)
    constants |= {
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "QUERIES": root.shape[1],
        "VALUE_SIZE": root.shape[3],
        "KEY_VECTORS": tiles.key_vectors,
        "VALUE_VECTORS": tiles.value_vectors,
        "REAL_KEY_VECTORS": key.shape[3] // tiles.vector_elements,
        "REAL_VALUE_VECTORS": value.shape[3] // tiles.vector_elements,
        "TILE_VECTORS": tiles.tile_vectors,
    }
    options["shuffle_span"] = job.shuffle_span(variant)
    if is_cooperative:
        block = job.target.matrix_shape[0]
        chunks = variant["key_blocks"] * block * block // (8 * job.target.subgroup_size)
        options |= {"block": block, "value_blocks": tiles.value_vectors * 8 // block, "chunks": chunks}
    return Launch(_groups(job, tiles), tiles.threads, 4 * upper(root.numel * key.shape[2]), constants, options)
