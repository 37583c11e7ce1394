"""Size expressions as they are stored: a stack program of (opcode, operand) pairs."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum

from vkdelegate.serialization.errors import damaged
from vkdelegate.serialization.symbolic import Atom, Dim, Quotient, Shape, Symbol, minimum
from vkdelegate.serialization.tables import Record


class Opcode(IntEnum):
    CONSTANT = 0
    SYMBOL = 1
    ADD = 2
    MULTIPLY = 3
    FLOOR_DIVIDE = 4
    MINIMUM = 5


_BINARY: dict[int, Callable[[Dim, Dim], Dim]] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.FLOOR_DIVIDE: operator.floordiv,
    Opcode.MINIMUM: minimum,
}


def encode_symbols(symbols: Iterable[Symbol]) -> list[Record]:
    return [{"low": symbol.low, "high": symbol.high} for symbol in symbols]


def decode_symbols(records: Iterable[Record]) -> tuple[Symbol, ...]:
    return tuple(Symbol(f"s{index}", record["low"], record["high"]) for index, record in enumerate(records))


def encode_sizes(sizes: Iterable[Dim], symbols: Sequence[Symbol]) -> list[int]:
    def push_atom(atom: Atom) -> Iterator[int]:
        if isinstance(atom, Symbol):
            yield from (Opcode.SYMBOL, symbols.index(atom))
            return
        for operand in atom.operands:
            yield from push(operand)
        yield from (Opcode.FLOOR_DIVIDE if isinstance(atom, Quotient) else Opcode.MINIMUM, 0)

    def push(size: Dim) -> Iterator[int]:
        for position, (monomial, factor) in enumerate([((), size)] if isinstance(size, int) else size.ordered_terms):
            yield from (Opcode.CONSTANT, factor)
            for atom in monomial:
                yield from (*push_atom(atom), Opcode.MULTIPLY, 0)
            if position:
                yield from (Opcode.ADD, 0)

    return [word for size in sizes for word in push(size)]


def decode_sizes(words: Sequence[int], symbols: Sequence[Symbol]) -> Shape:
    stack: list[Dim] = []
    try:
        for opcode, operand in zip(words[::2], words[1::2], strict=True):
            if opcode == Opcode.CONSTANT:
                stack.append(operand)
            elif opcode == Opcode.SYMBOL:
                stack.append(symbols[operand].expr)
            else:
                stack[-2:] = [_BINARY[opcode](stack[-2], stack[-1])]
    except (LookupError, ValueError, ZeroDivisionError) as error:
        raise damaged("a size cannot be read") from error
    return tuple(stack)
