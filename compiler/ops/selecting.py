"""Selections whose size depends on data: by a mask, by counts, and of distinct values."""

from collections.abc import Sequence
from functools import reduce

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import after, lookup, require, select, where
from vkdelegate.compiler.ir.positions import unflatten
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, convert, expand, reduce_field, reshape
from vkdelegate.compiler.ops.indexing import broadcast_shape, first_indexed_axis, gathered
from vkdelegate.compiler.ops.measures import measure
from vkdelegate.compiler.ops.reductions import scan_rows
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.sorting import pick, search, sort_rows
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, static, upper

_WIDEST_SORTED_ROW = 32  # each column takes a sort


def is_mask(index: Tensor) -> bool:
    return index.dtype in ("bool", "uint8")


def running_counts(mask: Tensor) -> Tensor:
    """[1, elements]: how many are true up to each."""
    return scan_rows("add", reshape(convert(convert(mask, "bool"), "int32"), (1, mask.numel)))


def true_positions(mask: Tensor, length: Dim) -> tuple[list[Tensor], Scalar]:
    """The coordinates of the first `length` true elements, and how many are true. The last is repeated."""
    counts = running_counts(mask)
    count = select([mask.numel - 1], counts[0, mask.numel - 1], 0)

    def is_passed(at: At, place: Scalar) -> Scalar:
        return (place < mask.numel) & (pick(counts, 0, place - 1) <= op("min", count - 1, at[0]))

    def coordinate(axis: int) -> Tensor:
        return pointwise(
            (length,), lambda at: cast(unflatten(lookup(flat[at], mask.numel, False), mask.shape)[axis], "int32")
        )

    flat = search((length,), lambda _: 0, upper(mask.numel), is_passed)
    return list(map(coordinate, range(mask.rank))), count


def _side_by_side(columns: Sequence[Tensor], out: Value) -> Tensor:
    def element(at: At) -> Scalar:
        value: Scalar = cast(0, "int32")
        for number, column in enumerate(columns):
            value = select([at[1] - number], column[at[0],], value)
        return value

    return pointwise(out.shape, element)


@lowers("nonzero")
def nonzero(out: Value, x: Tensor) -> list[Tensor]:
    coordinates, count = true_positions(x, out.shape[0])
    return [_side_by_side(coordinates, out), measure(out.shape[0], count)]


@lowers("nonzero_static")
def nonzero_static(out: Value, x: Tensor, size: Dim, fill: int) -> Tensor:
    coordinates, count = true_positions(x, size)
    found = convert(_side_by_side(coordinates, out), out.dtype)
    return pointwise(out.shape, lambda at: where(count > at[0], found[at], fill))


@lowers("masked_select")
def masked_select(out: Value, x: Tensor, mask: Tensor) -> list[Tensor]:
    shape = broadcast_shape([x, mask])
    coordinates, count = true_positions(expand(mask, shape), out.shape[0])
    picked = gathered(expand(x, shape), dict(enumerate(coordinates)), out.shape) if shape else expand(x, out.shape)
    return [picked, measure(out.shape[0], count)]


@lowers("repeat_interleave.Tensor")
def repeat_interleave(out: Value, repeats: Tensor, output_size: Dim | None) -> list[Tensor]:
    """Each index, as often as `repeats` says."""
    count, length = repeats.numel, out.shape[0]

    def checked(at: At) -> Scalar:
        """One beyond the bound is too many already, and keeps the sum from overflowing."""
        times = repeats[at[1],]
        return after(require(times >= 0, "repeats can not be negative"), op("min", times, upper(length) + 1))

    ends = scan_rows("add", convert(pointwise((1, count), checked), "int64"))
    total = cast(op("min", select([count - 1], ends[0, count - 1], 0), upper(length) + 1), "int32")

    def has_begun(at: At, index: Scalar) -> Scalar:
        return (index < count) & (pick(ends, 0, index - 1) <= at[0])

    return [convert(search((length,), lambda _: 0, upper(count), has_begun), out.dtype), measure(length, total)]


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(out: Value, x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor]:
    given: dict[int, Tensor] = {}
    masks: dict[int, Tensor] = {}
    axis = 0
    for item in indices:
        if item is not None:
            (masks if is_mask(item) else given)[axis] = item
        axis += item.rank if item is not None and is_mask(item) else 1
    if not masks:
        return [gathered(x, given, out.shape)]
    if any(not mask.rank for mask in masks.values()):
        raise UnsupportedError("its mask has no axes")

    # A mask stands for the coordinates of its true elements, which lie along the last of the indices' axes.
    indexed = [*given, *(first + own for first, mask in masks.items() for own in range(mask.rank))]
    length = out.shape[first_indexed_axis(indexed) + max(len(broadcast_shape(given.values())), 1) - 1]
    measures = []
    for first, mask in masks.items():
        coordinates, count = true_positions(mask, length)
        given.update(enumerate(coordinates, first))
        measures.append(measure(length, count))
    return [gathered(x, given, out.shape), *measures]


def _sorted_order(rows: Tensor) -> Tensor:
    """[1, rows], by the first column, then by the second, and so on."""
    count, width = rows.shape
    if static(width, "the length of the rows to sort") > _WIDEST_SORTED_ROW:
        raise UnsupportedError(f"it sorts slices of more than {_WIDEST_SORTED_ROW} elements")

    def refined(order: Tensor, column: int) -> Tensor:
        keys = pointwise(order.shape, lambda at: rows[lookup(order[at], count, faults=False), column])
        moves = sort_rows(keys)[1]
        return pointwise(order.shape, lambda at: pick(order, 0, moves[at]))

    last = sort_rows(pointwise((1, count), lambda at: rows[at[1], width - 1]))[1]
    return reduce(refined, reversed(range(upper(width) - 1)), last)


@lowers("vkdelegate::unique_rows")
def unique_rows(out: Value, rows: Tensor, sorts: bool) -> list[Tensor]:
    (count, width), distinct = rows.shape, out.shape[0]
    order = _sorted_order(rows) if sorts else None
    ordered = pointwise(rows.shape, lambda at: rows[lookup(order[0, at[0]], count, False), at[1]]) if order else rows

    def differs(at: At) -> Scalar:
        return select([at[0] - 1], ~op("eq", ordered[at], ordered[at[0] - 1, at[1]]), True)

    is_first = reduce_field("max", (count,), (width,), lambda at, column: differs((*at, *column)))
    (starts,), found = true_positions(is_first, distinct)
    numbers, ranks = running_counts(is_first), order and sort_rows(order)[1]

    def occurrences(at: At) -> Scalar:
        return select([distinct - 2 - at[0]], starts[at[0] + 1,], count) - starts[at]

    return [
        pointwise(out.shape, lambda at: ordered[lookup(starts[at[0],], count, faults=False), at[1]]),
        pointwise((count,), lambda at: (pick(numbers, 0, ranks[0, at[0]]) if ranks else numbers[0, at[0]]) - 1),
        pointwise((distinct,), occurrences),
        measure(distinct, found),
    ]
