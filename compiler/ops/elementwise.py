"""Operators that map elements to elements. Each is one expression."""

import math
from collections.abc import Callable
from functools import partial

from vkdelegate.compiler.ir.expressions import Const, Scalar, Tensor, cast, constant, op
from vkdelegate.compiler.ir.operations import where
from vkdelegate.compiler.ir.primitives import as_position, pointwise
from vkdelegate.compiler.ops.common import Input, compute_dtype, convert, expand, promote, read
from vkdelegate.compiler.ops.registry import Lowering, lowers
from vkdelegate.serialization.dtypes import FLOATS, ITEMSIZE
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import at_least, symbols_in

Formula = Callable[..., Scalar]
FORMULAS: set[Lowering] = set()


def formula(*names: str, operand_dtype: Callable[..., str] | None = None) -> Callable[[Formula], Formula]:
    """Register a function of elements. Operands arrive in the result's dtype, unless `operand_dtype` picks one."""

    def register(function: Formula) -> Formula:
        @lowers(*names, takes_items=True)
        def lowering(out: Value, *arguments: Input | str | None) -> Tensor:
            dtype = operand_dtype(*arguments) if operand_dtype else compute_dtype(out.dtype)
            return pointwise(
                out.shape,
                lambda at: function(*(x if x is None or isinstance(x, str) else read(x, at, dtype) for x in arguments)),
            )

        FORMULAS.add(lowering)
        return function

    return register


def _both(name: str) -> tuple[str, str]:
    return f"{name}.Tensor", f"{name}.Scalar"


def _is(value: Scalar, number: float) -> bool:
    return isinstance(value, Const) and value.value == number


def _at_most(a: Scalar, b: Scalar) -> Scalar:
    """Transformers masks nothing by `arange(n) >= 0`, which should cost nothing.

    A comparison of sizes stays, since it may be the check that their bounds rest on.
    """
    low, high = as_position(a), as_position(b)
    is_sure = low is not None and high is not None and not symbols_in(low, high) and at_least(high, low)
    return constant(True, "bool") if is_sure else a <= b


def _and(a: Scalar, b: Scalar) -> Scalar:
    always = constant(True, "bool")
    return b if a is always else a if b is always else a & b


for _name in (
    *("abs", "neg", "ceil", "floor", "trunc", "round", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    "sigmoid",
):
    formula(_name)(partial(op, _name))
for _name in ("or", "xor"):
    formula(*_both(f"bitwise_{_name}"), f"logical_{_name}")(partial(op, _name))
for _name in ("isnan", "isinf"):
    formula(_name, operand_dtype=promote)(partial(op, _name))

formula(*_both("bitwise_and"), "logical_and")(_and)
formula("bitwise_not", "logical_not")(partial(op, "not"))
formula("maximum")(partial(op, "max"))
formula("minimum")(partial(op, "min"))
formula(*_both("fmod"))(partial(op, "fmod"))
formula("reciprocal")(lambda x: 1 / x)
formula("log2")(lambda x: op("log", x) * math.log2(math.e))
formula("log10")(lambda x: op("log", x) * math.log10(math.e))
formula("sign")(lambda x: x if x.dtype == "bool" else cast(x > 0, x.dtype) - cast(x < 0, x.dtype))
formula("relu")(lambda x: op("max", x, 0))
formula("leaky_relu")(lambda x, slope: where(x > 0, x, x * slope))
formula("elu")(lambda x, alpha, scale, input_scale: where(x > 0, x, op("expm1", x * input_scale) * alpha) * scale)

formula(*_both("eq"), operand_dtype=promote)(partial(op, "eq"))
formula(*_both("ne"), operand_dtype=promote)(lambda a, b: ~op("eq", a, b))
formula(*_both("lt"), operand_dtype=promote)(lambda a, b: a < b)
formula(*_both("le"), operand_dtype=promote)(_at_most)
formula(*_both("gt"), operand_dtype=promote)(lambda a, b: a > b)
formula(*_both("ge"), operand_dtype=promote)(lambda a, b: _at_most(b, a))


@formula(*_both("add"))
def add(a: Scalar, b: Scalar, alpha: Scalar) -> Scalar:
    return a + (b if _is(alpha, 1) else b * alpha)


@formula(*_both("mul"))
def multiply(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype in FLOATS and (_is(a, 0) or _is(b, 0)):
        # Lavapipe folds a product with a literal zero to zero, even for NaN and infinity.
        other = b if _is(a, 0) else a
        return where(op("isnan", other) | op("isinf", other), math.nan, a * b)
    return a * b


@formula(*_both("sub"))
def subtract(a: Scalar, b: Scalar, alpha: Scalar) -> Scalar:
    return a - (b if _is(alpha, 1) else b * alpha)


def _needs_wrap(rest: Scalar, divisor: Scalar) -> Scalar:
    return ~op("eq", rest, 0) & op("xor", rest < 0, divisor < 0)


@formula(*_both("remainder"))
def remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = op("fmod", a, b)
    return where(_needs_wrap(rest, b), rest + b, rest)


@formula(*_both("div"), "div.Tensor_mode", "div.Scalar_mode")
def divide(a: Scalar, b: Scalar, rounding: str | None = None) -> Scalar:
    if rounding is None or (rounding == "trunc" and a.dtype not in FLOATS):
        return a / b
    # A GPU's division is a little inexact, so whole quotients come from the exact remainder.
    rest = op("fmod", a, b)
    whole = op("round", (a - rest) / b)
    if rounding == "floor":
        whole = whole - cast(_needs_wrap(rest, b), a.dtype)
    if a.dtype not in FLOATS:
        return whole
    return where(op("eq", b, 0) | op("isinf", a) if rounding == "trunc" else op("eq", b, 0), a / b, whole)


@formula("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def power(x: Scalar, exponent: Scalar) -> Scalar:
    shortcuts: dict[float, Formula] = {1: lambda: x, 2: lambda: x * x, 3: lambda: x * x * x}
    if x.dtype in FLOATS:
        shortcuts |= {
            0.5: lambda: op("sqrt", x),
            -0.5: lambda: op("rsqrt", x),
            -1: lambda: 1 / x,
            -2: lambda: 1 / (x * x),
        }
    if isinstance(exponent, Const) and exponent.value in shortcuts:
        return shortcuts[exponent.value]()
    return op("pow", x, exponent)


@formula("clamp", "clamp.Tensor", "hardtanh")
def clamp(x: Scalar, low: Scalar | None, high: Scalar | None) -> Scalar:
    x = x if low is None else op("max", x, low)
    return x if high is None else op("min", x, high)


@formula("gelu")
def gelu(x: Scalar, approximate: str) -> Scalar:
    if approximate == "tanh":
        return x * op("sigmoid", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * 0.5 * op("erfc", x * -math.sqrt(0.5))


def _is_valid_shift(count: Scalar) -> Scalar:
    return (count >= 0) & (count < ITEMSIZE[count.dtype] * 8)


@formula("bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar", *_both("__lshift__"))
def shift_left(x: Scalar, count: Scalar) -> Scalar:
    return where(_is_valid_shift(count), op("shift_left", x, count), 0)


@formula("bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar", *_both("__rshift__"))
def shift_right(x: Scalar, count: Scalar) -> Scalar:
    return where(_is_valid_shift(count), op("shift_right", x, count), -cast(x < 0, x.dtype))


@lowers("where.self")
def choose(out: Value, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return pointwise(
        out.shape, lambda at: where(read(condition, at, "bool"), *(read(x, at, out.dtype) for x in (a, b)))
    )


@lowers("_to_copy", "dim_order_ops::_to_dim_order_copy")
def to_dtype(out: Value, x: Tensor, *_: object) -> Tensor:
    return convert(x, out.dtype)


@lowers("copy")
def copy(out: Value, _destination: Tensor, source: Tensor, *_: object) -> Tensor:
    return expand(source, out.shape)
