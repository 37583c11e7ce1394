"""Translates torch's symbolic integers into the graph's bounded sizes."""

from functools import reduce
from typing import Any

import sympy
import torch

from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.symbolic import Dim, Symbol, maximum, minimum, product, total

_LARGEST_BOUND = (1 << 31) - 1


class Sizes:
    def __init__(self) -> None:
        self._symbols: dict[sympy.Symbol, Symbol] = {}

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(self._symbols.values())

    def translate(self, size: int | torch.SymInt) -> Dim:
        return size if isinstance(size, int) else self._expression(size.node.expr, size.node.shape_env)

    def _expression(self, expression: Any, environment: Any) -> Dim:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self._symbol(expression, environment).expr
        operands = [self._expression(operand, environment) for operand in expression.args]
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

    def _symbol(self, symbol: sympy.Symbol, environment: Any) -> Symbol:
        if symbol not in self._symbols:
            if environment.is_unbacked_symint(symbol):
                raise UnsupportedError("a size depends on data")
            bounds = environment.var_to_range[symbol]
            if bounds.upper > _LARGEST_BOUND:
                raise UnsupportedError("a dynamic size has no upper bound; give it one, as in Dim('length', max=512)")
            # torch traces as if sizes were at least 2, yet lets the program run with 1.
            low = int(bounds.lower) if bounds.lower > 2 else 1
            self._symbols[symbol] = Symbol(f"s{len(self._symbols)}", low, int(bounds.upper))
        return self._symbols[symbol]
