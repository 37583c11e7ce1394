"""The lowering of each operator. Importing a module registers its operators."""

from vkdelegate.compiler.ops import (  # noqa: F401
    assertions,
    attention,
    bags,
    control,
    convolution,
    creation,
    distances,
    elementwise,
    executorch_vulkan,
    experts,
    extras,
    fourier,
    gamma,
    indexing,
    integer,
    linear,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    regions,
    resampling,
    resizing,
    scatter,
    selecting,
    sorting,
    suppression,
    top_k,
    views,
)
from vkdelegate.compiler.ops.registry import LOWERINGS

__all__ = ["LOWERINGS"]
