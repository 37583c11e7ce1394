"""What a model asserts about its data."""

from vkdelegate.compiler.ir.primitives import Check, Field, Tensor
from vkdelegate.compiler.ir.scalar import cast, require
from vkdelegate.compiler.ops.common import reshape
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value


@lowers("_assert_async.msg")
def assertion(out: Value, holds: Tensor, message: str) -> Tensor:
    checked = require(cast(reshape(holds, ())[()], "bool"), f"a check in the model failed: {message}")
    return Check((), checked.dtype, (Field((), checked),))
