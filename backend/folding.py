"""Computes at export the windows that a model makes, and what it makes in float64 from constants alone.

Many GPUs have no doubles.
"""

import operator
from typing import Any

import torch
from executorch.backends.transforms.utils import delete_constant_placeholder
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves

from vkdelegate.backend.editing import Inserter, add_constant
from vkdelegate.backend.translator import aten_overload, operator_name


def _is_double(node: fx.Node) -> bool:
    return any(
        getattr(x, "dtype", None) in (torch.float64, torch.complex128) for x in tree_leaves(node.meta.get("val"))
    )


def _is_pure(node: fx.Node) -> bool:
    overload, examples = aten_overload(node), tree_leaves(node.meta.get("val"))
    if overload and (overload.namespace != "aten" or torch.Tag.nondeterministic_seeded in overload.tags):
        return False
    is_call = overload is not None or node.target is operator.getitem
    is_note = overload is torch.ops.aten._assert_tensor_metadata.default
    return is_note or (is_call and all(isinstance(x, torch.Tensor) and isinstance(x.numel(), int) for x in examples))


def _constants(program: ExportedProgram) -> dict[fx.Node, Any]:
    """The nodes that are the same in every run. A placeholder has its tensor, and any other None."""
    signature, tensors = program.graph_signature, {**program.state_dict, **program.constants}
    changing = {*signature.buffers_to_mutate.values()}
    specs = (spec for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT)
    given = {spec.arg.name: tensors[str(spec.target)] for spec in specs if spec.target not in changing}
    found: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        if node.name in given or (_is_pure(node) and all(source in found for source in node.all_input_nodes)):
            found[node] = given.get(node.name)
    return found


def _last_to_fold(constants: dict[fx.Node, Any]) -> list[fx.Node]:
    calls = [node for node in constants if node.op == "call_function"]
    folded = {x for x in calls if "_window." in operator_name(x) or any(map(_is_double, (x, *x.all_input_nodes)))}
    return [node for node in calls if node in folded and not folded.issuperset(node.users)]


def fold_constants(program: ExportedProgram) -> ExportedProgram:
    if not _last_to_fold(_constants(program)):
        return program
    program = program.run_decompositions({})  # a copy, in which nothing is changed in place
    program._constants = dict(program.constants)  # shared until now
    constants, graph = _constants(program), program.graph
    last, needed = _last_to_fold(constants), set[fx.Node]()
    for node in reversed(constants):
        if node in needed or node in last:
            needed.update((node, *node.all_input_nodes))
    with torch.no_grad():
        for node in (node for node in constants if node in needed and node.op == "call_function"):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for node in last:
            stored = add_constant(program, f"folded_{node.name}", constants[node].clone())
            node.replace_all_uses_with(Inserter(node).call(torch.ops.aten.clone.default, stored))
    for node in reversed(constants):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)
        elif node.op == "placeholder" and _is_double(node) and not node.users:
            delete_constant_placeholder(program, node)
    program.graph_module.recompile()
    return program
