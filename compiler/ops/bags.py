"""Embedding bags."""

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import lookup, where
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, compute_dtype, full
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.scatter import Destinations
from vkdelegate.compiler.ops.sorting import search
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import upper

_SUM, _MEAN, _MAX = range(3)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    out: Value,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _scales_gradient: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    includes_last_offset: bool,
    padding_id: int,
) -> list[Tensor]:
    """Only the first result: the others serve the backward pass."""
    (bags, width), dtype = out.shape, compute_dtype(out.dtype)
    if ids.numel == 0:
        return [full(out.shape, 0, dtype)]

    # Only here does PyTorch leave out the ids after the last offset, and even then a mean counts them.
    stops_at_last_offset = includes_last_offset and mode != _MAX and padding_id < 0 and dtype != "float64"

    def has_begun(at: At, bag: Scalar) -> Scalar:
        return (bag < bags) & (offsets[lookup(bag, bags, faults=False),] <= at[0])

    def row(at: At) -> Scalar:
        value = cast(table.checked((lookup(ids[at[1],], table.shape[0]), at[2])), dtype)
        value = value * cast(weights[at[1],], dtype) if weights else value
        return where(offsets[bags,] > at[1], value, 0) if stops_at_last_offset else value

    def element(at: At) -> Scalar:
        value = folded[(0, *at)]
        value = value / cast(counts[0, at[0], 0], dtype) if mode == _MEAN else value
        return where(destinations.is_written((0, *at)), value, 0)

    bag_of = search(ids.shape, lambda _: 0, upper(bags), has_begun)
    # Padding goes to an extra bag.
    keys = pointwise((1, ids.numel), lambda at: where(op("eq", ids[at[1:]], padding_id), bags, bag_of[at[1:]]))
    destinations = Destinations(keys, bags + 1, width)
    folded = destinations.fold("max" if mode == _MAX else "add", pointwise((1, ids.numel, width), row))
    counts = destinations.fold("add", full((1, ids.numel, 1), 1, "int32"))
    return [pointwise(out.shape, element)]
