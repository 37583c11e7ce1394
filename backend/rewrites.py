"""What is done to a program before it is decomposed, and what is not decomposed at all."""

from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export import ExportedProgram

from vkdelegate.backend.complex import split_complex
from vkdelegate.backend.control_flow.flattening import flatten_control_flow
from vkdelegate.backend.custom import CUSTOM_OPERATORS
from vkdelegate.backend.edge_sizes import try_edge_sizes
from vkdelegate.backend.examples import refuse_merged_inputs
from vkdelegate.backend.folding import fold_constants
from vkdelegate.backend.linspace import truncate_linspace_ends
from vkdelegate.backend.numbers import numbers_to_tensors
from vkdelegate.backend.recurrent import with_whole_recurrent_layers
from vkdelegate.backend.retracing import retracing
from vkdelegate.backend.saved_guards import restore_saved_guards
from vkdelegate.backend.selection import with_bounded_selections
from vkdelegate.compiler.ops import LOWERINGS

# Decomposed, these would be slower, would overflow in half, or would compute with floats made from dynamic sizes.
KEPT_WHOLE = (
    torch.ops.aten.linear.default,
    torch.ops.aten.bilinear.default,  # its decomposition is an operator that ExecuTorch has no kernel for
    torch.ops.aten.scaled_dot_product_attention.default,
    torch.ops.aten.rms_norm.default,
    *(getattr(torch.ops.aten, f"upsample_{kind}").vec for kind in ("linear1d", "bicubic2d", "trilinear3d")),
    *(getattr(torch.ops.aten, f"_upsample_nearest_exact{rank}d").vec for rank in (1, 2, 3)),
)


def kept_whole() -> list[torch._ops.OpOverload]:
    return [*KEPT_WHOLE, *CUSTOM_OPERATORS]


def decomposition_table() -> Any:
    """What ExecuTorch decomposes for this backend: PyTorch's default, and the norm of a vector."""
    table = torch.export.default_decompositions()
    table.update(get_decompositions([torch.ops.aten.linalg_vector_norm.default]))
    for op in kept_whole():
        table.pop(op, None)
    return table


def check_trace(program: ExportedProgram) -> None:
    refuse_merged_inputs(program)
    restore_saved_guards(program)
    try_edge_sizes(program)


def with_own_operators(program: ExportedProgram) -> ExportedProgram:
    """A copy, if anything changes. ExecuTorch has no kernels for these, so they have to be delegated."""
    return with_whole_recurrent_layers(flatten_control_flow(program))


def with_lowerable_operators(program: ExportedProgram) -> ExportedProgram:
    return truncate_linspace_ends(numbers_to_tensors(split_complex(fold_constants(with_bounded_selections(program)))))


@retracing()
def decomposed(program: ExportedProgram) -> ExportedProgram:
    """As ExecuTorch would, but without its slower passes."""
    table = decomposition_table()
    # ExecuTorch keeps torchao's operators whole by itself.
    affine = (
        op for node in program.graph.nodes if str(op := node.target).startswith("torchao.") and str(op) in LOWERINGS
    )
    for op in affine:
        table.pop(op, None)
    program = program.run_decompositions(table)
    for node in list(program.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
    return program
