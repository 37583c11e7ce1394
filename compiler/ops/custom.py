"""Operators that a user wrote in GLSL. The node holds each variant's source; see docs/custom-operators.md."""

import re
from collections.abc import Mapping
from typing import Any

from vkdelegate.compiler.ir.expressions import Number, Tensor
from vkdelegate.compiler.ir.primitives import Custom, CustomVariant
from vkdelegate.compiler.ops.common import compute_dtype, convert
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import CUSTOM_VARIANTS, Node
from vkdelegate.serialization.symbolic import Dim, Expr


def lower_custom(node: Node, arguments: Mapping[str, Any]) -> list[Tensor]:
    variants = tuple(CustomVariant(*fields) for fields in arguments[CUSTOM_VARIANTS])
    # glslc would read the file, on whichever machine loads the model.
    if any(re.search(r"\binclude\b", re.sub(r"\\[\r\n]*", "", variant.source)) for variant in variants):
        raise UnsupportedError("a custom shader may not include other files")
    tensors: dict[str, Tensor] = {}
    numbers: dict[str, Number | Dim] = {}
    for name, value in arguments.items():
        if name == CUSTOM_VARIANTS or value is None:
            continue
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UnsupportedError("the name of an argument is not a GLSL identifier")
        for suffix, item in enumerate(value) if isinstance(value, tuple) else [("", value)]:
            if isinstance(item, Tensor):
                tensors[f"{name}{suffix}"] = item
            elif isinstance(item, int | float | Expr):
                numbers[f"{name}{suffix}"] = item
            else:
                raise UnsupportedError(f"its argument '{name}' is neither a tensor nor a number")
    operands = tuple((name, tensor.field) for name, tensor in tensors.items())
    results = tuple((result.shape, result.dtype) for result in node.results)
    return [
        convert(Custom(shape, compute_dtype(dtype), operands, tuple(numbers.items()), variants, results, number), dtype)
        for number, (shape, dtype) in enumerate(results)
    ]
