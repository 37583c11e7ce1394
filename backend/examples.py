"""Example inputs that are one tensor, or share memory, would be traced as if every run's did."""

from typing import Any

import torch
from torch.export import ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from vkdelegate.serialization.errors import ExportError


def _memory(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_plain else id(tensor)


def separate_examples(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> tuple[Any, Any, Any]:
    """The same arguments for `torch.export.export`, with copies of examples that alias anything, themselves too."""
    if isinstance(dynamic_shapes, ShapesCollection):  # it knows tensors by their identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    owned = (item for module in model.modules() for item in vars(module).values() if isinstance(item, torch.Tensor))
    taken = set(map(_memory, (*model.parameters(), *model.buffers(), *owned)))

    def separate(example: torch.Tensor) -> torch.Tensor:
        if example.layout == torch.strided and 0 in example.stride():  # which ExecuTorch refuses
            return example.detach().clone(memory_format=torch.contiguous_format)
        if _memory(example) in taken:
            return example.detach().clone()
        taken.add(_memory(example))
        return example

    return (*tree_map_only(torch.Tensor, separate, (args, kwargs)), dynamic_shapes)


def user_placeholders(program: ExportedProgram) -> list[torch.fx.Node]:
    specs = zip(program.graph_signature.input_specs, program.graph.nodes)
    return [node for spec, node in specs if spec.kind == InputKind.USER_INPUT]


def refuse_merged_inputs(program: ExportedProgram) -> None:
    """For a program that the user has traced, where it is too late to separate them."""
    examples, inputs = tree_leaves(program.example_inputs), user_placeholders(program)
    first: dict[int, torch.fx.Node] = {}
    for example, node in zip(examples, inputs) if len(examples) == len(inputs) else ():
        twin = first.setdefault(id(example), node)
        if isinstance(example, torch.Tensor) and twin is not node and bool(node.users) != bool(twin.users):
            raise ExportError(
                f"the inputs '{twin.name}' and '{node.name}' were traced with the same tensor, so the program reads "
                "only one of them. Trace it again with a copy, as in `(x, x.clone())`"
            )
