"""What a model asserts about its data."""

from vkdelegate.compiler.ir.expressions import Field, Purpose, Tensor, cast
from vkdelegate.compiler.ir.operations import require
from vkdelegate.compiler.ir.primitives import for_purpose
from vkdelegate.compiler.ops.common import reshape
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value


@lowers("_assert_async.msg")
def assertion(out: Value, holds: Tensor, message: str) -> Tensor:
    checked = require(cast(reshape(holds, ())[()], "bool"), f"a check in the model failed: {message}")
    return for_purpose(Purpose.CHECK, Field((), checked))
