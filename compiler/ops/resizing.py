"""The modes of `interpolate`."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, mul

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import where
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, compute_dtype, convert, reduce_field, replaced
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.taps import clamped, cubic_far, cubic_near, cubic_taps, linear_taps
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, ceil_div, exact_divide, maximum, minimum


def _ratio(numerator: Dim, denominator: Dim, dtype: str) -> Scalar:
    """Rounded as the CPU rounds it, where the sizes are fixed."""
    if isinstance(numerator, int) and isinstance(denominator, int):
        return cast(numerator / denominator if denominator else 0, dtype)
    return cast(numerator, dtype) / op("max", cast(denominator, dtype), 1)


def _step(old: Dim, new: Dim, factor: float | None, aligns_corners: bool, dtype: str) -> Scalar:
    """The distance in the input between neighbours of the output."""
    if aligns_corners:
        return _ratio(old - 1, new - 1, dtype)
    return cast(1 / factor, dtype) if factor else _ratio(old, new, dtype)


def _float_for(x: Tensor) -> str:
    if x.dtype == "uint8":
        raise UnsupportedError("PyTorch resamples uint8 in fixed point. Convert to float first")
    return compute_dtype(x.dtype)


@lowers("upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec")
def upsample_nearest(out: Value, x: Tensor, _size: object, factors: Sequence[float] | None) -> Tensor:
    def source(axis: int, i: Dim) -> Dim:
        old, new, factor = x.shape[axis], out.shape[axis], factors and factors[axis - 2]
        multiple = exact_divide(new, old)
        if multiple in (1, 2) or (multiple and factor in (None, multiple)):
            return i // multiple
        if not factor and not (isinstance(old, int) and isinstance(new, int)):
            return i * old // new
        return clamped(op("floor", _step(old, new, factor or None, False, "float32") * cast(i, "float32")), old)

    return pointwise(out.shape, lambda at: x[(*at[:2], *itertools.starmap(source, enumerate(at[2:], 2)))])


@lowers(*(f"_upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3)))
def upsample_nearest_exact(out: Value, x: Tensor, _size: object, factors: Sequence[float] | None) -> Tensor:
    def source(axis: int, i: Dim) -> Dim:
        old, new, factor = x.shape[axis], out.shape[axis], factors[axis - 2] if factors else None
        if not factor and not (isinstance(old, int) and isinstance(new, int)):
            return (2 * i + 1) * old // (2 * new)
        return clamped(op("floor", _step(old, new, factor, False, "float32") * (cast(i, "float32") + 0.5)), old)

    return pointwise(out.shape, lambda at: x[(*at[:2], *itertools.starmap(source, enumerate(at[2:], 2)))])


def _interpolated(x: Tensor, at: At, taps: Callable[[int, Dim], list[tuple[Dim, Scalar]]]) -> Scalar:
    def term(corner: Sequence[tuple[Dim, Scalar]]) -> Scalar:
        places, weights = zip(*corner)
        weight: Scalar = reduce(mul, weights)
        return cast(x[(*at[:2], *places)], weight.dtype) * weight

    return reduce(add, map(term, itertools.product(*itertools.starmap(taps, enumerate(at[2:], 2)))))


@lowers("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")
def upsample_linear(
    out: Value, x: Tensor, _size: object, aligns_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    dtype = compute_dtype(x.dtype) if x.dtype != "uint8" else "float32"

    def taps(axis: int, i: Dim) -> list[tuple[Dim, Scalar]]:
        old, new = x.shape[axis], out.shape[axis]
        if old == new:
            return [(i, cast(1, dtype))]
        step = _step(old, new, factors[axis - 2] if factors else None, aligns_corners, dtype)
        place = step * cast(i, dtype) if aligns_corners else op("max", step * (cast(i, dtype) + 0.5) - 0.5, 0)
        return [(clamped(position, old), weight) for position, weight in linear_taps(place)]

    def element(at: At) -> Scalar:
        value = _interpolated(x, at, taps)
        return value + 0.5 if x.dtype == "uint8" else value

    return pointwise(out.shape, element)


@lowers("upsample_bicubic2d.vec")
def upsample_cubic(
    out: Value, x: Tensor, _size: object, aligns_corners: bool, factors: Sequence[float] | None
) -> Tensor:
    dtype = _float_for(x)

    def taps(axis: int, i: Dim) -> list[tuple[Dim, Scalar]]:
        old = x.shape[axis]
        step = _step(old, out.shape[axis], factors[axis - 2] if factors else None, aligns_corners, dtype)
        place = step * cast(i, dtype) if aligns_corners else step * (cast(i, dtype) + 0.5) - 0.5
        return [(clamped(position, old), weight) for position, weight in cubic_taps(place)]

    return pointwise(out.shape, lambda at: _interpolated(x, at, taps))


def _register_antialiased(name: str, radius: int, curve: Callable[[Scalar], Scalar]) -> None:
    """The filter's `curve` is stretched when the image shrinks, and its weights inside the image sum to 1."""

    def along(x: Tensor, axis: int, new: Dim, factor: float | None, aligns_corners: bool) -> Tensor:
        old = x.shape[axis]
        step = _step(old, new, factor, aligns_corners, x.dtype)
        stretch = op("max", step, 1)
        widest = math.ceil(1 / factor) if factor and not aligns_corners else ceil_div(old, maximum(new - 1, 1))
        window = (minimum(old, 2 * radius * widest + 1),)

        def weighted(i: Dim, tap: At, value: Callable[[Dim], Scalar | int]) -> Scalar:
            centre = step * (cast(i, x.dtype) + 0.5)
            place = op("max", op("floor", centre - stretch * radius + 0.5), 0) + tap[0]
            distance = op("abs", place - centre + 0.5) / stretch
            return where((place < old) & (distance < radius), curve(distance) * value(clamped(place, old)), 0)

        def term(at: At, tap: At) -> Scalar:
            return weighted(at[axis], tap, lambda place: x[replaced(at, axis, place)])

        sums = reduce_field("add", replaced(x.shape, axis, new), window, term)
        totals = reduce_field("add", (new,), window, lambda at, tap: weighted(at[0], tap, lambda _: 1))
        return pointwise(sums.shape, lambda at: where(op("eq", totals[at[axis],], 0), 0, sums[at] / totals[at[axis],]))

    @lowers(name)
    def antialiased(out: Value, x: Tensor, _size: object, aligns_corners: bool, *factors: float | None) -> Tensor:
        x = convert(x, _float_for(x))
        for axis in (3, 2):
            if x.shape[axis] != out.shape[axis]:
                x = along(x, axis, out.shape[axis], factors[axis - 2], aligns_corners)
        return x


_register_antialiased("_upsample_bilinear2d_aa", 1, lambda distance: 1 - distance)
_register_antialiased("_upsample_bicubic2d_aa", 2, lambda d: where(d < 1, cubic_near(d, -0.5), cubic_far(d, -0.5)))
