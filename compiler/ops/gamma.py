"""The logarithm of the gamma function."""

import math
from collections.abc import Sequence
from functools import reduce

from vkdelegate.compiler.ir.expressions import Scalar, cast, op
from vkdelegate.compiler.ir.operations import where
from vkdelegate.compiler.ops.elementwise import formula

_EULER = 0.5772156649015329
_ASYMPTOTIC_FROM = 8
_STIRLING = (1 / 12, -1 / 360, 1 / 1260)
_LAST_POWER = 13  # of the series around 2, whose terms shrink fourfold within a half of it


def _zeta_less_one(power: int, terms: int = 1000) -> float:
    return sum(n**-power for n in range(2, terms)) + (terms - 0.5) ** (1 - power) / (power - 1)


_AROUND_TWO = (0.0, 1 - _EULER, *((-1) ** n * _zeta_less_one(n) / n for n in range(2, _LAST_POWER + 1)))


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    first: Scalar = cast(coefficients[-1], x.dtype)
    return reduce(lambda value, coefficient: value * x + coefficient, reversed(coefficients[:-1]), first)


def _of_small(x: Scalar) -> Scalar:
    """Steps of 1 bring it near 2, so that the result is accurate around its zeros at 1 and 2."""
    nearest = op("round", x)
    rest = x - nearest
    product = reduce(Scalar.__mul__, (where(nearest > n, rest + n, 1) for n in range(2, _ASYMPTOTIC_FROM)))
    below = where(nearest < 2, op("log1p", rest), 0) + where(nearest < 1, op("log", x), 0)
    return _polynomial(rest, _AROUND_TWO) + op("log", product) - below


def _of_large(x: Scalar) -> Scalar:
    return (x - 0.5) * (op("log", x) - 1) + (math.log(2 * math.pi) - 1) / 2 + _polynomial(1 / (x * x), _STIRLING) / x


@formula("lgamma")
def log_gamma(x: Scalar) -> Scalar:
    size = op("abs", x)
    of_size = where(size < _ASYMPTOTIC_FROM, _of_small(size), _of_large(size))
    sine = op("abs", op("sin", (size - op("round", size)) * math.pi))
    reflected = math.log(math.pi) - op("log", sine) - op("log", size) - of_size
    return where(op("isinf", x), math.inf, where(x < 0, reflected, of_size))
