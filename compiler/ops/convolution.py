"""Convolution of any rank, channels last, as a matmul over a view of the input's windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast
from vkdelegate.compiler.ir.limits import MAX_DEPTHWISE_TAPS_X, ROW_ALIGNMENT
from vkdelegate.compiler.ir.operations import select
from vkdelegate.compiler.ir.positions import unflatten, within
from vkdelegate.compiler.ir.primitives import Depthwise, field, pointwise
from vkdelegate.compiler.ops.common import (
    At,
    add_bias,
    aligned_rows,
    compute_dtype,
    move_axis,
    padded,
    per_axis,
    permute,
    reshape,
)
from vkdelegate.compiler.ops.integer import as_quantized, fits_integers, is_symmetric, multiply_codes
from vkdelegate.compiler.ops.linear import multiply
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape, product, upper

_MAX_UNFOLDED_ELEMENTS = 1 << 23
_Size = TypeVar("_Size", bound=Dim)


@dataclass(frozen=True)
class _Window:
    taps: Shape
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    is_transposed: bool

    def source(self, pixel: Sequence[Dim], tap: Sequence[Dim], sizes: Shape) -> tuple[list[Dim], list[Dim]]:
        """The input pixel that `tap` of an output pixel reads, and the conditions for there being one."""
        place, conditions = [], []
        for i, t, size, stride, padding, dilation in zip(pixel, tap, sizes, self.stride, self.padding, self.dilation):
            if self.is_transposed:
                distance = i + padding - t * dilation
                place.append(distance // stride)
                conditions.append(-(distance % stride))
            else:
                place.append(i * stride - padding + t * dilation)
            conditions.extend(within(place[-1], size))
        return place, conditions


@lowers("convolution")
def convolution(
    out: Value,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    _output_padding: object,
    groups: int,
) -> Tensor:
    rank = x.rank - 2
    window = _Window(
        weight.shape[2:], per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), is_transposed
    )
    # From here on, weights are [group, output channel, input channel, taps...].
    weight = reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    weight = move_axis(weight, 1, 2) if is_transposed else weight
    is_depthwise = groups > 1 and weight.shape[2] == 1 and not is_transposed
    if (
        is_depthwise
        and rank <= 2
        and upper(window.taps[-1]) <= MAX_DEPTHWISE_TAPS_X
        and compute_dtype(x.dtype) == "float32"
    ):
        result = _depthwise(x, weight, window, out.shape)
    else:
        result = _integer_gemm(x, weight, window, out.shape) or multiply(*_operands(x, weight, window, out.shape, 0))
        result = reshape(permute(result, (1, 0, 2)), (out.shape[0], *out.shape[2:], out.shape[1]))
    return move_axis(add_bias(result, bias), -1, 1)


def _integer_gemm(x: Tensor, weight: Tensor, window: _Window, shape: Shape) -> Tensor | None:
    """On the codes, if the input has one scale and the weights one for each output channel."""
    a, b = as_quantized(x), as_quantized(weight)
    if not a or not b or not a.is_uniform_from(0) or not b.is_uniform_from(2) or not is_symmetric(b):
        return None
    if not fits_integers(product(weight.shape[2:])):
        return None
    # The code of 0.0 is the zero point, so that is what pads.
    windows, filters = _operands(a.codes, b.codes, window, shape, cast(a.zero(()), "int8"))
    sums = multiply_codes(windows, filters, lambda _: a.zero(()))
    return pointwise(sums.shape, lambda at: sums[at] * (a.scale(()) * b.scale((at[0], at[2]))))


def _operands(x: Tensor, weight: Tensor, window: _Window, shape: Shape, fill: Scalar | int) -> tuple[Tensor, Tensor]:
    """The windows as [group, pixel, depth], and the weights as [group, output channel, depth]."""
    groups, outputs, inputs = weight.shape[:3]
    pixels = (shape[0], *shape[2:])
    source = move_axis(move_axis(reshape(x, (x.shape[0], groups, inputs, *x.shape[2:])), 2, -1), 1, -2)
    # Padding a few channels to a whole vector wastes most of the arithmetic, so their windows are written out.
    unfolded = upper(groups * product(pixels) * inputs * product(window.taps))
    unfolds = upper(inputs) < ROW_ALIGNMENT and unfolded <= max(_MAX_UNFOLDED_ELEMENTS, upper(x.numel))
    if not unfolds:
        source, weight = aligned_rows(source), aligned_rows(move_axis(weight, 2, -1))
    depth = weight.shape[2:]

    def element(at: At) -> Scalar:
        (image, *pixel), step = unflatten(at[1], pixels), unflatten(at[2], depth)
        channel, tap = (step[0], step[1:]) if unfolds else (step[-1], step[:-1])
        place, conditions = window.source(pixel, tap, x.shape[2:])
        return select(conditions, source[(image, *place, at[0], channel)], fill)

    a = pointwise((groups, product(pixels), product(depth)), element)
    b = reshape(weight, (groups, outputs, product(depth)))
    return (aligned_rows(a), aligned_rows(b)) if unfolds else (a, b)


def _planar(values: Sequence[_Size], missing: _Size) -> tuple[_Size, _Size]:
    """A one-dimensional convolution is one row of a two-dimensional one."""
    return values[0] if len(values) == 2 else missing, values[-1]


def _depthwise(x: Tensor, weight: Tensor, window: _Window, shape: Shape) -> Tensor:
    dtype, channels, multiplier = compute_dtype(x.dtype), shape[1], weight.shape[1]
    taps, size = _planar(window.taps, 1), _planar(shape[2:], 1)
    stride, padding, dilation = _planar(window.stride, 1), _planar(window.padding, 0), _planar(window.dilation, 1)
    source = aligned_rows(move_axis(reshape(x, (*x.shape[:2], *_planar(x.shape[2:], 1))), 1, -1))
    kernel = aligned_rows(move_axis(reshape(weight, (channels, *taps)), 0, -1))
    reach = [(n - 1) * s + (t - 1) * d + 1 for n, s, t, d in zip(size, stride, taps, dilation)]

    def pixel(at: At) -> Scalar:
        return cast(padded(source, (at[0], at[1] - padding[0], at[2] - padding[1], at[3] // multiplier)), dtype)

    image = field((shape[0], *reach, channels), pixel)
    weights = field((*taps, channels), lambda at: cast(kernel[at], dtype))
    result = Depthwise((shape[0], *size, channels), dtype, image, weights, stride, dilation)
    return reshape(result, (shape[0], *shape[2:], channels))
