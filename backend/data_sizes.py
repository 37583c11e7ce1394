"""Bounds for the sizes that depend on data."""

from typing import Any

import torch


def largest(size: int | torch.SymInt) -> int | None:
    """None if it has no bound."""
    if isinstance(size, int):
        return size
    environment: Any = size.node.shape_env
    bound = environment.bound_sympy(size.node.expr).upper
    return int(bound) if bound.is_Integer else None


def size_up_to(*bounds: int | torch.SymInt) -> int | torch.SymInt:
    """For an operator's fake kernel: a new size, which is at most the largest of these."""
    limits = list(map(largest, bounds))
    if not any(limit != 0 for limit in limits):
        return 0
    most = None if None in limits else max(limit or 0 for limit in limits)
    return torch.library.get_ctx().new_dynamic_size(max=most)
