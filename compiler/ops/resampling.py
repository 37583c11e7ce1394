"""Grid sampling and folding."""

import itertools
from collections.abc import Sequence
from functools import reduce
from operator import add, mul

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import select, where
from vkdelegate.compiler.ir.positions import flatten, within
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, compute_dtype, per_axis, reduce_field
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.taps import Taps, clamped, cubic_taps, linear_taps
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _bring_inside(place: Scalar, size: Dim, padding: int, aligns_corners: bool) -> Scalar:
    if padding == _REFLECTION and size != 1:
        low, span = (0.0, size - 1) if aligns_corners else (-0.5, size)
        folded = op("fmod", op("abs", place - low), 2 * span)
        place = op("min", folded, -folded + 2 * span) + low
    return place if padding == _ZEROS else op("min", op("max", place, 0), size - 1)


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(out: Value, x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool) -> Tensor:
    dtype, sizes = compute_dtype(x.dtype), x.shape[2:]

    def taps(at: At, axis: int) -> Taps:
        size, given = sizes[axis], cast(grid[(at[0], *at[2:], len(sizes) - 1 - axis)], dtype)
        place = (given + 1) * 0.5 * (size - 1) if aligns_corners else ((given + 1) * size - 1) * 0.5
        if mode == _BICUBIC:
            return [(_bring_inside(p, size, padding, aligns_corners), weight) for p, weight in cubic_taps(place)]
        place = _bring_inside(place, size, padding, aligns_corners)
        return linear_taps(place) if mode == _BILINEAR else [(op("round", place), cast(1, dtype))]

    def term(at: At, corner: Sequence[tuple[Scalar, Scalar]]) -> Scalar:
        places, weights = zip(*corner)
        is_inside = reduce(mul, ((place >= 0) & (place < size) for place, size in zip(places, sizes)))
        return where(is_inside, cast(x[(*at[:2], *map(clamped, places, sizes))], dtype) * reduce(mul, weights), 0)

    def element(at: At) -> Scalar:
        corners = itertools.product(*(taps(at, axis) for axis in range(len(sizes))))
        return reduce(add, (term(at, corner) for corner in corners))

    return pointwise(out.shape, element)


@lowers("col2im")
def fold(out: Value, x: Tensor, size: Sequence[Dim], *window: Sequence[int]) -> Tensor:
    taps, dilation, padding, stride = (per_axis(values, 2) for values in window)
    blocks = [(n + 2 * p - d * (t - 1) - 1) // s + 1 for n, t, d, p, s in zip(size, taps, dilation, padding, stride)]

    def term(at: At, tap: At) -> Scalar:
        distances = [i + p - t * d for i, t, d, p in zip(at[-2:], tap, dilation, padding)]
        block = [distance // s for distance, s in zip(distances, stride)]
        conditions = [c for d, s, b, n in zip(distances, stride, block, blocks) for c in (-(d % s), *within(b, n))]
        row = flatten((at[-3], *tap), (out.shape[-3], *taps))
        return select(conditions, cast(x[(*at[:-3], row, flatten(block, blocks))], compute_dtype(x.dtype)), 0)

    return reduce_field("add", out.shape, taps, term)
