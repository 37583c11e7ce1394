"""Reshapes attention for a few queries, which would otherwise leave most of a device idle."""

import math
from dataclasses import replace
from functools import reduce

from vkdelegate.compiler.ir.expressions import Field, Purpose, Scalar, Tensor, op, tensors_read
from vkdelegate.compiler.ir.limits import ROW_ALIGNMENT
from vkdelegate.compiler.ir.operations import where
from vkdelegate.compiler.ir.primitives import Attention, Pointwise, Scatter, pointwise, seen_through, topological_order
from vkdelegate.compiler.ops.common import At
from vkdelegate.serialization.symbolic import upper

FEW_QUERIES = 16
_UNSPLIT_KEYS = 1024
_KEYS_PER_SPLIT = 256
_MAX_SPLITS = 8


def has_many_keys(attention: Attention) -> bool:
    return upper(attention.keys.shape[2]) > _UNSPLIT_KEYS


def reads_a_cache(attention: Attention) -> bool:
    rows = topological_order(tensors_read([attention.keys]), skip=lambda t: not isinstance(t, Pointwise | Scatter))
    return any(isinstance(tensor, Scatter) for tensor in rows)


def with_query_inside(attention: Attention) -> Attention:
    """A workgroup reads a single query just once, so whatever computes it need not be stored."""
    load = seen_through(attention.queries)
    if load is None or not isinstance(rows := load.tensor, Pointwise) or rows.purpose is not Purpose.ROWS:
        return attention
    return replace(attention, queries=Field(attention.queries.shape, rows.values.at(load.index, load.mask)))


def with_split_keys(attention: Attention) -> Tensor:
    """Several workgroups share each query's keys, and a pointwise joins their results."""
    batch, queries, heads, _ = attention.shape
    splits, size = min(upper(attention.keys.shape[2]) // _KEYS_PER_SPLIT, _MAX_SPLITS), attention.values.shape[3]
    shape, scoring = (batch, queries * splits, heads, size + ROW_ALIGNMENT), attention.scoring
    parts = replace(
        attention, shape=shape, splits=splits, sinks=None, scoring=replace(scoring, hidden_row_is_nan=False)
    )

    def joined(at: At) -> Scalar:
        image, query, head, column = at
        rows = [query * splits + split for split in range(splits)]
        logarithms = [parts[image, row, head, size] for row in rows]
        logarithms += [attention.sinks.at((head,))] if attention.sinks else []
        largest = reduce(lambda a, b: op("max", a, b), logarithms)
        weights = [op("exp", logarithm - largest) for logarithm in logarithms]
        total = reduce(Scalar.__add__, (weight * parts[image, row, head, column] for row, weight in zip(rows, weights)))
        if_hidden = math.nan if scoring.hidden_row_is_nan else 0
        return where(op("eq", largest, -math.inf), if_hidden, total / reduce(Scalar.__add__, weights))

    return pointwise(attention.shape, joined)
