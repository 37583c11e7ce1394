"""Gathers: pointwise tensors whose positions are read from other tensors."""

from collections.abc import Sequence

from vkdelegate.compiler.ir import Tensor, pointwise
from vkdelegate.compiler.ops.common import At, read, replaced, reshape
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.scalar import Scalar, lookup, where
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else reshape(x, (1,))


@lowers("embedding")
def embedding(out: Value, table: Tensor, ids: Tensor, *_: object) -> Tensor:
    return pointwise(out.shape, lambda at: table.checked((lookup(ids[at[:-1]], table.shape[0]), at[-1])))


@lowers("index_select")
def index_select(out: Value, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    x, positions = _at_least_1d(x), _at_least_1d(positions)
    dim %= x.rank
    shape = replaced(x.shape, dim, positions.shape[0])
    picked = pointwise(shape, lambda at: x.checked(replaced(at, dim, lookup(positions[at[dim],], x.shape[dim]))))
    return reshape(picked, out.shape)


@lowers("gather")
def gather(out: Value, x: Tensor, dim: int, positions: Tensor, *_: object) -> Tensor:
    x, positions = _at_least_1d(x), _at_least_1d(positions)
    dim %= x.rank
    picked = pointwise(positions.shape, lambda at: x.checked(replaced(at, dim, lookup(positions[at], x.shape[dim]))))
    return reshape(picked, out.shape)


def indexed_position(shape: Sequence[Dim], indices: Sequence[Tensor | None], at: At) -> list[Dim]:
    """The position in a tensor of `shape` that element `at` of `tensor[indices]` stands for."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in given.values()):
        raise UnsupportedError("the shape of a selection by mask depends on data")
    rank = max(index.rank for index in given.values())
    # The indices' own axes take the place of the indexed ones if those are adjacent, and else come first.
    start = min(given) if max(given) - min(given) < len(given) else 0
    chosen, others = at[start : start + rank], iter((*at[:start], *at[start + rank :]))

    def position(axis: int) -> Dim:
        value: Scalar = read(given[axis], chosen, given[axis].dtype)
        return lookup(where(value < 0, value + shape[axis], value), shape[axis])

    return [position(axis) if axis in given else next(others) for axis in range(len(shape))]


@lowers("index.Tensor")
def index(out: Value, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return pointwise(out.shape, lambda at: x.checked(indexed_position(x.shape, indices, at)))
