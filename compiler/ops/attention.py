"""Scaled dot-product attention."""

import math

from vkdelegate.compiler.ir import Attention, Tensor, pointwise, unflatten
from vkdelegate.compiler.kernels.attention import MAX_HEAD_SIZE, MAX_KEYS
from vkdelegate.compiler.ops.common import At, aligned_rows, compute_dtype, convert, move_axis, read, reduce, reshape
from vkdelegate.compiler.ops.linear import multiply
from vkdelegate.compiler.ops.normalization import normalize
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.scalar import Scalar, cast, op, select, where
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Shape, product, static, upper


def _by_head(x: Tensor, leading: Shape) -> Tensor:
    """`x` as [batch, head, row, column], broadcast to `leading`, with grouped heads repeated."""
    *batch, heads = leading or (1,)
    own_heads = x.shape[-3] if x.rank > 2 else 1

    def element(at: At) -> Scalar:
        head = at[1] if own_heads == heads else at[1] // (heads // own_heads)
        return read(x, (*unflatten(at[0], batch), head, *at[2:]), x.dtype)

    return pointwise((product(batch), heads, *x.shape[-2:]), element)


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
    if scale is None:
        scale = 1 / math.sqrt(static(query.shape[-1], "the size of a head") or 1)
    dtype, leading, (queries, size), keys = compute_dtype(out.dtype), out.shape[:-2], out.shape[-2:], key.shape[-2]
    q, k = (_by_head(aligned_rows(x), leading) for x in (query, key))

    def bias_at(at: At) -> Scalar:
        assert mask
        given = read(mask, at, mask.dtype)
        return where(given, cast(0, dtype), -math.inf) if mask.dtype == "bool" else cast(given, dtype)

    bias = mask and _by_head(pointwise((*leading, queries, keys), bias_at), leading)
    head_sizes = (query.shape[-1], size)
    is_small = all(isinstance(n, int) and 0 < n <= MAX_HEAD_SIZE for n in head_sizes) and 0 < upper(keys) <= MAX_KEYS
    if dtype == "float32" and is_small:
        operands = (q, k, _by_head(aligned_rows(value), leading), *([bias] if bias else []))
        fused = Attention(
            (q.shape[0], queries, q.shape[1], size), dtype, tuple(x.field for x in operands), scale, is_causal
        )
        return reshape(move_axis(fused, 1, 2), out.shape)

    def batched(x: Tensor) -> Tensor:
        return reshape(x, (product(x.shape[:2]), *x.shape[2:]))

    products = reshape(multiply(batched(q), batched(k)), (*q.shape[:3], keys))

    def score(at: At) -> Scalar:
        biased = products[at] * scale + (bias[at] if bias else 0)
        return select([at[2] - at[3]] if is_causal else [], biased, -math.inf)

    scores = pointwise(products.shape, score)
    weights, largest = normalize("softmax", scores, 1), reduce("max", scores, [3])
    visible = pointwise(scores.shape, lambda at: where(op("eq", largest[at], -math.inf), 0, weights[at]))
    values = _by_head(aligned_rows(move_axis(value, -1, -2)), leading)
    return reshape(multiply(batched(aligned_rows(convert(visible, value.dtype))), batched(values)), out.shape)
