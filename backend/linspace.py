"""Eager PyTorch truncates the ends of an integer `linspace` before it takes steps, and its decomposition does not."""

import torch
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend.editing import Inserter


def truncate_linspace_ends(program: ExportedProgram) -> ExportedProgram:
    for node in program.graph.nodes:
        dtype = node.kwargs.get("dtype")
        is_linspace = getattr(node.target, "overloadpacket", None) is torch.ops.aten.linspace
        if is_linspace and isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex):
            for number, end in enumerate(node.args[:2]):
                if isinstance(end, float):
                    node.update_arg(number, int(end))
                elif isinstance(end, fx.Node) and isinstance(end.meta["val"], torch.Tensor):
                    node.update_arg(number, Inserter(node).call(torch.ops.aten.trunc.default, end))
            program.graph_module.recompile()
    return program
