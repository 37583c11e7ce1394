"""Gives each primitive the form that suits a range of sizes. The thresholds of these choices divide the plans."""

from collections.abc import Iterator

from vkdelegate.compiler.ir.expressions import Tensor
from vkdelegate.compiler.ir.limits import FEW_ROWS
from vkdelegate.compiler.ir.primitives import Attention, Either, Matmul, Threshold, pointwise
from vkdelegate.compiler.ops.lowering import Lowered
from vkdelegate.compiler.passes.few_queries import (
    FEW_QUERIES,
    has_many_keys,
    reads_a_cache,
    with_query_inside,
    with_split_keys,
)
from vkdelegate.compiler.passes.few_rows import with_rms_norm_inside
from vkdelegate.compiler.passes.folded_norms import folding_threshold
from vkdelegate.compiler.passes.rebuilding import rebuilt
from vkdelegate.compiler.passes.sizes import SizeRange
from vkdelegate.serialization.target import Target


def thresholds(tensor: Tensor, target: Target) -> Iterator[Threshold]:
    """Every size at which a pass treats the tensor differently."""
    if isinstance(tensor, Either):
        yield tensor.threshold
    elif isinstance(tensor, Attention):
        queries = tensor.shape[1]
        if has_many_keys(tensor):
            yield Threshold(queries, FEW_QUERIES)
        if reads_a_cache(tensor):
            yield Threshold(queries, 1)
    elif with_rms_norm_inside(tensor):
        yield Threshold(tensor.shape[1], FEW_ROWS)
    elif threshold := folding_threshold(tensor, target):
        yield threshold


def specialized(lowered: Lowered, sizes: SizeRange) -> Lowered:
    def rule(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Either):
            return pointwise(tensor.shape, (tensor.small if sizes.is_within(tensor.threshold) else tensor.large).at)
        if isinstance(tensor, Matmul) and sizes.is_within(Threshold(tensor.shape[1], FEW_ROWS)):
            return with_rms_norm_inside(tensor) or tensor
        if isinstance(tensor, Attention):
            attention = with_query_inside(tensor) if tensor.shape[1] == 1 else tensor
            is_split = has_many_keys(attention) and sizes.is_within(Threshold(tensor.shape[1], FEW_QUERIES))
            return with_split_keys(attention) if is_split else attention
        return tensor

    return rebuilt(lowered, rule)
