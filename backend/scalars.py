"""Works around the edge dialect, which turns a Python number into a tensor of rank 0. Beside another such tensor
that takes part in type promotion, so that `half * 0.5` becomes single and `int32 + 1` becomes int64."""

import torch
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend.editing import Inserter

_NARROW = (torch.float16, torch.bfloat16, torch.uint8, torch.int8, torch.int16, torch.int32)


def _at_risk(program: ExportedProgram) -> list[fx.Node]:
    results = {node: node.meta.get("val") for node in program.graph.nodes if node.op == "call_function"}
    return [node for node, x in results.items() if isinstance(x, torch.Tensor) and x.dim() == 0 and x.dtype in _NARROW]


def pin_scalar_dtypes(program: ExportedProgram) -> ExportedProgram:
    """Each such result is copied into a tensor of its dtype. Tracing would drop a plain cast."""
    if not _at_risk(program):
        return program
    program = program.run_decompositions({})  # so that no result is an alias
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for node in _at_risk(program):
            users, before = set(node.users), Inserter(node)
            zero = before.call(torch.ops.aten.scalar_tensor.default, 0, dtype=before.result.dtype)
            pinned = before.call(torch.ops.aten.copy.default, zero, node)
            node.append(pinned)
            node.replace_all_uses_with(pinned, users.__contains__)
    program.graph_module.recompile()
    return program
