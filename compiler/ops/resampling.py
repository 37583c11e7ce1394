"""Upsampling, grid sampling and folding."""

import itertools
from collections.abc import Sequence
from functools import reduce
from operator import add, mul

from vkdelegate.compiler.ir import Tensor, flatten, pointwise
from vkdelegate.compiler.ops.common import At, compute_dtype, per_axis, reduce_field
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.scalar import Scalar, cast, lookup, op, select, where, within
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, exact_divide

Taps = list[tuple[Scalar, Scalar]]  # whole-numbered positions along one axis, and their weights

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _ratio(numerator: Dim, denominator: Dim, dtype: str) -> Scalar:
    """Rounded as the CPU rounds it, where the sizes are fixed."""
    if isinstance(numerator, int) and isinstance(denominator, int):
        return cast(numerator / denominator if denominator else 0, dtype)
    return cast(numerator, dtype) / op("max", cast(denominator, dtype), 1)


def _clamped(position: Scalar, size: Dim) -> Dim:
    return lookup(cast(position, "int32"), size, faults=False)


def _linear_taps(place: Scalar) -> Taps:
    first = op("floor", place)
    return [(first, first + 1 - place), (first + 1, place - first)]


def _cubic_taps(place: Scalar) -> Taps:
    first = op("floor", place)
    t = place - first
    inner = [(d * 1.25 - 2.25) * d * d + 1 for d in (t, 1 - t)]
    outer = [((d * -0.75 + 3.75) * d - 6) * d + 3 for d in (t + 1, 2 - t)]
    return [(first - 1, outer[0]), (first, inner[0]), (first + 1, inner[1]), (first + 2, outer[1])]


@lowers("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec")
def upsample_nearest(out: Value, x: Tensor, _size: object, factors: Sequence[float] | None) -> Tensor:
    def source(axis: int, i: Dim) -> Dim:
        old, new, factor = x.shape[axis], out.shape[axis], factors and factors[axis - 2]
        multiple = exact_divide(new, old)
        if multiple in (1, 2) or (multiple and factor in (None, multiple)):
            return i // multiple
        if not factor and not (isinstance(old, int) and isinstance(new, int)):
            return i * old // new
        step = cast(1 / factor, "float32") if factor else _ratio(old, new, "float32")
        return _clamped(op("floor", step * cast(i, "float32")), old)

    return pointwise(out.shape, lambda at: x[(*at[:2], *itertools.starmap(source, enumerate(at[2:], 2)))])


@lowers("upsample_bilinear2d.vec")
def upsample_bilinear(
    out: Value, x: Tensor, _size: object, aligns_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    dtype = compute_dtype(x.dtype) if x.dtype != "uint8" else "float32"

    def taps(axis: int, i: Dim) -> list[tuple[Dim, Scalar]]:
        old, new = x.shape[axis], out.shape[axis]
        if old == new:
            return [(i, cast(1, dtype))]
        if aligns_corners:
            place = _ratio(old - 1, new - 1, dtype) * cast(i, dtype)
        else:
            step = cast(1 / factors[axis - 2], dtype) if factors else _ratio(old, new, dtype)
            place = op("max", step * (cast(i, dtype) + 0.5) - 0.5, 0)
        return [(_clamped(position, old), weight) for position, weight in _linear_taps(place)]

    def element(at: At) -> Scalar:
        corners = itertools.product(taps(2, at[2]), taps(3, at[3]))
        value: Scalar = reduce(add, (cast(x[(*at[:2], y, z)], dtype) * (wy * wz) for (y, wy), (z, wz) in corners))
        return value + 0.5 if x.dtype == "uint8" else value

    return pointwise(out.shape, element)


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
            return [(_bring_inside(p, size, padding, aligns_corners), weight) for p, weight in _cubic_taps(place)]
        place = _bring_inside(place, size, padding, aligns_corners)
        return _linear_taps(place) if mode == _BILINEAR else [(op("round", place), cast(1, dtype))]

    def term(at: At, corner: Sequence[tuple[Scalar, Scalar]]) -> Scalar:
        places, weights = zip(*corner)
        is_inside = reduce(mul, ((place >= 0) & (place < size) for place, size in zip(places, sizes)))
        return where(is_inside, cast(x[(*at[:2], *map(_clamped, places, sizes))], dtype) * reduce(mul, weights), 0)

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
