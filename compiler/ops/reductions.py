"""Sums, extremes, statistics and scans."""

from collections.abc import Sequence

from vkdelegate.compiler.ir.expressions import Number, Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import after, identity, require, select, where
from vkdelegate.compiler.ir.positions import flatten
from vkdelegate.compiler.ir.primitives import Scan, pointwise
from vkdelegate.compiler.ops.common import (
    At,
    as_rows,
    compute_dtype,
    convert,
    elementwise,
    may_be_empty,
    move_axis,
    padded,
    reduce,
    reshape,
)
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, ceil_div, product, upper

Dims = Sequence[int] | int | None

_SCAN_CHUNK = 1 << 14


def _axes(x: Tensor, dims: Dims | str) -> list[int]:
    """No dimensions means all of them. Overloads without any have their dtype in that place."""
    if not x.rank:
        return []
    listed = [dims] if isinstance(dims, int) else () if isinstance(dims, str) else dims
    return sorted({dim % x.rank for dim in listed or range(x.rank)})


def _count(x: Tensor, axes: Sequence[int]) -> Dim:
    return product(x.shape[axis] for axis in axes)


def _extremes(operation: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    found, count = reduce(operation, x, axes), _count(x, axes)
    if not may_be_empty(count):
        return found
    exists = require(cast(count, "int32") > 0, "the model takes the largest or smallest of no elements")
    return pointwise(found.shape, lambda at: after(exists, found[at]))


def _register_plain(operation: str, *names: str) -> None:
    @lowers(*names)
    def plain(out: Value, x: Tensor, dims: Dims | str = None, *_: object) -> Tensor:
        operand = convert(convert(x, out.dtype), compute_dtype(out.dtype))
        combine = _extremes if operation in ("max", "min") else reduce
        return reshape(combine(operation, operand, _axes(x, dims)), out.shape)


_register_plain("add", "sum.dim_IntList", "sum")
_register_plain("mul", "prod", "prod.dim_int")
_register_plain("max", "amax", "max")
_register_plain("min", "amin", "min")


@lowers("any", "any.dim", "any.dims")
def any_(out: Value, x: Tensor, dims: Dims = None, *_: object) -> Tensor:
    return reshape(reduce("max", convert(x, "bool"), [] if dims == () else _axes(x, dims)), out.shape)


def mean_over(x: Tensor, axes: Sequence[int], correction: Number = 0) -> Tensor:
    sums = reduce("add", x, axes)
    count = op("max", cast(_count(x, axes), x.dtype) - correction, 0) if correction else _count(x, axes)
    return pointwise(sums.shape, lambda at: sums[at] / count)


def variance_over(x: Tensor, axes: Sequence[int], correction: Number = 0) -> Tensor:
    squares = elementwise(x.shape, x.dtype, lambda a, mean: (a - mean) * (a - mean), x, mean_over(x, axes))
    return mean_over(squares, axes, correction)


@lowers("mean", "mean.dim")
def mean(out: Value, x: Tensor, dims: Dims | str = None, *_: object) -> Tensor:
    return reshape(mean_over(convert(x, compute_dtype(out.dtype)), _axes(x, dims)), out.shape)


@lowers("var.correction", "var.dim")
def variance(out: Value, x: Tensor, dims: Dims, correction: Number | None, *_: object) -> Tensor:
    operand = convert(x, compute_dtype(out.dtype))
    return reshape(variance_over(operand, _axes(x, dims), 1 if correction is None else correction), out.shape)


def matches_extreme(value: Scalar, extreme: Scalar) -> Scalar:
    """A NaN is the extreme of any values that hold one."""
    return op("eq", value, extreme) | op("isnan", value)


def _extreme(operation: str, x: Tensor, dims: Dims) -> tuple[Tensor, Tensor]:
    """The extreme, and the first position that holds it."""
    axes = _axes(x, dims)
    extreme = _extremes(operation, x, axes)

    def candidate(at: At) -> Scalar:
        place = cast(flatten([at[axis] for axis in axes], [x.shape[axis] for axis in axes]), "int32")
        return where(matches_extreme(x[at], extreme[at]), place, identity("min", "int32"))

    return extreme, _extremes("min", pointwise(x.shape, candidate), axes)


def _register_extreme(operation: str) -> None:
    @lowers(f"{operation}.dim")
    def with_position(out: Value, x: Tensor, dim: int, *_: object) -> list[Tensor]:
        return [reshape(result, out.shape) for result in _extreme(operation, x, dim)]

    @lowers(f"arg{operation}")
    def position(out: Value, x: Tensor, dim: int | None, *_: object) -> Tensor:
        return reshape(_extreme(operation, x, dim)[1], out.shape)


_register_extreme("max")
_register_extreme("min")


def scan_rows(operation: str, x: Tensor) -> Tensor:
    """An inclusive scan of the last axis."""
    values = as_rows(x, 1)
    rows, length = values.shape
    if upper(length) <= _SCAN_CHUNK:
        return reshape(Scan(values.shape, x.dtype, values, operation), x.shape)

    neutral, chunks, flat = identity(operation, x.dtype), ceil_div(length, _SCAN_CHUNK), reshape(x, values.shape)
    pieces = pointwise(
        (rows, chunks, _SCAN_CHUNK), lambda at: padded(flat, (at[0], at[1] * _SCAN_CHUNK + at[2]), neutral)
    )
    inside = scan_rows(operation, pieces)
    totals = scan_rows(operation, pointwise((rows, chunks), lambda at: inside[(*at, _SCAN_CHUNK - 1)]))

    def element(at: At) -> Scalar:
        row, chunk = at[0], at[1] // _SCAN_CHUNK
        before = select([chunk - 1], totals[row, chunk - 1], neutral)
        return op(operation, before, inside[row, chunk, at[1] % _SCAN_CHUNK])

    return reshape(pointwise(values.shape, element), x.shape)


def _register_scan(operation: str, name: str) -> None:
    @lowers(name)
    def scan(out: Value, x: Tensor, dim: int, *_: object) -> Tensor:
        x = convert(convert(x, out.dtype), compute_dtype(out.dtype))
        return move_axis(scan_rows(operation, move_axis(x, dim, -1)), -1, dim) if x.rank else x


_register_scan("add", "cumsum")
_register_scan("mul", "cumprod")
_register_scan("logaddexp", "logcumsumexp")


def _register_running_extreme(operation: str) -> None:
    @lowers(f"cum{operation}")
    def running(out: Value, x: Tensor, dim: int) -> list[Tensor]:
        """Of equal values, the last gives its position."""
        rows = move_axis(x, dim, -1) if x.rank else reshape(x, (1,))
        rows = convert(rows, "int32" if x.dtype == "bool" else compute_dtype(x.dtype))
        extremes = scan_rows(operation, rows)
        places = pointwise(
            rows.shape, lambda at: where(matches_extreme(rows[at], extremes[at]), cast(at[-1], "int32"), 0)
        )
        return [move_axis(r, -1, dim) if x.rank else reshape(r, ()) for r in (extremes, scan_rows("max", places))]


_register_running_extreme("max")
_register_running_extreme("min")
