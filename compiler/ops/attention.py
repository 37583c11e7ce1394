"""Scaled dot-product attention, on its own and over a cache."""

import math
from dataclasses import replace

from vkdelegate.compiler.ir.expressions import Field, Purpose, Scalar, Tensor, cast, constant, op
from vkdelegate.compiler.ir.limits import MAX_HEAD_SIZE, MAX_KEYS
from vkdelegate.compiler.ir.operations import lookup, select, unrounded, where
from vkdelegate.compiler.ir.positions import axes, unflatten
from vkdelegate.compiler.ir.primitives import Attention, Scatter, Scoring, field, for_purpose, pointwise, seen_through
from vkdelegate.compiler.ops.common import (
    At,
    aligned_rows,
    compute_dtype,
    convert,
    expand,
    may_be_empty,
    move_axis,
    padded_rows,
    read,
    reduce,
    reshape,
)
from vkdelegate.compiler.ops.linear import multiply
from vkdelegate.compiler.ops.normalization import normalize
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.dtypes import INTEGERS
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape, atoms, product, static, upper


def _by_head(x: Tensor, leading: Shape) -> Tensor:
    """`x` as [batch, head, row, column], broadcast to `leading`, with grouped heads repeated."""
    *batch, heads = leading or (1,)
    own_heads = x.shape[-3] if x.rank > 2 else 1

    def element(at: At) -> Scalar:
        head = at[1] if own_heads == heads else at[1] // (heads // own_heads)
        return read(x, (*unflatten(at[0], batch), head, *at[2:]), x.dtype)

    return pointwise((product(batch), heads, *x.shape[-2:]), element)


def mask_rows(mask: Tensor, keys: Dim) -> Tensor:
    """In whole vectors along the keys, and with a size of 1 on each other axis that it only repeats along."""
    whole = expand(convert(mask, "float32") if mask.dtype in INTEGERS else mask, (*mask.shape[:-1], keys))
    load = seen_through(whole.field)
    varying = (whole.field.body if load is None else load).indices
    sizes = (size if atoms(at) & varying else 1 for at, size in zip(axes(whole.shape), mask.shape[:-1]))
    return for_purpose(Purpose.STORED, padded_rows(pointwise((*sizes, keys), whole.__getitem__)))


def as_mask(mask: Tensor | None, key: Tensor) -> Field | None:
    """None if it changes no score."""
    if mask is None or mask.sole_value is constant(mask.dtype == "bool", mask.dtype):
        return None
    return mask_rows(mask, key.shape[-2]).field


def _as_bias(mask: Field, leading: Shape, queries: Dim, dtype: str) -> Field:
    """By head. As a tensor it could be stored, and it has the size of the scores however small the mask is."""
    *batch, heads = leading or (1,)

    def element(at: At) -> Scalar:
        index = (*unflatten(at[0], batch), *at[1:])
        given = mask.at(index[len(index) - len(mask.shape) :])
        return where(given, cast(0, dtype), -math.inf) if given.dtype == "bool" else cast(given, dtype)

    return field((product(batch), heads, queries, mask.shape[-1]), element)


def fits_one_kernel(key_size: Dim, value_size: Dim, keys: Dim) -> bool:
    is_small = all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in (key_size, value_size))
    return is_small and 0 < upper(keys) <= MAX_KEYS and not may_be_empty(keys)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Field | None,
    scoring: Scoring,
    offset: Dim,
    out: Shape,
    sinks: Tensor | None = None,
) -> Tensor:
    """`offset` is the position of the first query among the keys."""
    dtype, leading, (queries, size), keys = compute_dtype(query.dtype), out[:-2], out[-2:], key.shape[-2]
    bias = mask and _as_bias(mask, leading, queries, dtype)
    q, k, v = (_by_head(x, leading) for x in (aligned_rows(query), _readable_rows(key), _readable_rows(value)))
    if dtype != "float32" or not fits_one_kernel(query.shape[-1], size, keys):
        values = _by_head(aligned_rows(move_axis(value, -1, -2)), leading)
        return reshape(_from_matmuls(q, k, values, bias, sinks, scoring, offset), out)

    (batch, heads), key_heads = q.shape[:2], {x.shape[-3] if x.rank > 2 else 1 for x in (key, value)}
    group = heads // key_heads.pop() if len(key_heads) == 1 else 1
    result = Attention(
        (batch, queries, heads, size),
        dtype,
        q.field,
        k.field,
        v.field,
        Field((1,), cast(offset, "int32")),
        scoring,
        group if isinstance(group, int) else 1,
        bias=bias,
        sinks=sinks.field if sinks else None,
    )
    return reshape(move_axis(result, 1, 2), out)


def _readable_rows(x: Tensor) -> Tensor:
    """A cache with rows of an odd length is read as it lies, since a copy would take in its empty part too."""
    source = seen_through(x.field)
    is_cache = source is not None and isinstance(source.tensor, Scatter)
    rows = padded_rows(x)
    return pointwise(rows.shape, rows.at) if is_cache and rows.shape != x.shape else aligned_rows(x)


def _from_matmuls(
    q: Tensor, k: Tensor, values: Tensor, bias: Field | None, sinks: Tensor | None, scoring: Scoring, offset: Dim
) -> Tensor:
    def batched(x: Tensor) -> Tensor:
        return reshape(x, (product(x.shape[:2]), *x.shape[2:]))

    products = reshape(multiply(batched(q), batched(k)), (*q.shape[:3], k.shape[2]))

    def score(at: At) -> Scalar:
        value, age = products[at] * scoring.scale, cast(offset + at[2] - at[3], "int32")
        value = op("tanh", value / scoring.softcap) * scoring.softcap if scoring.softcap else value
        value = value + (bias.at(at) if bias else 0)
        value = where(age < scoring.window, value, -math.inf) if scoring.window else value
        if scoring.chunk:
            value = where(age <= (offset + at[2]) % scoring.chunk, value, -math.inf)
        return where(age >= 0, value, -math.inf) if scoring.is_causal else value

    def score_or_sink(at: At) -> Scalar:
        return select([keys - 1 - at[3]], score(at), sinks[at[1],]) if sinks else score(at)

    keys = products.shape[3]
    scores = pointwise((*products.shape[:3], keys + bool(sinks)), score_or_sink)
    weights = normalize("softmax", pointwise(scores.shape, lambda at: unrounded(scores[at])), 1)
    largest = reduce("max", scores, [3])
    visible = pointwise(products.shape, lambda at: where(op("eq", unrounded(largest[at]), -math.inf), 0, weights[at]))
    return multiply(batched(aligned_rows(convert(visible, q.dtype))), batched(values))


def default_scoring(query: Tensor, scale: float | None, is_causal: bool) -> Scoring:
    if scale is None:
        scale = 1 / math.sqrt(static(query.shape[-1], "the size of a head") or 1)
    return Scoring(scale, is_causal)


@lowers("scaled_dot_product_attention")
def attention(
    out: Value,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    _enable_gqa: bool,
) -> Tensor:
    if dropout:
        raise UnsupportedError("dropout draws random numbers; call eval() on the model")
    return attend(query, key, value, as_mask(mask, key), default_scoring(query, scale, is_causal), 0, out.shape)


@lowers("vkdelegate::cached_attention")
def cached_attention(
    out: Value,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Tensor,
    scale: float | None,
    window: int,
    softcap: float,
    chunk: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    if start.numel != 1:
        raise UnsupportedError(f"all rows must share one start, but it has the shape {list(start.shape)}")
    if window and chunk:
        raise UnsupportedError("it has both a window and chunks")
    scoring = replace(default_scoring(query, scale, True), window=window, softcap=softcap, chunk=chunk)
    offset = lookup(reshape(start, ())[()], keys.shape[-2])
    return attend(
        query, keys, values, None, scoring, offset, out.shape, sinks and convert(sinks, compute_dtype(query.dtype))
    )
