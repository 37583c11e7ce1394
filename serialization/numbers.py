"""ExecuTorch's operators on numbers, which are too slight to need its runtime."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "sym_max": max,
    "sym_min": min,
    "sym_float": float,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
}
NUMBER_OPERATORS: dict[str, Callable[..., Any]] = {
    "aten::_local_scalar_dense": lambda tensor: np.asarray(tensor).item(),
    "aten::sym_size.int": lambda tensor, axis: np.shape(tensor)[axis],
    "aten::sym_numel": np.size,
    **{f"executorch_prim::{name}.Scalar": function for name, function in _ARITHMETIC.items()},
}
