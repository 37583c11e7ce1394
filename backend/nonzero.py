"""Works around ExecuTorch's `nonzero`, whose kernel writes rows into a tensor that is labelled column-major."""

import math
from typing import Any

import torch
from torch.export import ExportedProgram

from vkdelegate.backend.translator import aten_overload

_aten = torch.ops.aten
_USERS_OF_NONZERO = (_aten.argwhere.default, _aten.nonzero_numpy.default, _aten.where.default)


def _from_flat_positions(x: torch.Tensor) -> Any:
    if x.dim() < 2:
        return NotImplemented
    # ExecuTorch's other kernels refuse a tensor with that label, and its `cat` of empty columns loses their number.
    flat = x.flatten().nonzero().to(torch.int32, memory_format=torch.contiguous_format)
    sizes = torch.cat([flat.new_full((1,), size) for size in x.shape])
    strides = torch.cat([flat.new_full((1,), math.prod(x.shape[axis + 1 :])) for axis in range(x.dim())])
    return (flat // strides % sizes).long()


def flatten_nonzero(program: ExportedProgram) -> ExportedProgram:
    """Leave only `nonzero` of vectors, whose single column reads the same in either order."""
    if not any(aten_overload(node) in (_aten.nonzero.default, *_USERS_OF_NONZERO) for node in program.graph.nodes):
        return program
    defaults = torch.export.default_decompositions()
    program = program.run_decompositions({op: defaults[op] for op in _USERS_OF_NONZERO})
    program = program.run_decompositions({_aten.nonzero.default: _from_flat_positions})
    return program
