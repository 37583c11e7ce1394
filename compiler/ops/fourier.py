"""Fourier transforms along the last axis but one. The last holds the real and the imaginary part."""

import math
from collections.abc import Callable
from typing import NamedTuple

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.limits import MAX_FOURIER_LENGTH, MAX_RADIX
from vkdelegate.compiler.ir.operations import select, where
from vkdelegate.compiler.ir.primitives import Fourier, pointwise
from vkdelegate.compiler.ops.common import At, compute_dtype, convert, reduce_field, reshape
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import INT32_MAX, Dim, Shape, ceil_div, minimum, product, upper

_FORWARD, _INVERSE = -1, 1  # the sign of the exponent


class _Complex(NamedTuple):
    real: Scalar
    imag: Scalar

    def times(self, other: "_Complex") -> "_Complex":
        return _Complex(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, -self.imag)

    def only_where(self, condition: Dim) -> "_Complex":
        return _Complex(*(select([condition], part, 0) for part in self))


def _at(pairs: Tensor, *index: Dim) -> _Complex:
    return _Complex(pairs[(*index, 0)], pairs[(*index, 1)])


def _pairs(shape: Shape, element: Callable[..., _Complex]) -> Tensor:
    def part(at: At) -> Scalar:
        value = element(*at[:-1])
        return select([at[-1] - 1], value.imag, value.real)

    return pointwise((*shape, 2), part)


def _root(share: Scalar, whole: Dim, sign: int) -> _Complex:
    """The turn by `share / whole` of a circle. Its quarters are taken out as integers, so that they are exact."""
    quarters = op("div", share * 4 + whole // 2, whole)
    angle = op("exact_div", cast(share * 4 - quarters * whole, "float32"), whole) * (math.pi / 2)
    is_odd, is_opposite = (op("and", quarters, bit) > 0 for bit in (1, 2))
    cosine, sine = op("cos", angle), op("sin", angle)
    real, imag = (where(is_opposite, -x, x) for x in (where(is_odd, -sine, cosine), where(is_odd, cosine, sine)))
    return _Complex(real, imag * sign)


def _roots(count: int, sign: int) -> Tensor:
    return _pairs((count,), lambda share: _root(cast(share, "int32"), count, sign))


def _radices(length: int) -> list[int] | None:
    """None if it has a large prime factor."""
    found = []
    for radix in (4, *range(2, MAX_RADIX + 1)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _transform(x: Tensor, sign: int) -> Tensor:
    """Of [rows, length, 2], with no scaling."""
    length = x.shape[1]
    if not isinstance(length, int) or (radices := _radices(length)) is None:
        return _as_convolution(x, sign)
    if length > MAX_FOURIER_LENGTH:
        return _in_two_passes(x, length, sign)
    return Fourier(x.shape, x.dtype, x.field, _roots(length, sign).field, tuple(radices)) if radices else x


def _in_two_passes(x: Tensor, length: int, sign: int) -> Tensor:
    """A row is seen as a matrix, which is transformed down its columns and then along its rows."""
    height = max(size for size in range(1, math.isqrt(length) + 1) if length % size == 0)
    rows, width, roots = x.shape[0], length // height, _roots(length, sign)

    def transformed(shape: Shape, element: Callable[..., _Complex]) -> Tensor:
        flat = reshape(_pairs(shape, element), (rows * shape[1], shape[2], 2))
        return reshape(_transform(flat, sign), (*shape, 2))

    down = transformed((rows, width, height), lambda row, column, at: _at(x, row, at * width + column))
    along = transformed((rows, height, width), lambda row, k, at: _at(down, row, at, k).times(_at(roots, k * at)))
    return pointwise(x.shape, lambda at: along[at[0], at[1] % height, at[1] // height, at[2]])


def _as_convolution(x: Tensor, sign: int) -> Tensor:
    """Bluestein's method, for any length and for a dynamic one: a convolution with a chirp, of a length that suits."""
    rows, length, _ = x.shape
    padded = 1 << (2 * upper(length) - 2).bit_length()

    def chirp_at(place: Dim) -> _Complex:
        wide = cast(place, "int32" if upper(length) ** 2 <= INT32_MAX else "int64")
        return _root(cast(op("fmod", wide * wide, 2 * length), "int32"), 2 * length, sign)

    def kernel_at(_: Dim, place: Dim) -> _Complex:
        distance = minimum(place, padded - place)
        return _at(chirp, distance).conjugate().only_where(length - 1 - distance)

    chirp = _pairs((length,), chirp_at)
    signal = _pairs((rows, padded), lambda row, at: _at(x, row, at).times(_at(chirp, at)).only_where(length - 1 - at))
    spectrum, response = (_transform(pairs, _FORWARD) for pairs in (signal, _pairs((1, padded), kernel_at)))
    filtered = _transform(
        _pairs((rows, padded), lambda row, k: _at(spectrum, row, k).times(_at(response, 0, k))), _INVERSE
    )
    scaled = pointwise(x.shape, lambda at: filtered[at] * (1 / padded))
    return _pairs((rows, length), lambda row, k: _at(scaled, row, k).times(_at(chirp, k)))


def _as_rows(x: Tensor, trailing_axes: int) -> Tensor:
    if compute_dtype(x.dtype) != "float32":
        raise UnsupportedError(f"it is a Fourier transform of {x.dtype}")
    split = x.rank - trailing_axes
    return reshape(convert(x, "float32"), (product(x.shape[:split]), *x.shape[split:]))


@lowers("vkdelegate::fourier")
def fourier(out: Value, pairs: Tensor, is_inverse: bool) -> Tensor:
    return reshape(_transform(_as_rows(pairs, 2), _INVERSE if is_inverse else _FORWARD), out.shape)


@lowers("vkdelegate::fourier_of_real")
def of_real(out: Value, signal: Tensor) -> Tensor:
    x = _as_rows(signal, 1)
    spectrum = _transform(pointwise((*x.shape, 2), lambda at: select([-at[2]], x[at[:2]], 0)), _FORWARD)

    def element(at: At) -> Scalar:
        # The first and the middle bin are exactly real, and an angle depends on that.
        is_real_bin = op("eq", cast(at[1] * 2, "int32"), 0) | op("eq", cast(at[1] * 2, "int32"), x.shape[1])
        return where(is_real_bin & (cast(at[2], "int32") > 0), 0, spectrum[at])

    return reshape(pointwise((x.shape[0], out.shape[-2], 2), element), out.shape)


@lowers("vkdelegate::fourier_to_real")
def to_real(out: Value, half_spectrum: Tensor, length: Dim) -> Tensor:
    x = _as_rows(half_spectrum, 2)

    def mirrored(at: At) -> Scalar:
        row, k, part = at
        value = x[row, minimum(k, length - k), part]
        return select([part - 1, 2 * k - length - 1], -value, value)

    signal = _transform(pointwise((x.shape[0], length, 2), mirrored), _INVERSE)
    return reshape(pointwise(signal.shape[:2], lambda at: signal[(*at, 0)]), out.shape)


@lowers("vkdelegate::overlap_add")
def overlap_add(out: Value, frames: Tensor, hop: int) -> Tensor:
    count, size = frames.shape[-2:]

    def term(at: At, step: At) -> Scalar:
        frame, place = at[-1] // hop - step[0], at[-1] % hop + step[0] * hop
        return select([frame, count - 1 - frame, size - 1 - place], cast(frames[(*at[:-1], frame, place)], dtype), 0)

    dtype = compute_dtype(frames.dtype)
    return reduce_field("add", out.shape, (ceil_div(size, hop),), term)
