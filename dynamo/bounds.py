"""Chooses the bounds that a plan needs for its dynamic sizes, which Dynamo leaves open."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from vkdelegate.backend.sizes import Sizes
from vkdelegate.backend.translator import Translator
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.symbolic import Symbol

Ranges: TypeAlias = Mapping[sympy.Symbol, range]

# Sizes get the most room to grow with which no tensor passes this many elements. Outgrowing it costs a compilation.
_HEADROOMS = (64, 16, 4, 2)
_ROOMY_ELEMENTS = 1 << 23


def symbol_inputs(graph: fx.Graph) -> dict[sympy.Symbol, fx.Node]:
    """Dynamo passes the value of each symbol as an argument."""
    numbers = {node: node.meta.get("val") for node in graph.find_nodes(op="placeholder")}
    return {x.node.expr: node for node, x in numbers.items() if isinstance(x, torch.SymInt) and x.node.expr.is_Symbol}


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """Examples of its results."""
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def symbols_of(nodes: Iterable[fx.Node]) -> set[sympy.Symbol]:
    """Those of their shapes and numbers. Strides do not reach the GPU."""
    sizes = (size for node in nodes for x in tree_leaves(node.meta.get("val")) for size in getattr(x, "shape", [x]))
    return {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}


def ranges_around(values: Mapping[fx.Node, int], nodes: Iterable[fx.Node]) -> Ranges:
    """`values` are those of the inputs that are symbols, and `nodes` is what must fit in memory."""
    tensors = (tensor for node in nodes for tensor in tensors_of(node))
    shapes = {tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in x.shape) for x in tensors}
    counts: set[Any] = {count for count in map(math.prod, shapes) if not isinstance(count, int)}

    def with_headroom(factor: int) -> Ranges:
        return {node.meta["val"].node.expr: _range(node.meta["val"], value, factor) for node, value in values.items()}

    def is_small(ranges: Ranges) -> bool:
        largest = {symbol: sympy.Integer(allowed[-1]) for symbol, allowed in ranges.items()}
        at_bounds = (count.xreplace(largest) for count in counts)
        return all(count <= _ROOMY_ELEMENTS for count in at_bounds if count.is_number)

    return next(filter(is_small, map(with_headroom, _HEADROOMS)), with_headroom(1))


def _range(symbol: torch.SymInt, value: int, headroom: int) -> range:
    """Up to a power of two, so that other processes find the same plans in the cache."""
    guarded = symbol.node.shape_env.var_to_range[symbol.node.expr]
    reach = headroom << max(abs(value) - 1, 0).bit_length()
    return range(int(max(guarded.lower, -reach if value < 0 else 0)), int(min(guarded.upper, reach)) + 1)


class _RangedSizes(Sizes):
    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self._ranges = ranges

    def symbol(self, symbol: sympy.Symbol, environment: Any) -> Symbol:
        if symbol not in self._ranges:
            raise UnsupportedError("it works on a size or a number that depends on data")
        allowed = self._ranges[symbol]
        return self._symbols.setdefault(symbol, Symbol(f"s{len(self._symbols)}", allowed[0], allowed[-1]))


def translator_within(ranges: Ranges) -> Translator:
    translator = Translator()
    translator.sizes = _RangedSizes(ranges)
    return translator
