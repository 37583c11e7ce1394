"""Tensors that depend on no other."""

from vkdelegate.compiler.ir.expressions import Number, Tensor, cast
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import Input, compute_dtype, full
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.dtypes import FLOATS
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Expr, bounds


@lowers("full", "full_like", "fill.Scalar", takes_items=True)
def filled(out: Value, _shape: object, value: Input, *_: object) -> Tensor:
    return full(out.shape, value, out.dtype)


@lowers("scalar_tensor", takes_items=True)
def scalar_tensor(out: Value, value: Input, *_: object) -> Tensor:
    return full((), value, out.dtype)


@lowers("empty.memory_format", "empty_strided", "empty_permuted", "dim_order_ops::_empty_dim_order")
def empty(out: Value, *_: object) -> Tensor:
    return full(out.shape, 0, out.dtype)


@lowers("arange.start_step")
def arange(out: Value, start: Number | Expr, _end: object, step: Number | Expr, *_: object) -> Tensor:
    dtype = compute_dtype(out.dtype)
    if dtype not in FLOATS and not isinstance(start, float) and not isinstance(step, float):
        first, stride = start, step
        if all(abs(bound) < 1 << 31 for end in (first, first + out.shape[0] * stride) for bound in bounds(end)):
            return pointwise(out.shape, lambda at: cast(first + at[0] * stride, dtype))
    return pointwise(out.shape, lambda at: cast(at[0], dtype) * cast(step, dtype) + cast(start, dtype))


@lowers("native_dropout")
def dropout(out: Value, x: Tensor, probability: float, is_training: bool | None) -> list[Tensor]:
    if probability and is_training is not False:
        raise UnsupportedError("it draws random numbers; call eval() on the model")
    return [x, full(x.shape, True, "bool")]
