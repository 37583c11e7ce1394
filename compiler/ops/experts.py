"""The grouped product of a mixture of experts: each run of rows is multiplied by a matrix of its own."""

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast
from vkdelegate.compiler.ir.operations import lookup, where
from vkdelegate.compiler.ir.primitives import Threshold, either, pointwise
from vkdelegate.compiler.ops.common import At, aligned_rows, convert, move_axis, reduce_field, reshape
from vkdelegate.compiler.ops.linear import multiply
from vkdelegate.compiler.ops.reductions import scan_rows
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, minimum, upper

_TILE_ROWS = 64
_FEW_ROWS_PER_GROUP = 2


def _owners(ends: Tensor, count: Dim) -> Tensor:
    """The group of each of `count` positions, given where each group ends."""
    return reduce_field("add", (count,), ends.shape, lambda at, step: cast(ends[step] <= at[0], "int32"))


def _start(ends: Tensor, group: Dim) -> Scalar:
    return where(cast(group, "int32") > 0, _element(ends, cast(group, "int32") - 1), 0)


def _element(vector: Tensor, position: Scalar) -> Scalar:
    return vector[lookup(position, vector.shape[0], faults=False),]


def _chosen(matrices: Tensor, groups: Tensor) -> Tensor:
    def element(at: At) -> Scalar:
        return matrices[(lookup(groups[at[:1]], matrices.shape[0], faults=False), *at[1:])]

    return pointwise((*groups.shape, *matrices.shape[1:]), element)


def _in_tiles(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each group is padded to whole tiles, so that a tile has one matrix and the products are one batch."""
    (rows, depth), (groups, columns, _) = x.shape, matrices.shape
    tiles = minimum(rows, rows // _TILE_ROWS + groups)
    sizes = pointwise((groups,), lambda at: ends[at] - _start(ends, at[0]))
    tile_ends = scan_rows("add", pointwise((groups,), lambda at: (sizes[at] + _TILE_ROWS - 1) / _TILE_ROWS))
    shifts = pointwise((groups,), lambda at: _start(tile_ends, at[0]) * _TILE_ROWS - _start(ends, at[0]))
    of_tile, of_row = _owners(tile_ends, tiles), _owners(ends, rows)

    def gathered(at: At) -> Scalar:
        row = -_element(shifts, of_tile[at[:1]]) + (at[0] * _TILE_ROWS + at[1])
        return x[lookup(row, rows, faults=False), at[2]]

    products = multiply(aligned_rows(pointwise((tiles, _TILE_ROWS, depth), gathered)), _chosen(matrices, of_tile))
    flat = reshape(products, (tiles * _TILE_ROWS, columns))
    places = pointwise((rows,), lambda at: _element(shifts, of_row[at]) + at[0])
    return pointwise((rows, columns), lambda at: flat[lookup(places[at[:1]], flat.shape[0], faults=False), at[1]])


@lowers("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_product(
    out: Value, x: Tensor, weights: Tensor, offsets: Tensor | None, bias: Tensor | None = None, *_: object
) -> Tensor:
    """[rows, k] times [groups, k, n], where group `g` ends at row `offsets[g]`. Rows after the last give zeros."""
    if (x.rank, weights.rank) != (2, 3) or offsets is None or bias is not None:
        raise UnsupportedError("only rows times a stack of matrices, with offsets and no bias, is supported")
    ends, matrices, rows = convert(offsets, "int32"), aligned_rows(move_axis(weights, 1, 2)), x.shape[0]
    vectors = aligned_rows(x)
    by_row = multiply(reshape(vectors, (rows, 1, vectors.shape[1])), _chosen(matrices, _owners(ends, rows)))
    few_rows = Threshold(rows, _FEW_ROWS_PER_GROUP * upper(weights.shape[0]))
    result = either(few_rows, reshape(by_row, out.shape), _in_tiles(x, matrices, ends))
    return pointwise(out.shape, lambda at: where(ends[ends.shape[0] - 1,] > at[0], result[at], 0))
