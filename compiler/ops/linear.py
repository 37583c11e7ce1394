"""Matrix products."""

from vkdelegate.compiler.ir.expressions import Number, Scalar, Tensor, cast
from vkdelegate.compiler.ir.limits import MAX_MATMUL_DEPTH
from vkdelegate.compiler.ir.primitives import Matmul, Threshold, either
from vkdelegate.compiler.ops.common import (
    At,
    add_bias,
    aligned_rows,
    compute_dtype,
    elementwise,
    full,
    move_axis,
    reduce_field,
    reshape,
)
from vkdelegate.compiler.ops.integer import integer_linear
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import product, upper


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """[batch, m, k] times [batch, n, k], where both are views of aligned rows."""
    (batch, m, k), n, dtype = a.shape, b.shape[1], compute_dtype(a.dtype)
    if k == 0:
        return full((batch, m, n), 0, dtype)
    if dtype == "float32" and n != 1 and upper(k) <= MAX_MATMUL_DEPTH:
        return Matmul((batch, m, n), dtype, a.field, b.field)

    def term(at: At, step: At) -> Scalar:
        return cast(a[at[0], at[1], step[0]], dtype) * cast(b[at[0], at[2], step[0]], dtype)

    return reduce_field("add", (batch, m, n), (k,), term)


def times_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """[..., k] times [n, k]."""
    rows = product(x.shape[:-1])
    a, b = aligned_rows(x), aligned_rows(weight)
    result = multiply(reshape(a, (1, rows, a.shape[-1])), reshape(b, (1, *b.shape)))
    if on_codes := integer_linear(reshape(x, (rows, x.shape[-1])), weight):
        # One row is bound by reading the weights, so integer arithmetic would gain nothing.
        result = either(Threshold(rows, 1), reshape(result, on_codes.shape), on_codes)
    return reshape(result, (*x.shape[:-1], weight.shape[0]))


@lowers("linear")
def linear(out: Value, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    matrix = weight if weight.rank == 2 else reshape(weight, (1, *weight.shape))
    return add_bias(reshape(times_transposed(x, matrix), out.shape), bias)


@lowers("bilinear")
def bilinear(out: Value, left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, height, width = weight.shape
    partial = times_transposed(right, reshape(weight, (outputs * height, width)))

    def term(at: At, step: At) -> Scalar:
        return partial[(*at[:-1], at[-1] * height + step[0])] * cast(left[(*at[:-1], *step)], partial.dtype)

    return add_bias(reduce_field("add", out.shape, (height,), term), bias)


@lowers("mm")
def mm(out: Value, a: Tensor, b: Tensor) -> Tensor:
    return times_transposed(a, move_axis(b, 0, 1))


@lowers("bmm")
def bmm(out: Value, a: Tensor, b: Tensor) -> Tensor:
    return multiply(aligned_rows(a), aligned_rows(move_axis(b, 1, 2)))


@lowers("addmm")
def addmm(out: Value, bias: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    result = mm(out, a, b)
    # With beta of 0 PyTorch ignores the bias, even a NaN.
    return elementwise(out.shape, result.dtype, lambda x, c: x * alpha + (c * beta if beta else 0), result, bias)
