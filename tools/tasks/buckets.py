"""Relative positions, as in T5 and MPNet, round a logarithm down to find their bucket.

At distances such as 16, 32 and 64 that is a whole number, so a GPU whose logarithm is one bit lower would take the
bucket before. A table made by PyTorch gives the same bucket everywhere.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_FUNCTIONS = ("_relative_position_bucket", "relative_position_bucket")


def _tabulated(bucket: Callable[..., torch.Tensor], longest: int) -> Callable[..., torch.Tensor]:
    @cache
    def table(*args: Any, **options: Any) -> torch.Tensor:
        return bucket(torch.arange(-longest, longest + 1), *args, **options)

    return lambda distances, *args, **options: table(*args, **options)[distances + longest]


def tabulate_buckets(model: torch.nn.Module, longest: int) -> None:
    """The model makes its tables when it next runs, which must be before it is traced."""
    for module in model.modules():
        for name in _FUNCTIONS:
            if hasattr(module, name):
                setattr(module, name, _tabulated(getattr(module, name), longest))
