"""Norms and softmax."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from vkdelegate.compiler.ir.expressions import Tensor, op
from vkdelegate.compiler.ir.limits import MAX_NORM_ROW
from vkdelegate.compiler.ir.primitives import Norm, pointwise
from vkdelegate.compiler.ops.common import (
    as_rows,
    compute_dtype,
    convert,
    elementwise,
    full,
    move_axis,
    reduce,
    reshape,
)
from vkdelegate.compiler.ops.reductions import mean_over, variance_over
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, product, upper

Kind = Literal["layer_norm", "rms_norm", "softmax", "log_softmax"]


def _widen(x: Tensor) -> Tensor:
    return convert(x, compute_dtype(x.dtype))


def _statistics(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal standard deviation."""
    variance = variance_over(x, axes)
    return mean_over(x, axes), pointwise(variance.shape, lambda at: op("rsqrt", variance[at] + epsilon))


def normalize(kind: Kind, x: Tensor, trailing_axes: int, epsilon: float = 0.0) -> Tensor:
    """One kernel where a row fits in registers, and otherwise the same from reductions."""
    x = _widen(x)
    values = as_rows(x, trailing_axes)
    if x.dtype == "float32" and upper(values.shape[1]) <= MAX_NORM_ROW:
        return reshape(Norm(values.shape, x.dtype, values, kind, epsilon), x.shape)

    axes = range(x.rank - trailing_axes, x.rank)
    if kind == "layer_norm":
        return elementwise(
            x.shape, x.dtype, lambda a, mean, scale: (a - mean) * scale, x, *_statistics(x, axes, epsilon)
        )
    if kind == "rms_norm":
        squares = mean_over(pointwise(x.shape, lambda at: x[at] * x[at]), axes)
        return pointwise(x.shape, lambda at: x[at] * op("rsqrt", squares[at] + epsilon))
    largest = reduce("max", x, axes)
    sums = reduce("add", pointwise(x.shape, lambda at: op("exp", x[at] - largest[at])), axes)
    if kind == "softmax":
        return pointwise(x.shape, lambda at: op("exp", x[at] - largest[at]) / sums[at])
    return pointwise(x.shape, lambda at: x[at] - largest[at] - op("log", sums[at]))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    for name, operand in (("mul", weight), ("add", bias)):
        if operand is not None:
            x = elementwise(x.shape, x.dtype, partial(op, name), x, operand)
    return x


def _per_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    return [v and reshape(v, (x.shape[1], *[1] * (x.rank - 2))) for v in vectors]


def _register_softmax(kind: Kind) -> None:
    @lowers(f"_{kind}")
    def softmax(out: Value, x: Tensor, dim: int, *_: object) -> Tensor:
        rows = move_axis(x, dim, -1) if x.rank else reshape(x, (1,))
        result = normalize(kind, rows, 1)
        return move_axis(result, -1, dim) if x.rank else reshape(result, ())


_register_softmax("softmax")
_register_softmax("log_softmax")


@lowers("native_layer_norm")
def layer_norm(
    out: Value, x: Tensor, row: Sequence[Dim], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    normalized = normalize("layer_norm", x, len(row), epsilon)
    return [_affine(normalized, weight, bias), *_statistics(_widen(x), range(x.rank - len(row), x.rank), epsilon)]


@lowers("rms_norm")
def rms_norm(out: Value, x: Tensor, row: Sequence[Dim], weight: Tensor | None, epsilon: float | None) -> Tensor:
    if epsilon is None:
        epsilon = float(np.finfo(NUMPY_DTYPES[compute_dtype(x.dtype)]).eps)
    return _affine(normalize("rms_norm", x, len(row), epsilon), weight, None)


@lowers("native_group_norm")
def group_norm(
    out: Value, x: Tensor, weight: Tensor | None, bias: Tensor | None, images: Dim, *sizes_groups_epsilon: Any
) -> list[Tensor]:
    *_, groups, epsilon = sizes_groups_epsilon
    grouped = reshape(_widen(x), (images, groups, x.shape[1] // groups, product(x.shape[2:])))
    normalized = reshape(normalize("layer_norm", grouped, 2, epsilon), x.shape)
    statistics = [reshape(item, (images, groups)) for item in _statistics(grouped, (2, 3), epsilon)]
    return [_affine(normalized, *_per_channel(x, weight, bias)), *statistics]


def _batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse: Tensor) -> Tensor:
    """One multiply-add for each element. With fixed statistics its two factors are computed once, at load."""
    scale = _affine(inverse, weight, None)
    shift = _affine(elementwise(mean.shape, scale.dtype, lambda a, b: -a * b, mean, scale), None, bias)
    return _affine(_widen(x), *_per_channel(x, scale, shift))


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    out: Value,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    _: float,
    epsilon: float,
) -> list[Tensor]:
    inverse = elementwise(variance.shape, compute_dtype(x.dtype), lambda v: op("rsqrt", v + epsilon), variance)
    unused = full((0,), 0, x.dtype)
    return [_batch_norm(x, weight, bias, mean, inverse), unused, unused]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_from_batch(
    out: Value, x: Tensor, weight: Tensor | None, bias: Tensor | None, _training: bool, _momentum: float, epsilon: float
) -> list[Tensor]:
    mean, inverse = _statistics(_widen(x), (0, *range(2, x.rank)), epsilon)
    centred = elementwise(x.shape, mean.dtype, lambda a, b, c: (a - b) * c, x, mean, inverse)
    return [_affine(centred, *_per_channel(x, weight, bias)), *(reshape(v, x.shape[1:2]) for v in (mean, inverse))]


@lowers("_native_batch_norm_legit_functional")
def batch_norm_with_update(out: Value, x: Tensor, *arguments: Any) -> list[Tensor]:
    weight, bias, running_mean, running_variance, is_training, momentum, epsilon = arguments
    if not is_training:
        results = batch_norm(out, x, weight, bias, running_mean, running_variance, momentum, epsilon)
        return [*results, running_mean, running_variance]

    def blend(old: Tensor, new: Tensor) -> Tensor:
        return elementwise(old.shape, new.dtype, lambda a, b: a * (1 - momentum) + b * momentum, old, new)

    results = batch_norm_from_batch(out, x, weight, bias, True, momentum, epsilon)
    variance = reshape(variance_over(_widen(x), (0, *range(2, x.rank)), 1), x.shape[1:2])
    return [*results, blend(running_mean, results[1]), blend(running_variance, variance)]
