"""torchvision's operators that sample a feature map at places from data: `roi_align` and `deform_conv2d`."""

import itertools
from functools import reduce
from operator import add
from typing import NamedTuple

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import lookup, require, unrounded, where
from vkdelegate.compiler.ir.positions import flatten, unflatten
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops import common
from vkdelegate.compiler.ops.common import At, add_bias, aligned_rows, compute_dtype, move_axis, permute, reshape
from vkdelegate.compiler.ops.linear import multiply
from vkdelegate.compiler.ops.measures import measure, private_size
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.taps import clamped, linear_taps
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, product

_MOST_SAMPLES = 1 << 14  # in one bin


def _bilinear(x: Tensor, image: Dim, channel: Dim, y: Scalar, across: Scalar) -> Scalar:
    """With zeros around the map."""

    def term(*corner: tuple[Scalar, Scalar]) -> Scalar:
        (row, row_weight), (column, column_weight), (height, width) = *corner, x.shape[2:]
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        value = cast(x[image, channel, clamped(row, height), clamped(column, width)], y.dtype)
        return where(is_inside, value * (row_weight * column_weight), 0)

    return reduce(add, itertools.starmap(term, itertools.product(linear_taps(y), linear_taps(across))))


class _Span(NamedTuple):
    """A region along one axis."""

    start: Scalar
    bin_size: Scalar
    samples: Scalar  # in each bin

    def place(self, bin_number: Dim, sample: Scalar) -> Scalar:
        dtype = self.start.dtype
        inside_bin = op("exact_div", (cast(sample, dtype) + 0.5) * self.bin_size, cast(self.samples, dtype))
        return self.start + self.bin_size * bin_number + inside_bin


@lowers("torchvision::roi_align")
def roi_align(
    out: Value, x: Tensor, regions: Tensor, scale: float, rows: Dim, columns: Dim, ratio: int, is_aligned: bool
) -> list[Tensor]:
    dtype, sizes = compute_dtype(x.dtype), x.shape[2:]

    def span(region: Dim, corner: int, bins: Dim) -> _Span:
        start, end = (
            unrounded(cast(regions[region, n], dtype)) * scale - 0.5 * is_aligned for n in (corner, corner + 2)
        )
        bin_size = op("exact_div", end - start if is_aligned else op("max", end - start, 1), bins)
        adaptive = op("min", op("max", op("ceil", bin_size), 0), _MOST_SAMPLES + 1)
        return _Span(start, bin_size, cast(ratio if ratio > 0 else adaptive, "int32"))

    def spans(region: Dim) -> tuple[_Span, _Span]:
        return span(region, 2, rows), span(region, 1, columns)

    def count(region: Dim) -> Scalar:
        down, across = spans(region)
        return down.samples * across.samples

    def sample(at: At, step: At) -> Scalar:
        region, channel, row, column = at
        (down, across), number = spans(region), cast(step[0], "int32")
        places = down.place(row, number / across.samples), across.place(column, op("fmod", number, across.samples))
        # Up to one pixel outside the map, a sample takes the edge's value.
        is_near = reduce(Scalar.__and__, ((place >= -1) & (place <= size) for place, size in zip(places, sizes)))
        y, x_place = (op("min", op("max", place, 0), size - 1) for place, size in zip(places, sizes))
        value = _bilinear(x, lookup(cast(regions[region, 0], "int32"), x.shape[0]), channel, y, x_place)
        return where(is_near & (number < count(region)), value, 0)

    steps, measures = ratio * ratio if ratio > 0 else private_size(f"{out.name}.samples", _MOST_SAMPLES), []
    if ratio <= 0:
        most = op("max", common.reduce("max", pointwise(out.shape[:1], lambda at: count(at[0])), [0])[0,], 0)
        fault = f"a bin of roi_align would take over {_MOST_SAMPLES:,} samples. Give it a sampling_ratio"
        measures.append(measure(steps, op("min", most + require(most <= _MOST_SAMPLES, fault), _MOST_SAMPLES)))
    sums = common.reduce_field("add", out.shape, (steps,), sample)
    return [pointwise(out.shape, lambda at: sums[at] / cast(op("max", count(at[0]), 1), dtype)), *measures]


@lowers("torchvision::deform_conv2d")
def deformed_convolution(
    out: Value, x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> Tensor:
    """The windows are sampled into rows, which are multiplied as in a plain convolution."""
    stride, padding, dilation = (settings[start : start + 2] for start in (0, 2, 4))
    groups, offset_groups, uses_mask = settings[6:]
    dtype, (outputs, inputs, *taps) = compute_dtype(x.dtype), weight.shape
    pixels, depth = (out.shape[0], *out.shape[2:]), (*taps, inputs)

    def element(at: At) -> Scalar:
        (image, *pixel), (*tap, own_channel) = unflatten(at[1], pixels), unflatten(at[2], depth)
        channel = at[0] * inputs + own_channel
        point = channel // (x.shape[1] // offset_groups) * product(taps) + flatten(tap, taps)

        def place(axis: int) -> Scalar:
            regular = pixel[axis] * stride[axis] - padding[axis] + tap[axis] * dilation[axis]
            return cast(offsets[(image, 2 * point + axis, *pixel)], dtype) + regular

        value = _bilinear(x, image, channel, place(0), place(1))
        return value * cast(mask[(image, point, *pixel)], dtype) if uses_mask else value

    windows = pointwise((groups, product(pixels), product(depth)), element)
    filters = reshape(move_axis(weight, 1, -1), (groups, outputs // groups, product(depth)))
    result = permute(multiply(aligned_rows(windows), aligned_rows(filters)), (1, 0, 2))
    return move_axis(add_bias(reshape(result, (*pixels, outputs)), bias), -1, 1)
