"""Pairwise distances."""

import math
from collections.abc import Callable

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import lookup
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, compute_dtype, read, reduce_field
from vkdelegate.compiler.ops.elementwise import power
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.sorting import search
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, upper


def _norms(out: Value, length: Dim, p: float, difference: Callable[[At, Dim], Scalar]) -> Tensor:
    def term(at: At, step: At) -> Scalar:
        gap = op("abs", difference(at, step[0]))
        return (
            cast(cast(gap, "bool"), gap.dtype) if p == 0 else gap if p == math.inf else power(gap, cast(p, gap.dtype))
        )

    combined = reduce_field("max" if p == math.inf and length != 0 else "add", out.shape, (length,), term)
    if p in (0, math.inf):
        return combined
    return pointwise(out.shape, lambda at: power(combined[at], cast(1 / p, combined.dtype)))


@lowers("_cdist_forward")
def between(out: Value, a: Tensor, b: Tensor, p: float, _mode: object) -> Tensor:
    dtype = compute_dtype(out.dtype)
    return _norms(
        out, a.shape[-1], p, lambda at, k: read(a, (*at[:-1], k), dtype) - read(b, (*at[:-2], at[-1], k), dtype)
    )


@lowers("_pdist_forward")
def among(out: Value, x: Tensor, p: float) -> Tensor:
    count, dtype = x.shape[0], compute_dtype(out.dtype)

    def pairs_before(row: Scalar) -> Scalar:
        return row * (-row + (2 * count - 1)) / 2

    def difference(at: At, k: Dim) -> Scalar:
        first = rows[at]
        second = first + 1 - pairs_before(first) + at[0]
        a, b = (cast(x[lookup(row, count, faults=False), k], dtype) for row in (first, second))
        return a - b

    rows = search(out.shape, lambda _: 0, upper(count), lambda at, row: (row < count) & (pairs_before(row) <= at[0]))
    return _norms(out, x.shape[1], p, difference)
