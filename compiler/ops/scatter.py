"""Scatters, turned into gathers: each result finds its own updates. That needs no atomics, so it serves every
dtype and gives the same bits in each run."""

from collections.abc import Sequence
from typing import Any

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import after, identity, lookup, require, select, where
from vkdelegate.compiler.ir.positions import flatten, unflatten
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import (
    At,
    Input,
    compute_dtype,
    convert,
    expand,
    full,
    move_axis,
    permute,
    read,
    reduce_field,
    reshape,
)
from vkdelegate.compiler.ops.elementwise import divide
from vkdelegate.compiler.ops.indexing import at_least_1d, broadcast_shape, checked_position, first_indexed_axis
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.selecting import is_mask, running_counts, true_positions
from vkdelegate.compiler.ops.sorting import pick, search, sort_rows
from vkdelegate.serialization.dtypes import FLOATS
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.plan import INDEX_FAULT
from vkdelegate.serialization.symbolic import Dim, minimum, product, upper

_FEW_UPDATES = 64
_CHEAP_COMPARISONS = 1 << 24
_OPERATIONS = {
    "sum": "add",
    "mean": "add",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
    "add": "add",
    "multiply": "mul",
}


class Destinations:
    """Where updates go: `keys[row, update]` is a place below `places` in the same row."""

    def __init__(self, keys: Tensor, places: Dim, width: Dim = 1) -> None:
        self._keys, self._updates = keys, keys.shape[1]
        self._shape = (keys.shape[0], places)
        comparisons = upper(keys.numel * places * width)
        self._is_direct = upper(self._updates) <= _FEW_UPDATES or comparisons <= _CHEAP_COMPARISONS
        if self._is_direct:
            self.last = reduce_field(
                "max", self._shape, (self._updates,), lambda at, u: where(self._hits(at, u), cast(u[0], "int32"), -1)
            )
            return
        self._sorted, self._order = sort_rows(keys)

        def is_covered(at: At, count: Scalar) -> Scalar:
            return (count <= self._updates) & (pick(self._sorted, at[0], count - 1) <= at[1])

        def last(at: At) -> Scalar:
            final = self._ends[at] - 1
            return where(op("eq", pick(self._sorted, at[0], final), at[1]), pick(self._order, at[0], final), -1)

        self._ends = search(self._shape, lambda _: 0, upper(self._updates), is_covered)
        self.last = pointwise(self._shape, last)

    def _hits(self, at: At, update: At) -> Scalar:
        return op("eq", self._keys[at[0], update[0]], at[1])

    def _of_update(self, values: Tensor, at: At, update: Scalar) -> Scalar:
        return values[at[0], lookup(update, self._updates, faults=False), at[2]]

    def is_written(self, at: At) -> Scalar:
        return self.last[at[:2]] >= 0

    def fold(self, operation: str | None, values: Tensor) -> Tensor:
        """Combine [row, update, column] into [row, place, column], or keep the last. Unwritten places hold anything."""
        shape = (*self._shape, values.shape[2])
        if operation is None:
            return pointwise(shape, lambda at: self._of_update(values, at, self.last[at[:2]]))
        if self._is_direct:
            neutral = identity(operation, values.dtype)
            return reduce_field(
                operation,
                shape,
                (self._updates,),
                lambda at, u: where(self._hits(at, u), values[at[0], u[0], at[2]], neutral),
            )

        def widen(running: Tensor, distance: int) -> Tensor:
            def element(at: At) -> Scalar:
                earlier = (at[0], at[1] - distance)
                joined = op(operation, running[(*earlier, at[2])], running[at])
                is_same_place = op("eq", self._sorted[earlier], self._sorted[at[:2]])
                return select([earlier[1]], where(is_same_place, joined, running[at]), running[at])

            return pointwise(running.shape, element)

        running = pointwise(values.shape, lambda at: self._of_update(values, at, self._order[at[:2]]))
        for bit in range((upper(self._updates) - 1).bit_length()):
            running = widen(running, 1 << bit)
        return pointwise(shape, lambda at: self._of_update(running, at, self._ends[at[:2]] - 1))


def scatter_rows(
    base: Tensor, keys: Tensor, values: Tensor, reduction: str | None, includes_base: bool = True
) -> Tensor:
    """Update `base[row, keys[row, update], column]` with `values[row, update, column]`."""
    if keys.numel == 0:
        return base
    operation = reduction and _OPERATIONS[reduction]
    dtype = compute_dtype(base.dtype) if operation else base.dtype
    destinations = Destinations(keys, base.shape[1], base.shape[2] if operation else 1)
    folded = destinations.fold(operation, convert(values, dtype))
    counts = destinations.fold("add", full((*keys.shape, 1), 1, "int32"))

    def element(at: At) -> Scalar:
        old = cast(base[at], dtype)
        new = op(operation, old, folded[at]) if operation and includes_base else folded[at]
        if reduction == "mean":
            new = divide(new, cast(counts[at] + int(includes_base), dtype), None if dtype in FLOATS else "floor")
        return where(destinations.is_written(at), new, old)

    return pointwise(base.shape, element)


@lowers("scatter.src", "scatter.reduce", "scatter_reduce.two")
@lowers("scatter.value", "scatter.value_reduce", takes_items=True)
def scatter(
    out: Value,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Input,
    reduction: str | None = None,
    includes_base: bool = True,
) -> Tensor:
    if index.numel == 0:
        return x
    x, index = at_least_1d(x), at_least_1d(index)
    source = at_least_1d(source) if isinstance(source, Tensor) else source
    values = move_axis(pointwise(index.shape, lambda at: read(source, at, x.dtype)), dim, -1)
    base, index = move_axis(x, dim, -1), move_axis(index, dim, -1)
    (*others, updates), places = index.shape, base.shape[-1]
    keys = pointwise(index.shape, lambda at: cast(lookup(index[at], places), "int32"))
    # The index may cover only a corner of the other axes.
    corner = reshape(pointwise((*others, places), base.__getitem__), (product(others), places, 1))
    flat_keys, flat_values = reshape(keys, (product(others), updates)), reshape(values, (product(others), updates, 1))
    updated = reshape(
        convert(scatter_rows(corner, flat_keys, flat_values, reduction, includes_base), x.dtype), (*others, places)
    )
    whole = pointwise(
        base.shape, lambda at: select((size - 1 - i for i, size in zip(at, others)), updated[at], base[at])
    )
    return reshape(move_axis(whole, -1, dim), out.shape)


@lowers("scatter_add")
def scatter_add(out: Value, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(out, x, dim, index, source, "sum")


@lowers("max_pool2d_with_indices_backward")
def max_pool_gradient(out: Value, gradient: Tensor, *rest: Any) -> Tensor:
    """The one backward operator here, because ExecuTorch's CPU kernel adds to memory that it has not cleared."""
    planes, indices = out.shape[:-2], rest[-1]
    zeros = full((*planes, product(out.shape[-2:])), 0, out.dtype)
    flat = (*planes, product(gradient.shape[-2:]))
    return reshape(scatter(out, zeros, -1, reshape(indices, flat), reshape(gradient, flat), "sum"), out.shape)


def _selection_ranks(mask: Tensor) -> Tensor:
    """For each true element, how many come before it; 0 for the others."""
    counts = reshape(running_counts(mask), mask.shape)
    return pointwise(mask.shape, lambda at: where(mask[at], counts[at] - 1, 0))


def _source_place(is_selected: Scalar, rank: Scalar, available: Dim) -> Dim:
    """Only a selected element needs a value, so with none selected there may be none."""
    exists = require(~cast(is_selected, "bool") | (rank < available), INDEX_FAULT)
    return lookup(after(exists, rank), available or 1, faults=False)


@lowers("masked_scatter")
def masked_scatter(out: Value, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask, flat = expand(mask, out.shape), reshape(source, (source.numel,))
    ranks = _selection_ranks(mask)
    return pointwise(
        out.shape,
        lambda at: where(
            mask[at], flat.checked([_source_place(mask[at], ranks[at], flat.numel)]), read(x, at, x.dtype)
        ),
    )


def _put_by_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulates: bool) -> Tensor:
    end = axis + mask.rank
    selection_axis = values.rank - (x.rank - end) - 1
    selected = values.shape[selection_axis] if selection_axis >= 0 else 1

    def element(at: At) -> Scalar:
        number = 0 if selected == 1 else _source_place(mask[at[axis:end]], ranks[at[axis:end]], selected)
        value = read(values, (*at[:axis], number, *at[end:]), x.dtype)
        return where(mask[at[axis:end]], x[at] + value if accumulates else value, x[at])

    ranks = _selection_ranks(mask)
    return pointwise(x.shape, element)


def _expand_masks(indices: Sequence[Tensor | None]) -> tuple[dict[int, Tensor], Scalar | None]:
    """The integer index of each indexed axis, and how much of their last axis is real if masks decide that."""
    masks = [index for index in indices if index is not None and is_mask(index)]
    known = broadcast_shape([index for index in indices if index is not None and not is_mask(index)])[-1:]
    is_open = known in ((), (1,))
    length = max((upper(mask.numel) for mask in masks), default=1) if is_open else known[0]
    by_axis: list[Tensor | None] = []
    counts = []
    for index in indices:
        if index is not None and is_mask(index):
            coordinates, count = true_positions(index, length)
            by_axis += coordinates
            counts.append(count)
        else:
            by_axis.append(index)
    real = None
    for count in counts:
        real = count if real is None else where(op("eq", real, 1), count, real)
    if real is not None and not is_open:
        real = where(op("eq", real, 1), length, real)
    return {axis: index for axis, index in enumerate(by_axis) if index is not None}, real


@lowers("index_put", "_unsafe_index_put")
def index_put(out: Value, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulates: bool) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if len(given) == 1 and all(map(is_mask, given.values())):
        return _put_by_mask(x, *given.popitem(), values, accumulates)

    given, real = _expand_masks(indices)
    others = [axis for axis in range(x.rank) if axis not in given]
    chosen, start = broadcast_shape(given.values()), first_indexed_axis(given)
    places, columns = [x.shape[axis] for axis in given], [x.shape[axis] for axis in others]

    def key(at: At) -> Scalar:
        position = [checked_position(index, unflatten(at[1], chosen), x.shape[axis]) for axis, index in given.items()]
        place = cast(flatten(position, places), "int32")
        # No element has this key, so updates past the end of a mask's selection are dropped.
        return place if real is None else where(real > unflatten(at[1], chosen)[-1], place, product(places))

    def value(at: At) -> Scalar:
        column = unflatten(at[2], columns)
        index = (*column[:start], *unflatten(at[1], chosen), *column[start:])[-values.rank :]
        return cast(values[[minimum(i, size - 1) for i, size in zip(index, values.shape)]], x.dtype)

    order = [*given, *others]
    updated = scatter_rows(
        reshape(permute(x, order), (1, product(places), product(columns))),
        pointwise((1, product(chosen)), key),
        pointwise((1, product(chosen), product(columns)), value),
        "sum" if accumulates else None,
    )
    return permute(reshape(updated, (*places, *columns)), [order.index(axis) for axis in range(x.rank)])
