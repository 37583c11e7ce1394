"""Operators that only move elements. They become index expressions, and cost nothing once inlined."""

from collections.abc import Sequence
from itertools import accumulate

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast
from vkdelegate.compiler.ir.operations import lookup, select
from vkdelegate.compiler.ir.positions import simplify_mask, unflatten, within
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops import common
from vkdelegate.compiler.ops.common import At, Input, padded, read, replaced
from vkdelegate.compiler.ops.measures import measure
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, lower, maximum, minimum, symbols_in, total, upper

# A wider concatenation becomes a tree, whose branches can be stored if the device is short of bindings.
_MAX_PIECES = 4


def views(*names: str) -> tuple[str, ...]:
    """ExecuTorch's edge dialect calls each view `<name>_copy`."""
    return (*names, *("{}_copy{}{}".format(*name.partition(".")) for name in names))


@lowers(*views("view", "alias", "detach", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims"))
@lowers("clone", "dim_order_ops::_clone_dim_order", "lift_fresh_copy")
def reshape(out: Value, x: Tensor, *_: object) -> Tensor:
    return common.reshape(x, out.shape)


@lowers(*views("view_as_real", "view_as_complex"))
def same_pairs(out: Value, x: Tensor) -> Tensor:
    return x


COMPLEX_VIEWS = {f"aten.{name}.default" for name in views("view_as_real", "view_as_complex")}


@lowers("_local_scalar_dense")
def item(out: Value, x: Tensor) -> list[Tensor]:
    number = common.convert(common.reshape(x, ()), out.dtype)
    return [number] if out.equals is None else [number, measure(out.equals, number[()])]


@lowers(*views("permute"))
def permute(out: Value, x: Tensor, order: Sequence[int]) -> Tensor:
    return common.permute(x, order)


@lowers(*views("expand"))
def expand(out: Value, x: Tensor, *_: object) -> Tensor:
    return common.expand(x, out.shape)


@lowers("repeat")
def repeat(out: Value, x: Tensor, *_: object) -> Tensor:
    return pointwise(out.shape, lambda at: x[[i % size for i, size in zip(at[len(at) - x.rank :], x.shape)]])


@lowers("flip")
def flip(out: Value, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {dim % max(x.rank, 1) for dim in dims}
    return pointwise(x.shape, lambda at: x[[x.shape[a] - 1 - i if a in flipped else i for a, i in enumerate(at)]])


def _from_start(index: Dim, size: Dim) -> Dim:
    if lower(index) < 0 <= upper(index):
        return index + size * minimum(maximum(-index, 0), 1)
    return index + size if upper(index) < 0 else index


def slice_start(start: Dim | None, size: Dim) -> Dim:
    return minimum(maximum(_from_start(start or 0, size), 0), size)


@lowers(*views("slice.Tensor"))
def slice_(out: Value, x: Tensor, dim: int, start: Dim | None, _end: object, step: Dim) -> Tensor:
    dim %= x.rank
    first = slice_start(start, x.shape[dim])
    return pointwise(out.shape, lambda at: x[replaced(at, dim, first + at[dim] * step)])


@lowers(*views("select.int"))
def select_(out: Value, x: Tensor, dim: int, index: Dim) -> Tensor:
    dim %= x.rank
    if x.shape[dim] == 0:
        raise UnsupportedError("it selects from an empty axis")
    place = _from_start(index, x.shape[dim])
    if any(symbol.low < 1 for symbol in symbols_in(index, x.shape[dim])) and simplify_mask(within(place, x.shape[dim])):
        # No guard of the trace covers a number from data.
        place = lookup(cast(place, "int32"), x.shape[dim])
        return pointwise(out.shape, lambda at: x.checked((*at[:dim], place, *at[dim:])))
    return pointwise(out.shape, lambda at: x[(*at[:dim], place, *at[dim:])])


@lowers(*views("split_with_sizes"))
def split(out: Value, x: Tensor, sizes: Sequence[Dim], dim: int) -> list[Tensor]:
    dim %= x.rank

    def piece(start: Dim, size: Dim) -> Tensor:
        return pointwise(replaced(x.shape, dim, size), lambda at: x[replaced(at, dim, start + at[dim])])

    return list(map(piece, accumulate(sizes, initial=0), sizes))


@lowers(*views("diagonal"))
def diagonal(out: Value, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    def element(at: At) -> Scalar:
        fixed = {dim1 % x.rank: at[-1] + max(-offset, 0), dim2 % x.rank: at[-1] + max(offset, 0)}
        others = iter(at)
        return x[[fixed[axis] if axis in fixed else next(others) for axis in range(x.rank)]]

    return pointwise(out.shape, element)


@lowers(*views("as_strided"))
def as_strided(out: Value, x: Tensor, _size: object, strides: Sequence[Dim], offset: Dim | None) -> Tensor:
    if upper(total((size - 1) * stride for size, stride in zip(out.shape, strides)) + (offset or 0) - x.numel) >= 0:
        raise UnsupportedError("it reads storage outside its input")
    return pointwise(
        out.shape, lambda at: x[unflatten(total(i * stride for i, stride in zip(at, strides)) + (offset or 0), x.shape)]
    )


@lowers("slice_scatter")
def slice_scatter(
    out: Value, x: Tensor, source: Tensor, dim: int, start: Dim | None, _end: object, step: Dim
) -> Tensor:
    dim %= x.rank

    def element(at: At) -> Scalar:
        distance = at[dim] - slice_start(start, x.shape[dim])
        conditions = (*within(distance // step, source.shape[dim]), -(distance % step))
        return select(conditions, cast(source[replaced(at, dim, distance // step)], x.dtype), x[at])

    return pointwise(x.shape, element)


@lowers("select_scatter")
def select_scatter(out: Value, x: Tensor, source: Tensor, dim: int, index: Dim) -> Tensor:
    dim %= x.rank
    piece = common.reshape(source, replaced(x.shape, dim, 1))
    return slice_scatter(out, x, piece, dim, index, None, 1)


def joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    if len(pieces) > _MAX_PIECES:
        return joined([joined(pieces[at : at + _MAX_PIECES], dim) for at in range(0, len(pieces), _MAX_PIECES)], dim)
    starts = list(accumulate((piece.shape[dim] for piece in pieces), initial=0))

    def element(at: At) -> Scalar:
        value = cast(0, pieces[0].dtype)
        for piece, start in zip(pieces, starts):
            value = select(within(at[dim] - start, piece.shape[dim]), piece[replaced(at, dim, at[dim] - start)], value)
        return value

    return pointwise(replaced(pieces[0].shape, dim, starts[-1]), element)


@lowers("cat")
def concatenate(out: Value, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return joined([common.convert(x, out.dtype) for x in tensors if x.numel != 0], dim % len(out.shape))


def _unpadded(at: At, padding: Sequence[Dim]) -> At:
    """PyTorch lists padding from the last axis backwards."""
    before = [0] * (len(at) - len(padding) // 2) + list(padding[::2])[::-1]
    return tuple(i - amount for i, amount in zip(at, before))


@lowers("constant_pad_nd", takes_items=True)
def constant_pad(out: Value, x: Tensor, padding: Sequence[Dim], value: Input) -> Tensor:
    return pointwise(out.shape, lambda at: padded(x, _unpadded(at, padding), read(value, (), x.dtype)))


@lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(out: Value, x: Tensor, padding: Sequence[Dim]) -> Tensor:
    return pointwise(
        out.shape, lambda at: x[[minimum(maximum(i, 0), size - 1) for i, size in zip(_unpadded(at, padding), x.shape)]]
    )


@lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(out: Value, x: Tensor, padding: Sequence[Dim]) -> Tensor:
    def reflected(index: Dim, size: Dim) -> Dim:
        index = maximum(index, -index)
        return minimum(index, 2 * (size - 1) - index)

    return pointwise(out.shape, lambda at: x[list(map(reflected, _unpadded(at, padding), x.shape))])
