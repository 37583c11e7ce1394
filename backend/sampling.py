"""Writes random numbers in terms of `rand` and `randn`, the only such operators that ExecuTorch has kernels for."""

from typing import Any

import torch
from torch.export import ExportedProgram

from vkdelegate.backend.translator import aten_overload

_aten = torch.ops.aten


def _uniform(x: torch.Tensor, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    return torch.rand(x.shape, dtype=dtype or x.dtype)


def _normal(x: torch.Tensor, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    return torch.randn(x.shape, dtype=dtype or x.dtype)


_DECOMPOSITIONS: dict[Any, Any] = {
    _aten.rand_like.default: _uniform,
    _aten.randn_like.default: _normal,
    _aten.bernoulli.default: lambda chance, **_: (_uniform(chance) < chance).to(chance.dtype),
}


def simplify_sampling(program: ExportedProgram) -> ExportedProgram:
    is_needed = any(aten_overload(node) in _DECOMPOSITIONS for node in program.graph.nodes)
    return program.run_decompositions(_DECOMPOSITIONS) if is_needed else program
