"""A stable sort made of reductions and gathers: short blocks are ranked by counting, and then merged in pairs."""

from collections.abc import Callable

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import lookup, select, where
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, move_axis, reduce_field, reshape
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape, maximum, minimum, product, upper

Precedes = Callable[[Scalar, Scalar], Scalar]

_BLOCK = 128
_CHEAP_COMPARISONS = 1 << 22


def ascending(a: Scalar, b: Scalar) -> Scalar:
    """NaN is the largest value."""
    return (a < b) | (op("isnan", b) & ~op("isnan", a))


def descending(a: Scalar, b: Scalar) -> Scalar:
    return ascending(b, a)


def pick(x: Tensor, row: Dim, position: Scalar) -> Scalar:
    """`x[row, position]`, with the position clamped."""
    return x[row, lookup(position, x.shape[1], faults=False)]


def search(shape: Shape, start: Callable[[At], Dim], span: int, holds: Callable[[At, Scalar], Scalar]) -> Tensor:
    """The last integer in `start..start + span` for which `holds`, which must turn from true to false only once."""

    def advance(found: Tensor, step: int) -> Tensor:
        return pointwise(shape, lambda at: where(holds(at, found[at] + step), found[at] + step, found[at]))

    found = pointwise(shape, lambda at: cast(start(at), "int32"))
    for bit in reversed(range(span.bit_length())):
        found = advance(found, 1 << bit)
    return found


def _sort_blocks(keys: Tensor, block: int, precedes: Precedes) -> Tensor:
    length = keys.shape[1]

    def neighbour(at: At, step: At) -> Dim:
        return at[1] // block * block + step[0]

    def comes_first(at: At, step: At) -> Scalar:
        other, own = keys[at[0], neighbour(at, step)], keys[at]
        is_first = select([at[1] - 1 - neighbour(at, step)], ~precedes(own, other), precedes(other, own))
        return select([length - 1 - neighbour(at, step)], cast(is_first, "int32"), 0)

    def holder(at: At, step: At) -> Scalar:
        source = neighbour(at, step)
        is_here = op("eq", ranks[at[0], source], at[1] % block)
        return select([length - 1 - source], where(is_here, cast(source, "int32"), 0), 0)

    ranks = reduce_field("add", keys.shape, (minimum(block, length),), comes_first)
    return reduce_field("add", keys.shape, (minimum(block, length),), holder)


def _merge(keys: Tensor, run: int, precedes: Precedes) -> Tensor:
    """For each place, the position to take when sorted runs of this length merge in pairs."""

    def layout(at: At) -> tuple[Dim, Dim, Dim]:
        """Where the pair starts, how many elements are placed before this one, and the second run's length."""
        start = at[1] // (2 * run) * (2 * run)
        return start, at[1] - start, minimum(maximum(keys.shape[1] - start - run, 0), run)

    def first_wins(at: At, in_first: Scalar, in_second: Scalar) -> Scalar:
        start = layout(at)[0]
        return ~precedes(pick(keys, at[0], in_second + (start + run)), pick(keys, at[0], in_first + start))

    def can_take(at: At, count: Scalar) -> Scalar:
        placed = layout(at)[1]
        return (count <= minimum(placed, run)) & first_wins(at, count - 1, -count + placed)

    def source(at: At) -> Scalar:
        (start, placed, second), count = layout(at), taken[at]
        rest = -count + placed
        is_first = (count < run) & ((rest >= second) | first_wins(at, count, rest))
        return where(is_first, count, rest + run) + start

    taken = search(keys.shape, lambda at: maximum(layout(at)[1] - layout(at)[2], 0), run, can_take)
    return pointwise(keys.shape, source)


def sort_rows(keys: Tensor, precedes: Precedes = ascending) -> tuple[Tensor, Tensor]:
    """The sorted rows of [rows, length], and the int32 positions that they came from."""

    def take(x: Tensor, positions: Tensor) -> Tensor:
        return pointwise(x.shape, lambda at: pick(x, at[0], positions[at]))

    length = upper(keys.shape[1])
    run = length if upper(keys.numel) * length <= _CHEAP_COMPARISONS else _BLOCK
    order = _sort_blocks(keys, run, precedes)
    keys = take(keys, order)
    while run < length:
        moves = _merge(keys, run, precedes)
        keys, order, run = take(keys, moves), take(order, moves), run * 2
    return keys, order


@lowers("sort")
def sort(out: Value, x: Tensor, dim: int, is_descending: bool) -> list[Tensor]:
    moved = move_axis(x, dim, -1) if x.rank else reshape(x, (1,))
    rows = reshape(moved, (product(moved.shape[:-1]), moved.shape[-1]))
    results = sort_rows(rows, descending if is_descending else ascending)
    return [move_axis(reshape(r, moved.shape), -1, dim) if x.rank else reshape(r, ()) for r in results]


@lowers("sort.stable")
def stable_sort(out: Value, x: Tensor, _stable: bool | None, dim: int, is_descending: bool) -> list[Tensor]:
    return sort(out, x, dim, is_descending)
