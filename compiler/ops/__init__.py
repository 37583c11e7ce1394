"""The lowering of each operator. Importing a module registers its operators."""

from vkdelegate.compiler.ops import (  # noqa: F401
    attention,
    convolution,
    creation,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    reductions,
    views,
)
from vkdelegate.compiler.ops.registry import LOWERINGS

__all__ = ["LOWERINGS"]
