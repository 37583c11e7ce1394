"""Kernel families. Each module ranks the legal variants of its template and fills in the one that is chosen."""

from vkdelegate.compiler import ir
from vkdelegate.compiler.kernels import attention, depthwise, matmul, norm, pointwise, reduce, scan
from vkdelegate.compiler.kernels.family import Family

_FAMILIES: dict[type[ir.Tensor], Family] = {
    ir.Pointwise: pointwise,
    ir.Reduce: reduce,
    ir.Scan: scan,
    ir.Norm: norm,
    ir.Matmul: matmul,
    ir.Depthwise: depthwise,
    ir.Attention: attention,
}


def family_of(tensor: ir.Tensor) -> Family:
    return next(family for primitive, family in _FAMILIES.items() if isinstance(tensor, primitive))
