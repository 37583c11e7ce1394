"""The input shapes at which a user wants the most speed, as values of the trace's symbols."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.export import ExportedProgram

from vkdelegate.backend.examples import user_placeholders
from vkdelegate.backend.sizes import Sizes
from vkdelegate.serialization.errors import ExportError, InputError
from vkdelegate.serialization.symbolic import bounds

TypicalShapes: TypeAlias = Iterable[Sequence[int] | Mapping[str, Sequence[int]]]
NamedShapes: TypeAlias = dict[str, list[int]]

MOST_TYPICAL_SHAPES = 16  # each is compiled at export and at load
FIRST_DYNAMIC_INPUT = ""


def by_input_name(typical: TypicalShapes) -> list[NamedShapes]:
    try:
        entries = [item if isinstance(item, Mapping) else {FIRST_DYNAMIC_INPUT: item} for item in typical]
        named = [{name: list(map(operator.index, shape)) for name, shape in item.items()} for item in entries]
    except TypeError as error:
        raise InputError(
            f"typical_shapes must be a list such as [(1, 128)] or [{{'input_ids': (1, 128)}}], but is {typical!r}"
        ) from error
    if len(named) > MOST_TYPICAL_SHAPES:
        raise InputError(f"there are {len(named)} typical shapes, and the limit is {MOST_TYPICAL_SHAPES}")
    return named


def symbol_values(program: ExportedProgram, shapes: NamedShapes) -> dict[str, int]:
    """By the names that torch gave the symbols."""
    tensors = {x.name: x.meta["val"] for x in user_placeholders(program) if isinstance(x.meta.get("val"), torch.Tensor)}
    dynamic = [name for name, tensor in tensors.items() if not all(isinstance(size, int) for size in tensor.shape)]
    if not dynamic:
        raise ExportError(
            "no input has a dynamic size, so the only shape is the typical one. Leave out the typical shapes"
        )
    equations = []
    for given_name, shape in shapes.items():
        name = given_name or dynamic[0]
        if name not in tensors:
            raise ExportError(f"a typical shape names '{name}', but the inputs are {', '.join(tensors)}")
        equations += _equations(name, tensors[name].shape, shape)
    solutions = sympy.solve(equations, dict=True) if equations else [{}]
    if not solutions or not all(value.is_Integer for value in solutions[0].values()):
        raise ExportError(f"the model's sizes depend on each other in a way that rules out {list(shapes.values())}")
    return {symbol.name: int(value) for symbol, value in solutions[0].items()}


def _equations(name: str, traced: Sequence[Any], shape: Sequence[int]) -> list[sympy.Expr]:
    limits = [bounds(Sizes().dimension(size)) for size in traced]
    if len(shape) != len(limits) or not all(low <= size <= high for size, (low, high) in zip(shape, limits)):
        allowed = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in limits)
        raise ExportError(f"the typical shape {list(shape)} does not fit the input '{name}', which is [{allowed}]")
    return [size.node.expr - wanted for size, wanted in zip(traced, shape) if not isinstance(size, int)]
