"""Gathers: pointwise tensors whose positions are read from other tensors."""

from collections.abc import Collection, Mapping
from itertools import zip_longest

from vkdelegate.compiler.ir.expressions import Scalar, Tensor
from vkdelegate.compiler.ir.operations import lookup, where
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, read, replaced, reshape
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else reshape(x, (1,))


@lowers("embedding")
def embedding(out: Value, table: Tensor, ids: Tensor, *_: object) -> Tensor:
    return pointwise(out.shape, lambda at: table.checked((lookup(ids[at[:-1]], table.shape[0]), at[-1])))


@lowers("index_select")
def index_select(out: Value, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    x, positions = at_least_1d(x), at_least_1d(positions)
    dim %= x.rank
    shape = replaced(x.shape, dim, positions.shape[0])
    picked = pointwise(shape, lambda at: x.checked(replaced(at, dim, lookup(positions[at[dim],], x.shape[dim]))))
    return reshape(picked, out.shape)


@lowers("gather")
def gather(out: Value, x: Tensor, dim: int, positions: Tensor, *_: object) -> Tensor:
    x, positions = at_least_1d(x), at_least_1d(positions)
    dim %= x.rank
    picked = pointwise(positions.shape, lambda at: x.checked(replaced(at, dim, lookup(positions[at], x.shape[dim]))))
    return reshape(picked, out.shape)


def broadcast_shape(tensors: Collection[Tensor]) -> Shape:
    sizes = zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in sizes)[::-1]


def first_indexed_axis(axes: Collection[int]) -> int:
    """In `x[indices]` the indices' own axes replace the indexed ones if those are adjacent, and else come first."""
    return min(axes) if max(axes) - min(axes) < len(axes) else 0


def checked_position(index: Tensor, at: At, size: Dim) -> Dim:
    """An element of `index` as a position. Negative ones count from the end."""
    value = read(index, at, index.dtype)
    return lookup(where(value < 0, value + size, value), size)


def gathered(x: Tensor, given: Mapping[int, Tensor], shape: Shape) -> Tensor:
    """`x` indexed by integers along the axes that are `given`."""
    start = first_indexed_axis(given)
    end = start + len(broadcast_shape(given.values()))

    def element(at: At) -> Scalar:
        others = iter((*at[:start], *at[end:]))
        return x.checked(
            [
                checked_position(given[a], at[start:end], x.shape[a]) if a in given else next(others)
                for a in range(x.rank)
            ]
        )

    return pointwise(shape, element)
