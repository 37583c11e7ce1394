"""Tests and times operator cases against PyTorch. Importing it imports torch."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, get_args

import torch
from torch.utils import _pytree as pytree

from vkdelegate.backend.direct import decompose, direct_graph
from vkdelegate.backend.exporter import capture
from vkdelegate.backend.settings import Settings
from vkdelegate.runtime.execution.arguments import describe
from vkdelegate.runtime.execution.timing import time_whole_plan
from vkdelegate.runtime.options import Options
from vkdelegate.serialization.errors import VkDelegateError
from vkdelegate.serialization.graph import Precision, StorageKind
from vkdelegate.tools import cases as built_in
from vkdelegate.tools.tensors import to_array
from vkdelegate.tools.workbench import TOLERANCES, distance, open_bench

Case = tuple[str, Callable[..., Any], Sequence[torch.Tensor]]

_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16")


@dataclass(frozen=True)
class Row:
    name: str
    shape: str
    precision: Precision
    storage: StorageKind
    passed: bool
    microseconds: float | None = None
    gflops: float | None = None
    gigabytes_per_second: float | None = None
    problem: str = ""


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def all_cases(plugins: Sequence[ModuleType], is_quick: bool) -> Iterator[Case]:
    """A file of cases defines `cases(large)`, which yields a name, a function or module, and its inputs."""
    own = (
        importlib.import_module(f"{built_in.__name__}.{item.name}") for item in pkgutil.iter_modules(built_in.__path__)
    )
    for module in (module for module in (*own, *plugins) if hasattr(module, "cases")):
        for is_large in (False,) if is_quick else (False, True):
            torch.manual_seed(0)
            yield from module.cases(is_large)


def run_case(case: Case, options: Options, seconds: float) -> Iterator[Row]:
    name, function, inputs = case
    model, arrays = _Function(function).eval(), list(map(to_array, inputs))
    with torch.no_grad():
        expected = list(map(to_array, pytree.tree_leaves(model(*inputs))))
    shape = " ".join(describe(array.dtype.name, array.shape) for array in arrays)
    program = None
    for precision in _PRECISIONS:
        is_rounded = precision != "fp32" or any(array.dtype.itemsize == 2 for array in expected)
        for storage in [options.storage] if options.storage else get_args(StorageKind):
            try:
                program = program or decompose(capture(model, inputs, None, None))
                direct = direct_graph(program, Settings(precision, storage))
                with open_bench(direct.weights.__getitem__, options) as bench:
                    executable = bench.executable(bench.planner(direct.graph))
                    error = max(map(distance, executable.run(arrays), expected))
                    spent, dispatches = (
                        max(time_whole_plan(executable, arrays, seconds), 1e-12),
                        executable.plan.dispatches,
                    )
            except VkDelegateError as failure:
                yield Row(name, shape, precision, storage, False, problem=str(failure))
                continue
            passed = error <= TOLERANCES["fp16" if is_rounded else "fp32"]
            rates = (sum(getattr(item, cost) for item in dispatches) / spent / 1e9 for cost in ("flops", "traffic"))
            problem = "" if passed else f"it differs from PyTorch by {error:.1e}"
            yield Row(name, shape, precision, storage, passed, spent * 1e6, next(rates), next(rates), problem)
