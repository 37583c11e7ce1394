"""The `et_vk` operators, and the ATen ones that only that backend keeps whole.

Their weights are padded to multiples of 4 or 8, and cut here.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vkdelegate.compiler.ir.expressions import Number, Purpose, Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import lookup, select, where
from vkdelegate.compiler.ir.primitives import field, for_purpose, pointwise
from vkdelegate.compiler.ops.attention import as_mask, attend, default_scoring
from vkdelegate.compiler.ops.common import (
    At,
    compute_dtype,
    elementwise,
    full,
    move_axis,
    permute,
    read,
    replaced,
    reshape,
)
from vkdelegate.compiler.ops.convolution import convolution
from vkdelegate.compiler.ops.elementwise import clamp, formula
from vkdelegate.compiler.ops.indexing import embedding
from vkdelegate.compiler.ops.linear import linear
from vkdelegate.compiler.ops.normalization import rms_norm
from vkdelegate.compiler.ops.quantization import dequantize, quantize_affine, quantize_tensor, row_block
from vkdelegate.compiler.ops.registry import LOWERINGS, lowers
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape, ceil_div, lower, product


def _corner(x: Tensor, *shape: Dim) -> Tensor:
    if x.rank != len(shape) or any(lower(size - wanted) < 0 for size, wanted in zip(x.shape, shape)):
        raise UnsupportedError(f"its weights of {list(x.shape)} do not fit the {list(shape)} that its input needs")
    return pointwise(shape, x.__getitem__)


def _vector(x: Tensor | None, length: Dim) -> Tensor | None:
    return x and _corner(reshape(x, (x.numel,)), length)


def _unpacked(pairs: Tensor, rows: Dim, length: Dim, is_low_first: bool) -> Tensor:
    """Each byte holds two codes, with 8 added."""
    pairs = _corner(pairs, rows, ceil_div(length, 2))

    def code(at: At) -> Scalar:
        shift = 4 * (at[1] % 2 if is_low_first else 1 - at[1] % 2)
        return cast((op("shift_right", cast(pairs[at[0], at[1] // 2], "int32"), shift) & 15) - 8, "int8")

    return for_purpose(Purpose.NIBBLES, field((rows, length), code))


def _by_channel(codes: Tensor, scales: Tensor, dtype: str) -> Tensor:
    return dequantize(codes, (1, *codes.shape[1:]), _vector(scales, codes.shape[0]) or 1, None, dtype)


def _floats(codes: Tensor, scale: float, zero: int) -> Tensor:
    return dequantize(codes, codes.shape, float(scale), zero, "float32")


def _codes(x: Tensor, scale: float, zero: int, activation: str = "none") -> Tensor:
    if activation == "relu":
        x = elementwise(x.shape, x.dtype, lambda value: op("max", value, 0), x)
    return quantize_tensor(Value("", "int8", x.shape), x, float(scale), zero, -128, 127)


@lowers("et_vk::conv_with_clamp")
def clamped_convolution(out: Value, *arguments: Any) -> Tensor:
    result, limits = convolution(out, *arguments[:-2]), arguments[-2:]
    low, high = (None if limit is None else cast(limit, result.dtype) for limit in limits)
    return pointwise(result.shape, lambda at: clamp(result[at], low, high))


formula("et_vk::swiglu")(lambda gate, up: gate * op("sigmoid", gate) * up)
formula("hardswish")(lambda x: x * clamp(x + 3, cast(0, x.dtype), cast(6, x.dtype)) / 6)
formula("hardshrink")(lambda x, threshold: where(op("abs", x) <= threshold, 0, x))
lowers("ones", "ones_like")(lambda out, *_: full(out.shape, 1, out.dtype))
lowers("zeros", "zeros_like")(lambda out, *_: full(out.shape, 0, out.dtype))
lowers("t_copy")(lambda out, x: permute(x, range(x.rank)[::-1]))
lowers("max_pool2d")(lambda *arguments: LOWERINGS["aten.max_pool2d_with_indices.default"](*arguments))


@lowers("et_vk::rms_norm")
def weighted_rms_norm(out: Value, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return rms_norm(out, x, x.shape[-1:], weight, epsilon)


@lowers("et_vk::grid_priors")
def grid_priors(out: Value, x: Tensor, stride: int, offset: float) -> Tensor:
    def element(at: At) -> Scalar:
        column, row = (cast(i, "float32") for i in (at[0] % x.shape[-1], at[0] // x.shape[-1]))
        return (select([-at[1]], column, row) + offset) * stride

    return pointwise(out.shape, element)


@lowers("et_vk::narrow_at")
def narrow_at(out: Value, x: Tensor, dim: int, start: Tensor, length: Dim) -> Tensor:
    """Ours, for a slice that starts at a position that is read from a tensor."""
    dim %= x.rank
    first = lookup(start[0,], x.shape[dim] - length + 1)
    return pointwise(replaced(x.shape, dim, length), lambda at: x.checked(replaced(at, dim, first + at[dim])))


def _rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Neighbours are the two parts of a complex number."""
    dtype = compute_dtype(x.dtype)

    def element(at: At) -> Scalar:
        pair, is_odd = (*at[:-1], at[-1] // 2), at[-1] % 2
        other = cast(x[(*at[:-1], at[-1] + 1 - 2 * is_odd)], dtype) * read(sin, pair, dtype)
        return cast(x[at], dtype) * read(cos, pair, dtype) + select([is_odd - 1], other, -other)

    return pointwise(x.shape, element)


@lowers("et_vk::apply_rotary_emb")
def rotary(out: Value, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    rows, pairs = query.shape[1], query.shape[-1] // 2
    by_head = (x if x.rank == 3 else reshape(x, (x.shape[0], 1, x.shape[1])) for x in (cos, sin))
    tables = [_corner(x, rows, x.shape[1], pairs) for x in by_head]
    return [_rotate_pairs(x, *tables) for x in (query, key)]


@lowers("et_vk::apply_rotary_emb_interleaved")
def rotary_interleaved(out: Value, x: Tensor, table: Tensor) -> Tensor:
    shape = (x.shape[1], x.shape[2] // 2)
    parts = _corner(reshape(table, (table.numel // x.shape[2], shape[1], 2)), *shape, 2)
    return _rotate_pairs(x, pointwise(shape, lambda at: parts[(*at, 0)]), pointwise(shape, lambda at: parts[(*at, 1)]))


@lowers("et_vk::apply_rotary_emb_hf")
def rotary_halves(out: Value, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, start: Tensor) -> list[Tensor]:
    """The two halves of the turned part of a head are the two parts of complex numbers."""
    if cos.rank == 2:
        cos, sin = (narrow_at(out, table, 0, start, query.shape[1]) for table in (cos, sin))
    cos, sin = (reshape(table, (table.shape[0], 1, *table.shape[1:])) for table in (cos, sin))
    turned, dtype = cos.shape[-1], compute_dtype(query.dtype)

    def rotate(x: Tensor) -> Tensor:
        def element(at: At) -> Scalar:
            own = cast(x[at], dtype)
            before, after = (cast(x[(*at[:-1], at[-1] + step)], dtype) for step in (-(turned // 2), turned // 2))
            other = select([at[-1] - turned // 2], before, select([turned // 2 - 1 - at[-1]], -after, 0))
            return select([turned - 1 - at[-1]], own * read(cos, at, dtype) + other * read(sin, at, dtype), own)

        return pointwise(x.shape, element)

    return [rotate(query), rotate(key)]


@lowers("et_vk::sdpa")
def attention(
    out: Value, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    return attend(query, key, value, as_mask(mask, key), default_scoring(query, scale, False), 0, out.shape)


@lowers("et_vk::custom_sdpa")
def cache_attention(
    out: Value,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Tensor,
    mask: Tensor | None,
    _dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """`llama::custom_sdpa`, whose tensors are [batch, position, head, size]."""
    q, k, v = (move_axis(x, 1, 2) for x in (query, keys, values))
    if mask is None and not is_causal:
        mask = pointwise(
            (1, k.shape[2]), lambda at: where(start[0,] + q.shape[2] > at[1], cast(0, "float32"), -math.inf)
        )
    offset = lookup(start[0,], k.shape[2]) if is_causal else 0
    scoring = default_scoring(query, scale, is_causal)
    return move_axis(attend(q, k, v, as_mask(mask, k), scoring, offset, q.shape), 2, 1)


@lowers("_weight_int8pack_mm")
def int8_linear(out: Value, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return linear(out, x, _by_channel(_corner(codes, out.shape[-1], x.shape[-1]), scales, x.dtype), None)


@lowers("et_vk::linear_qcs4w")
def int4_linear(out: Value, x: Tensor, pairs: Tensor, scales: Tensor) -> Tensor:
    return int8_linear(out, x, _unpacked(pairs, out.shape[-1], x.shape[-1], is_low_first=False), scales)


@lowers("et_vk::linear_q4gsw")
def grouped_linear(out: Value, x: Tensor, pairs: Tensor, scales: Tensor, group: int, bias: Tensor | None) -> Tensor:
    n, k = out.shape[-1], x.shape[-1]
    by_row = move_axis(_corner(scales, k // group, n), 0, 1)
    stored = for_purpose(Purpose.ROWS, by_row.field)
    return linear(out, x, dequantize(_unpacked(pairs, n, k, True), (1, group), stored, None, x.dtype), _vector(bias, n))


@lowers("et_vk::linear_dq8ca_q4gsw")
def dynamic_linear(
    out: Value, x: Tensor, scale: Tensor, zero: Tensor, pairs: Tensor, _sums: Tensor, *rest: Any
) -> Tensor:
    codes = quantize_affine(Value("", "int8", x.shape), x, row_block(x), scale, zero, "int8", -128, 127)
    return grouped_linear(out, dequantize(codes, row_block(x), scale, zero, x.dtype), pairs, *rest)


@lowers("et_vk::linear_q8ta_q8csw")
def static_linear(
    out: Value, x: Tensor, scale: float, zero: int, codes: Tensor, _sums: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    weight = _by_channel(_corner(codes, out.shape[-1], x.shape[-1]), scales, "float32")
    return linear(
        out,
        _floats(x if x.dtype == "int8" else _codes(x, scale, zero), scale, zero),
        weight,
        _vector(bias, out.shape[-1]),
    )


@lowers("et_vk::q8ta_linear", "et_vk::q8ta_linear_gemv")
def requantized_linear(out: Value, *arguments: Any) -> Tensor:
    *operands, scale, zero, bias, activation = arguments
    return _codes(static_linear(out, *(*operands, bias)), scale, zero, activation)


def _requantized_convolution(out: Value, weight: Tensor, arguments: Sequence[Any], is_transposed: bool) -> Tensor:
    x, scale, zero, _, _, _, out_scale, out_zero, bias, _, stride, padding, *_, dilation, groups, activation = arguments
    window = (stride, padding, dilation, is_transposed, None, groups)
    result = convolution(
        replace(out, dtype="float32"), _floats(x, scale, zero), weight, _vector(bias, out.shape[1]), *window
    )
    return _codes(result, out_scale, out_zero, activation)


def _filters(out: Value, arguments: Sequence[Any]) -> Tensor:
    """From [output, tap and input] to [output, input, taps...]."""
    x, codes, taps, groups = arguments[0], arguments[3], arguments[9], arguments[-2]
    shape: Shape = (out.shape[1], *taps, x.shape[1] // groups)
    return move_axis(reshape(_corner(codes, shape[0], product(shape[1:])), shape), -1, 1)


@lowers("et_vk::q8ta_conv2d", "et_vk::q8ta_conv2d_pw")
def requantized_convolution(out: Value, *arguments: Any) -> Tensor:
    return _requantized_convolution(
        out, _by_channel(_filters(out, arguments), arguments[5], "float32"), arguments, False
    )


@lowers("et_vk::q8ta_conv2d_dw")
def requantized_depthwise(out: Value, *arguments: Any) -> Tensor:
    channels, taps = out.shape[1], arguments[9]
    codes = reshape(move_axis(_corner(arguments[3], *taps, channels), -1, 0), (channels, 1, *taps))
    return _requantized_convolution(out, _by_channel(codes, arguments[5], "float32"), arguments, False)


@lowers("et_vk::q8ta_conv2d_transposed")
def requantized_transposed(out: Value, *arguments: Any) -> Tensor:
    filters, groups = _filters(out, arguments), arguments[-2]
    outputs, inputs, *taps = filters.shape[0] // groups, *filters.shape[1:]
    by_group = permute(reshape(filters, (groups, outputs, inputs, *taps)), (0, 2, 1, 3, 4))
    codes = reshape(by_group, (groups * inputs, outputs, *taps))
    weight = dequantize(codes, (groups * inputs, 1, *taps), _vector(arguments[5], outputs) or 1, None, "float32")
    return _requantized_convolution(out, weight, arguments, True)


@lowers("et_vk::q8ta_add")
def requantized_add(out: Value, a: Tensor, b: Tensor, *numbers: Any) -> Tensor:
    operands = _floats(a, *numbers[:2]), _floats(b, *numbers[2:4])
    return _codes(elementwise(out.shape, "float32", lambda x, y: x + y * numbers[6], *operands), *numbers[4:6])


@lowers("et_vk::q8ta_relu")
def requantized_relu(out: Value, x: Tensor, scale: float, zero: int, out_scale: float, out_zero: int) -> Tensor:
    return _codes(_floats(x, scale, zero), out_scale, out_zero, "relu")


@lowers("pixel_shuffle")
def pixel_shuffle(out: Value, x: Tensor, factor: int) -> Tensor:
    def element(at: At) -> Scalar:
        *outer, channel, y, z = at
        return x[(*outer, (channel * factor + y % factor) * factor + z % factor, y // factor, z // factor)]

    return pointwise(out.shape, element)


@lowers("et_vk::q8ta_pixel_shuffle")
def requantized_shuffle(
    out: Value, x: Tensor, scale: float, zero: int, inverse: float, out_zero: int, factor: int
) -> Tensor:
    return _codes(_floats(pixel_shuffle(out, x, factor), scale, zero), 1 / inverse, out_zero)


@lowers("et_vk::embedding_q4gsw")
def grouped_embedding(out: Value, pairs: Tensor, scales: Tensor, group: int, ids: Tensor, is_low_first: bool) -> Tensor:
    codes = _unpacked(pairs, pairs.shape[0], out.shape[-1], is_low_first)
    return embedding(out, dequantize(codes, (1, group), scales, None, out.dtype), ids)


@lowers("quantized_decomposed::embedding_4bit.dtype")
def embedding_4bit(
    out: Value,
    pairs: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    _low: Number,
    _high: Number,
    ids: Tensor,
    *_: object,
) -> Tensor:
    codes = _unpacked(pairs, pairs.shape[0], out.shape[-1], is_low_first=False)
    block = (1, out.shape[-1] * pairs.shape[0] // scales.numel)
    return embedding(out, dequantize(codes, block, scales, zeros, out.dtype), ids)
