"""The first k of each row, by selection. They lie in the k blocks whose own first elements come first."""

import math

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import identity, unrounded, where
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, compute_dtype, move_axis, padded, reduce_field, reshape
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.sorting import Precedes, ascending, descending, pick, sort
from vkdelegate.serialization.dtypes import FLOATS
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, ceil_div, minimum, product, upper

_SMALLEST_BLOCK = 4
# Selection makes about 2k comparisons for each element, and a sort some hundreds in many more dispatches.
_ALWAYS_SELECTED = 256
_CHEAP_COMPARISONS = 1 << 25


def _heads(keys: Tensor, block: int, is_largest: bool) -> Tensor:
    """The value that comes first in each block. NaN is the largest."""
    shape, operation = (keys.shape[0], ceil_div(keys.shape[1], block)), "max" if is_largest else "min"
    neutral = identity(operation, keys.dtype)

    def member(at: At, step: At, fill: Scalar | float = neutral) -> Scalar:
        return padded(keys, (at[0], at[1] * block + step[0]), fill)

    if is_largest or keys.dtype not in FLOATS:
        return reduce_field(operation, shape, (block,), member)
    least = reduce_field("min", shape, (block,), lambda *at: where(op("isnan", member(*at)), neutral, member(*at)))
    is_all_nan = reduce_field("min", shape, (block,), lambda at, step: op("isnan", member(at, step, math.nan)))
    return pointwise(shape, lambda at: where(is_all_nan[at], math.nan, least[at]))


def _first_labels(keys: Tensor, labels: Tensor, limit: Dim, count: Dim, precedes: Precedes) -> Tensor:
    """Of the `count` first keys in each row, by counting. Labels break ties, and those from `limit` on are left out."""

    def comes_before(at: At, step: At) -> Scalar:
        other = at[0], step[0]
        theirs, own = unrounded(keys[other]), unrounded(keys[at])
        is_first = where(labels[other] < labels[at], ~precedes(own, theirs), precedes(theirs, own))
        return cast(is_first & (labels[other] < limit), "int32")

    def holder(at: At, step: At) -> Scalar:
        label = labels[at[0], step[0]]
        return where(op("eq", ranks[at[0], step[0]], at[1]) & (label < limit), label, 0)

    ranks = reduce_field("add", keys.shape, keys.shape[1:], comes_before)
    return reduce_field("add", (keys.shape[0], count), keys.shape[1:], holder)


def _select(keys: Tensor, k: Dim, block: int, is_largest: bool) -> Tensor:
    heads, precedes = _heads(keys, block, is_largest), descending if is_largest else ascending
    (rows, length), blocks = keys.shape, heads.shape[1]
    numbers = pointwise(heads.shape, lambda at: cast(at[1], "int32"))
    chosen = _first_labels(heads, numbers, blocks, minimum(k, blocks), precedes)
    places = pointwise(
        (rows, chosen.shape[1] * block), lambda at: chosen[at[0], at[1] // block] * block + at[1] % block
    )
    candidates = pointwise(places.shape, lambda at: pick(keys, at[0], places[at]))
    return _first_labels(candidates, places, length, k, precedes)


@lowers("topk")
def top_k(out: Value, x: Tensor, k: Dim, dim: int, is_largest: bool, _sorted: bool) -> list[Tensor]:
    block = math.isqrt(upper(x.shape[dim]) // upper(k)) if x.rank else 0
    if block < _SMALLEST_BLOCK or (upper(k) > _ALWAYS_SELECTED and upper(x.numel * k) > _CHEAP_COMPARISONS):
        return [pointwise(out.shape, result.__getitem__) for result in sort(out, x, dim, is_largest)]
    moved = move_axis(x, dim, -1)
    rows = reshape(moved, (product(moved.shape[:-1]), moved.shape[-1]))
    keys = pointwise(rows.shape, lambda at: cast(rows[at], compute_dtype(x.dtype)))
    places = _select(keys, k, block, is_largest)
    values = pointwise(places.shape, lambda at: pick(rows, at[0], places[at]))
    return [move_axis(reshape(result, (*moved.shape[:-1], k)), -1, dim) for result in (values, places)]
