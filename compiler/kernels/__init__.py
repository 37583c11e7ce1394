"""Kernel families. Each module ranks the legal variants of its templates and fills in the one that is chosen."""

from vkdelegate.compiler.ir import primitives as ir
from vkdelegate.compiler.kernels import (
    attention,
    attention_vector,
    custom,
    depthwise,
    matmul,
    matvec,
    norm,
    pointwise,
    reduce,
    scan,
    transpose,
)
from vkdelegate.compiler.kernels.family import Family
from vkdelegate.compiler.passes.fusion import Kernel

_FAMILIES: dict[type[ir.Tensor], Family] = {
    ir.Pointwise: pointwise,
    ir.Scatter: pointwise,
    ir.Reduce: reduce,
    ir.Scan: scan,
    ir.Norm: norm,
    ir.Matmul: matmul,
    ir.Matvec: matvec,
    ir.Depthwise: depthwise,
    ir.VectorAttention: attention_vector,
    ir.Attention: attention,
    ir.Custom: custom,
}


def family_of(kernel: Kernel) -> Family:
    if kernel.turned_axes:
        return transpose
    return next(family for primitive, family in _FAMILIES.items() if isinstance(kernel.root.tensor, primitive))
