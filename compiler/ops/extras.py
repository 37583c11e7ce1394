"""Operators outside Core ATen that ExecuTorch does not decompose."""

import math
from collections.abc import Sequence

from vkdelegate.compiler.ir.expressions import Number, Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import lookup, select, where
from vkdelegate.compiler.ir.positions import within
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops import views
from vkdelegate.compiler.ops.common import (
    At,
    compute_dtype,
    convert,
    full,
    promote,
    reduce,
    reduce_field,
    replaced,
    reshape,
)
from vkdelegate.compiler.ops.elementwise import formula
from vkdelegate.compiler.ops.indexing import at_least_1d
from vkdelegate.compiler.ops.linear import addmm
from vkdelegate.compiler.ops.reductions import mean, variance
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.scatter import scatter
from vkdelegate.compiler.ops.sorting import ascending, search, sort
from vkdelegate.serialization.dtypes import FLOATS
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, product, upper

formula("exp2")(lambda x: op("pow", cast(2, x.dtype), x))
formula("fmax")(lambda a, b: where(op("isnan", a) | (b > a), b, a))
formula("fmin")(lambda a, b: where(op("isnan", a) | (b < a), b, a))
formula("copysign.Tensor", "copysign.Scalar")(lambda a, b: where(op("signbit", b), -op("abs", a), op("abs", a)))
formula("signbit", operand_dtype=promote)(lambda x: op("signbit", x) if x.dtype in FLOATS else x < 0)


@formula("hypot", "vkdelegate::hypot")
def hypotenuse(a: Scalar, b: Scalar) -> Scalar:
    large, small = (op(name, op("abs", a), op("abs", b)) for name in ("max", "min"))
    ratio = where(op("eq", large, 0), 0, small / large)
    return where(op("isinf", a) | op("isinf", b), math.inf, large * op("sqrt", ratio * ratio + 1))


@lowers("round.decimals")
def round_decimals(out: Value, x: Tensor, decimals: int) -> Tensor:
    x, scale = convert(x, compute_dtype(x.dtype)), 10.0 ** abs(decimals)
    if decimals < 0:
        return pointwise(x.shape, lambda at: op("round", x[at] / scale) * scale)
    return pointwise(x.shape, lambda at: op("round", x[at] * scale) / scale)


@lowers("narrow_copy")
def narrow(out: Value, x: Tensor, dim: int, start: Dim, _length: Dim) -> Tensor:
    return views.slice_(out, x, dim, start, None, 1)


@lowers(*views.views("unbind.int"))
def unbind(out: Value, x: Tensor, dim: int) -> list[Tensor]:
    return [views.select_(out, x, dim, index) for index in range(upper(x.shape[dim]))]


@lowers(*views.views("unfold"))
def unfold(out: Value, x: Tensor, dim: int, _size: Dim, step: Dim) -> Tensor:
    if not x.rank:
        return reshape(x, out.shape)
    dim %= x.rank
    return pointwise(out.shape, lambda at: x[replaced(at[:-1], dim, at[dim] * step + at[-1])])


@lowers("diagonal_scatter")
def diagonal_scatter(out: Value, x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    axes = (dim1 % x.rank, dim2 % x.rank)

    def element(at: At) -> Scalar:
        row, column = at[axes[0]], at[axes[1]]
        value = source[(*(i for axis, i in enumerate(at) if axis not in axes), row - max(-offset, 0))]
        return select(within(column - row - offset, 1), cast(value, x.dtype), x[at])

    return pointwise(x.shape, element)


@lowers("resize")
def resize(out: Value, x: Tensor, *_: object) -> Tensor:
    flat, size = reshape(x, (x.numel,)), product(out.shape)
    return reshape(pointwise((size,), lambda at: select([x.numel - 1 - at[0]], flat[at], 0)), out.shape)


@lowers("var_mean.correction")
def variance_and_mean(
    out: Value, x: Tensor, dims: Sequence[int] | None, correction: Number | None, _: bool
) -> list[Tensor]:
    return [variance(out, x, dims, correction), mean(out, x, dims)]


@lowers("addmv")
def addmv(out: Value, bias: Tensor, matrix: Tensor, vector: Tensor, beta: Number, alpha: Number) -> Tensor:
    column = Value(out.name, out.dtype, (*out.shape, 1))
    result = addmm(column, reshape(bias, (bias.numel, 1)), matrix, reshape(vector, (vector.numel, 1)), beta, alpha)
    return reshape(result, out.shape)


@lowers("index_reduce")
def index_reduce(
    out: Value, x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str, includes_base: bool
) -> Tensor:
    source, index = at_least_1d(source), at_least_1d(index)
    return scatter(out, x, dim, pointwise(source.shape, lambda at: index[at[dim],]), source, reduction, includes_base)


@lowers("median", "median.dim")
def median(out: Value, x: Tensor, dim: int | None = None, _keeps_dim: bool = False) -> list[Tensor]:
    """The lower of two middle values, or the first NaN."""
    x, dim = (reshape(x, (x.numel,)), 0) if dim is None or not x.rank else (x, dim % x.rank)
    length, nans = x.shape[dim], reduce("add", pointwise(x.shape, lambda at: cast(op("isnan", x[at]), "int32")), [dim])
    if length == 0:
        return [full(out.shape, math.nan, out.dtype)]

    def middle(ordered: Tensor) -> Tensor:
        def element(at: At) -> Scalar:
            place = where(nans[at] > 0, -nans[at] + length, (length - 1) // 2)
            return ordered[replaced(at, dim, lookup(place, length, faults=False))]

        return reshape(pointwise(nans.shape, element), out.shape)

    return list(map(middle, sort(out, x, dim, False)))


@lowers("kthvalue")
def kth_value(out: Value, x: Tensor, k: Dim, dim: int, _keeps_dim: bool) -> list[Tensor]:
    def kth(ordered: Tensor) -> Tensor:
        return pointwise(replaced(x.shape, dim, 1), lambda at: ordered[replaced(at, dim, k - 1)])

    x = at_least_1d(x)
    dim %= x.rank
    return [reshape(kth(ordered), out.shape) for ordered in sort(out, x, dim, False)]


@lowers("histc")
def histogram(out: Value, x: Tensor, bins: int, low: Number, high: Number) -> Tensor:
    flat = convert(reshape(x, (x.numel,)), "float64" if x.dtype == "float64" else "float32")
    start, end = cast(low, flat.dtype), cast(high, flat.dtype)
    if low == high:
        if x.numel != 0:
            start, end = (reduce(operation, flat, [0])[0,] for operation in ("min", "max"))
        margin = cast(op("eq", start, end), flat.dtype)
        start, end = start - margin, end + margin

    def is_counted(at: At, step: At) -> Scalar:
        # Comparing products, unlike a GPU's inexact division, puts a value on an edge in the right bin.
        offset, width = (flat[step] - start) * bins, end - start
        is_below = (offset < width * (at[0] + 1)) | (op("eq", cast(at[0], "int32"), bins - 1) & (flat[step] <= end))
        return cast((offset >= width * at[0]) & is_below, "int32")

    return reduce_field("add", (bins,), flat.shape, is_counted)


@lowers("searchsorted.Tensor")
def search_sorted(
    out: Value,
    ordered: Tensor,
    x: Tensor,
    _int32: bool,
    right: bool,
    side: str | None = None,
    order: Tensor | None = None,
) -> Tensor:
    length, dtype = ordered.shape[-1], promote(ordered, x)

    def is_passed(at: At, count: Scalar) -> Scalar:
        place = (*at[: ordered.rank - 1], lookup(count - 1, length, faults=False))
        bound = cast(ordered[(*place[:-1], lookup(order[place], length)) if order else place], dtype)
        value = cast(x[at], dtype)
        return (count <= length) & (~ascending(value, bound) if right or side == "right" else ~(bound >= value))

    return search(out.shape, lambda _: 0, upper(length), is_passed)


@lowers("bucketize.Tensor")
def bucketize(out: Value, x: Tensor, boundaries: Tensor, is_int32: bool, right: bool) -> Tensor:
    return search_sorted(out, boundaries, x, is_int32, right)
