"""Splits a load that converts what it reads into reading and converting.

A kernel that prefetches can then multiply while the bytes are on their way. A conversion would wait for them.
"""

from collections.abc import Callable
from typing import NamedTuple

from vkdelegate.compiler.codegen.emitter import FunctionBody
from vkdelegate.compiler.ir.expressions import Const, Load, Op, Scalar, Select, loads, walk
from vkdelegate.compiler.ir.layout import filled_load

_WORDS = "xyzw"  # of the uvec4 that is carried from one step to the other


class TwoSteps(NamedTuple):
    read: FunctionBody
    convert: FunctionBody  # of the parameter `raw`


def _without_zero_fill(value: Scalar) -> Scalar:
    """A masked load gives zero bits, which a plain conversion turns into the zero that pads."""
    if (
        isinstance(value, Select)
        and (filled := filled_load(value))
        and isinstance(filled[1], Const)
        and not filled[1].value
    ):
        return filled[0]
    return value


def in_two_steps(value: Scalar, dtype: str, new_body: Callable[[], FunctionBody]) -> TwoSteps | None:
    """None unless the value is arithmetic on loads whose bytes for all lanes fit four words."""
    value = _without_zero_fill(value)
    nodes = list(walk(value))
    if not all(isinstance(node, Load | Const | Op) for node in nodes) or not loads(value):
        return None
    read, convert, words = new_body(), new_body(), list[str]()
    for load in loads(value):
        bits = read.raw_bits(load)
        if bits is None or len(words) + len(bits.words) + bool(bits.shift) > len(_WORDS):
            return None
        carried = [f"raw.{name}" for name in _WORDS[len(words) :]]
        words += [*bits.words, *filter(None, [bits.shift])]
        convert.take_bits(load, [f"({carried[0]} >> {carried[1]})"] if bits.shift else carried[: len(bits.words)])
    read.return_vector(words)
    convert.return_words(value, dtype)
    return TwoSteps(read, convert)
