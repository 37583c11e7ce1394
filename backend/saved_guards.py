"""A .pt2 file keeps its guards only as text. This brings them back, by parsing it and running none of it."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch.export import ExportedProgram

from vkdelegate.backend.examples import user_placeholders
from vkdelegate.serialization.errors import ExportError

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: torch.sym_not,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": lambda *operands: reduce(torch.sym_max, operands),
    "min": lambda *operands: reduce(torch.sym_min, operands),
    "abs": abs,
    "torch.sym_float": torch.sym_float,
    "math.trunc": math.trunc,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
}
_ABOUT_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")


def restore_saved_guards(program: ExportedProgram) -> None:
    inputs = {node.name: node.meta.get("val") for node in user_placeholders(program)}
    sizes = (size for value in inputs.values() for size in getattr(value, "shape", [value]))
    environment = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if environment is None or environment.var_to_sources:  # a fresh trace still has its guards
        return
    for text in (text for text in program._guards_code if not _ABOUT_LAYOUT.search(text)):
        try:
            bool(_value(ast.parse(text, mode="eval").body, inputs))  # to ask is to guard
        except (SyntaxError, LookupError, ValueError) as error:
            raise ExportError(
                f"the program requires {text}, which cannot be checked. Pass the model itself to `export`"
            ) from error


def _value(node: ast.expr, inputs: Mapping[str, Any]) -> Any:
    def apply(function: Callable[..., Any], *operands: ast.expr) -> Any:
        return function(*(_value(operand, inputs) for operand in operands))

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(op, operand):
            return apply(_OPERATORS[type(op)], operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return apply(_OPERATORS[type(op)], left, right)
        case ast.BoolOp(op, operands):
            return apply(lambda *values: reduce(_OPERATORS[type(op)], values), *operands)
        case ast.Call(function, operands):
            return apply(_FUNCTIONS[ast.unparse(function)], *operands)
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(axis)):
            return _value(tensor, inputs).shape[axis]
    # torch names an input after its path, so that L['batch']['ids'] is batch_ids.
    _, *path = re.findall(r"\w+", ast.unparse(node).lower())
    return inputs["_".join(path)]
