"""Scatters that write only the changed part of a mutated buffer, instead of making a new one."""

from collections.abc import Callable, Sequence

from vkdelegate.compiler.ir.expressions import Purpose, Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import lookup, where
from vkdelegate.compiler.ir.positions import flatten, unflatten
from vkdelegate.compiler.ir.primitives import Scatter, Source, field, pointwise
from vkdelegate.compiler.ops.common import At, read, reduce_field, replaced, reshape
from vkdelegate.compiler.ops.indexing import broadcast_shape, checked_position, first_indexed_axis
from vkdelegate.compiler.ops.views import slice_start
from vkdelegate.serialization.symbolic import Dim, Shape, product, upper

_MAX_COMPARED_UPDATES = 4096


def scatter_into(state: Source, shape: Shape, value: Callable[[At], Scalar], place: Callable[[At], At]) -> Tensor:
    """For each position of `shape`, write `value` to the element `place` of the state."""
    values = field(shape, lambda at: cast(value(at), state.dtype))
    addresses = field(shape, lambda at: cast(flatten(place(at), state.shape), "int32"))
    return Scatter(state.shape, state.dtype, values, addresses, purpose=Purpose.UPDATE, state=state.value)


def _index_put(state: Source, indices: Sequence[Tensor | None], values: Tensor, accumulates: bool) -> Tensor | None:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    chosen, start = broadcast_shape(given.values()), first_indexed_axis(given)
    count, end = product(chosen), start + len(chosen)
    has_mask = any(index.dtype in ("bool", "uint8") for index in given.values())
    if accumulates or has_mask or not 0 < upper(count) <= _MAX_COMPARED_UPDATES:
        return None
    others = [size for axis, size in enumerate(state.shape) if axis not in given]

    def position(update: Sequence[Dim]) -> dict[int, Dim]:
        return {axis: checked_position(index, tuple(update), state.shape[axis]) for axis, index in given.items()}

    def key(at: At) -> Scalar:
        return cast(
            flatten(list(position(unflatten(at[0], chosen)).values()), [state.shape[a] for a in given]), "int32"
        )

    def value(at: At) -> Scalar:
        update = 0 if count == 1 else lookup(last[flatten(at[start:end], chosen),], count, faults=False)
        return read(values, (*at[:start], *unflatten(update, chosen), *at[end:]), state.dtype)

    def place(at: At) -> At:
        indexed, rest = position(at[start:end]), iter((*at[:start], *at[end:]))
        return tuple(indexed[axis] if axis in indexed else next(rest) for axis in range(state.rank))

    # Updates of one place all write the last one's value, so that their race has no loser.
    keys = pointwise((count,), key)
    last = reduce_field(
        "max", (count,), (count,), lambda a, b: where(op("eq", keys[a], keys[b]), cast(b[0], "int32"), 0)
    )
    return scatter_into(state, (*others[:start], *chosen, *others[start:]), value, place)


def _slice_scatter(
    state: Source, source: Tensor, dim: int, start: Dim | None, _end: object, step: Dim
) -> Tensor | None:
    dim %= state.rank
    first = slice_start(start, state.shape[dim])
    if source.numel == 0:
        return None
    return scatter_into(state, source.shape, source.__getitem__, lambda at: replaced(at, dim, first + at[dim] * step))


def _select_scatter(state: Source, source: Tensor, dim: int, index: Dim) -> Tensor | None:
    return _slice_scatter(state, reshape(source, replaced(state.shape, dim % state.rank, 1)), dim, index, None, 1)


# Each takes the operator's arguments, and gives None for those that it cannot serve in place.
IN_PLACE: dict[str, Callable[..., Tensor | None]] = {
    "aten.index_put.default": _index_put,
    "aten.slice_scatter.default": _slice_scatter,
    "aten.select_scatter.default": _select_scatter,
}
