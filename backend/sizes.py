"""Translates torch's symbolic integers into the graph's bounded sizes."""

import operator
from collections.abc import Mapping
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from vkdelegate.backend.edge_sizes import lowest_size
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.symbolic import (
    Dim,
    Expr,
    Symbol,
    atoms,
    bounds,
    ceil_div,
    lower,
    maximum,
    minimum,
    product,
    total,
)

# Shaders hold sizes in 32 bits. An integer input with no bound gets this one, which leaves room to add to it.
_NO_BOUND = 1 << 30

_LARGEST_DENOMINATOR = 1000
_MOST_SIZES_CHECKED = 1 << 20

_EXAMPLE = "Dim('length', max=512)"
_EXAMPLE_FOR_DATA = "`torch._check(result.shape[0] <= 512)` after the operator whose result's size depends on data"


class Sizes:
    def __init__(self) -> None:
        self._symbols: dict[sympy.Symbol, Symbol] = {}
        self._unbounded: set[Symbol] = set()
        self.may_be_zero: list[Symbol] = []

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(self._symbols.values())

    def named(self, values: Mapping[str, int]) -> dict[Symbol, int]:
        """Those of the `values` that are for its symbols, which they give by torch's names."""
        return {own: values[theirs.name] for theirs, own in self._symbols.items() if theirs.name in values}

    def translate(self, size: int | torch.SymInt) -> Dim:
        result = size if isinstance(size, int) else self.expression(size.node.expr, size.node.shape_env)
        if isinstance(result, Expr) and max(map(abs, bounds(result))) >= 1 << 31:
            raise UnsupportedError(f"the integer {size} may not fit in 32 bits; give it a bound, as in {_EXAMPLE}")
        return result

    def dimension(self, size: int | torch.SymInt) -> Dim:
        result = self.translate(size)
        if not self._unbounded.isdisjoint(atoms(result)):
            example = _EXAMPLE_FOR_DATA if free_unbacked_symbols(size) else _EXAMPLE
            raise UnsupportedError(
                f"a dynamic size has no upper bound within {_NO_BOUND:,}; give it one, as in {example}"
            )
        return result

    def expression(self, expression: Any, environment: Any) -> Dim:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self.symbol(expression, environment).expr
        if type(expression).__name__ in ("TruncToInt", "FloorToInt", "CeilToInt"):
            return self._rounded(expression, environment)
        operands = [self.expression(operand, environment) for operand in expression.args]
        match type(expression).__name__, operands:
            case "Add", _:
                return total(operands)
            case "Mul", _:
                return product(operands)
            case "Pow" | "PowByNatural", [base, int(exponent)] if exponent >= 0:
                return product([base] * exponent)
            case "FloorDiv" | "CleanDiv", [left, right]:
                return left // right
            case "Mod" | "PythonMod", [left, right]:
                return left % right
            case "Min", _:
                return reduce(minimum, operands)
            case "Max", _:
                return reduce(maximum, operands)
        raise UnsupportedError(f"the size {expression} is not integer arithmetic")

    def _rounded(self, expression: Any, environment: Any) -> Dim:
        """Such as `int(size * 1.5)`, in integers."""
        (real,), is_up = expression.args, type(expression).__name__ == "CeilToInt"
        divide, rounding = (ceil_div, np.ceil) if is_up else (operator.floordiv, np.floor)
        match type(real).__name__, real.args:
            case "IntTrueDiv", operands:
                size, divisor = (self.expression(operand, environment) for operand in operands)
                if lower(size) >= 0 and lower(divisor) > 0:
                    return divide(size, divisor)
            case ("Mul", [sympy.Float() as number, other]) | ("FloatTrueDiv", [other, sympy.Float() as number]):
                size = self.expression(other.args[0] if type(other).__name__ == "ToFloat" else other, environment)
                scale, (low, high) = operator.mul if real.is_Mul else operator.truediv, bounds(size)
                if low >= 0 and high - low < _MOST_SIZES_CHECKED and number > 0:
                    ratio = Fraction(scale(1, float(number))).limit_denominator(_LARGEST_DENOMINATOR)
                    # Floats can fall just short of the fraction: int(100 * 0.29) is 28.
                    sizes: Any = np.arange(low, high + 1)
                    exact: Any = divide(sizes * ratio.numerator, ratio.denominator)
                    if np.array_equal(exact, rounding(scale(sizes, float(number)))):
                        return divide(size * ratio.numerator, ratio.denominator)
        raise UnsupportedError(f"the size {expression} is not integer arithmetic; write it with * and //")

    def symbol(self, symbol: sympy.Symbol, environment: Any) -> Symbol:
        if not symbol.is_integer:
            raise UnsupportedError("it works on a number that is not a size")
        if symbol not in self._symbols:
            known = environment.var_to_range[symbol]
            low = int(max(known.lower, -_NO_BOUND))
            is_from_two = low == 2 and not environment.is_unbacked_symint(symbol)
            if is_from_two:
                low = max(lowest_size(symbol, environment), 1)
            high = int(min(known.upper, _NO_BOUND))
            self._symbols[symbol] = new = Symbol(f"s{len(self._symbols)}", low, high)
            if high < known.upper:
                self._unbounded.add(new)
            if is_from_two and lowest_size(symbol, environment) == 0:
                self.may_be_zero.append(new)
        return self._symbols[symbol]
