"""Which families compete for a kernel."""

from vkdelegate.compiler.ir import primitives
from vkdelegate.compiler.ir.expressions import Tensor
from vkdelegate.compiler.kernels import (
    attention,
    attention_vector,
    custom,
    depthwise,
    matmul,
    matmul_register,
    matvec,
    norm,
    pointwise,
    reduce,
    scan,
    transpose,
)
from vkdelegate.compiler.kernels.family import Costs, Family, Job

_BY_PRIMITIVE: dict[type[Tensor], tuple[Family, ...]] = {
    primitives.Pointwise: (pointwise, transpose),
    primitives.Scatter: (pointwise,),
    primitives.Reduce: (reduce,),
    primitives.Scan: (scan,),
    primitives.Norm: (norm,),
    primitives.Matmul: (matmul, matmul_register, matvec),
    primitives.Depthwise: (depthwise,),
    primitives.Attention: (attention, attention_vector),
    primitives.Custom: (custom,),
}
FAMILIES = {template: family for group in _BY_PRIMITIVE.values() for family in group for template in family.TEMPLATES}


def candidates(job: Job) -> Costs:
    """The cheapest first."""
    families = _BY_PRIMITIVE[type(job.kernel.primitive)]
    offers = (offer for family in families for offer in family.candidates(job).items())
    return dict(sorted(offers, key=lambda offer: offer[1]))
