"""Builds the expressions that choose, look up and check."""

import math
from collections.abc import Iterable

import numpy as np

from vkdelegate.compiler.ir.expressions import (
    Clamped,
    Const,
    Lookup,
    Op,
    Operand,
    Scalar,
    Select,
    cast,
    constant,
    rewrite,
)
from vkdelegate.compiler.ir.positions import simplify_mask
from vkdelegate.serialization.dtypes import INTEGERS
from vkdelegate.serialization.plan import INDEX_FAULT
from vkdelegate.serialization.symbolic import Dim, at_least


def identity(operation: str, dtype: str) -> Const:
    """The value that "add", "mul", "max", "min" or "logaddexp" leaves unchanged."""
    if operation in ("add", "mul"):
        return constant(operation == "mul", dtype)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return constant(limits.min if operation == "max" else limits.max, dtype)
    return constant(operation == "min" if dtype == "bool" else math.inf if operation == "min" else -math.inf, dtype)


def where(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    dtype = next(operand.dtype for operand in (if_true, if_false) if isinstance(operand, Scalar))
    if isinstance(condition, Const):
        return cast(if_true if condition.value else if_false, dtype)
    return Op(dtype, "where", (cast(condition, "bool"), cast(if_true, dtype), cast(if_false, dtype)))


def unrounded(value: Scalar) -> Scalar:
    """The same value, whose sources stay single under `precision="fp16"`."""
    return Op(value.dtype, "unrounded", (value,))


def after(*steps: Scalar) -> Scalar:
    """The last. The others are computed for the checks in them."""
    return Op(steps[-1].dtype, "after", steps)


def lookup(value: Scalar, size: Dim, faults: bool = True) -> Dim:
    """Use an integer as a position along an axis of `size` elements."""
    if isinstance(value, Const) and value.value >= 0 and at_least(size - 1, int(value.value)):
        return int(value.value)
    return Lookup(Clamped("int32", value, size, INDEX_FAULT if faults else None, ())).expr


def require(condition: Scalar, fault: str) -> Scalar:
    """Fails the run with that message unless `condition` holds."""
    return Clamped("int32", cast(~condition, "int32"), 1, fault, ())


def select(conditions: Iterable[Dim], inside: Operand, outside: Operand) -> Scalar:
    """`inside` where every condition is at least 0. Its loads happen only there."""
    dtype = next(operand.dtype for operand in (inside, outside) if isinstance(operand, Scalar))
    mask = simplify_mask(conditions)
    if mask is None:
        return cast(outside, dtype)
    if not mask:
        return cast(inside, dtype)
    return Select(dtype, mask, rewrite(cast(inside, dtype), mask=mask), cast(outside, dtype))
