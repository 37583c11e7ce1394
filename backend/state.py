"""Hands mutated buffers to the delegate, so that they stay on the device between runs."""

from collections.abc import Mapping

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument

from vkdelegate.backend.translator import aten_overload


def _mutates_buffers(program: ExportedProgram) -> bool:
    def storage(node: object) -> int | None:
        example = node.meta.get("val") if isinstance(node, fx.Node) else None
        return example.untyped_storage()._cdata if isinstance(example, torch.Tensor) else None

    signature, nodes = program.graph_signature, program.graph.nodes
    buffers = {storage(node) for node in nodes if node.name in signature.inputs_to_buffers} - {None}
    written = {storage(node.args[0]) for node in nodes if (op := aten_overload(node)) and op._schema.is_mutable}
    return bool(signature.buffers_to_mutate or buffers & written)


def make_mutations_explicit(program: ExportedProgram) -> ExportedProgram:
    """Write each mutation as `copy(buffer, value)`.

    ExecuTorch can delegate a mutation only if it has a node of its own, and a buffer only if something reads it.
    """
    if not _mutates_buffers(program):
        return program
    program = program.run_decompositions({})
    buffers, output = _buffer_nodes(program), program.graph.output_node()
    results = list(output.args[0])
    for number, spec in enumerate(program.graph_signature.output_specs):
        source, is_mutation = results[number], spec.kind == OutputKind.BUFFER_MUTATION
        is_passed_through = (
            spec.kind == OutputKind.USER_OUTPUT and isinstance(spec.arg, TensorArgument) and source.op == "placeholder"
        )
        if not is_mutation and not is_passed_through:
            continue
        like = buffers[str(spec.target)] if is_mutation else source
        with program.graph.inserting_before(output):
            # Copying an input that is returned as it is gives the partition an output; see `tag_state`.
            copy = program.graph.call_function(torch.ops.aten.copy.default, (like, source))
        copy.meta = {**source.meta, "val": like.meta["val"]}
        results[number], spec.arg = copy, TensorArgument(copy.name)
    output.args = (tuple(results),)
    program.graph_module.recompile()
    return program


def _buffer_nodes(program: ExportedProgram) -> dict[str, fx.Node]:
    targets = program.graph_signature.inputs_to_buffers
    return {targets[node.name]: node for node in program.graph.nodes if node.name in targets}


def tag_state(program: ExportedProgram, tags: Mapping[fx.Node, str]) -> None:
    """Tag each mutated buffer that one partition does all the reading and writing of."""
    nodes = {node.name: node for node in program.graph.nodes}
    buffers, results = _buffer_nodes(program), program.graph.output_node().args[0]
    mutations = program.graph_signature.buffers_to_mutate
    # ExecuTorch deletes a delegate call that has no outputs, and its updates with it.
    has_outputs = {
        tag
        for node, tag in tags.items()
        if node.name not in mutations and any(tags.get(user) != tag for user in node.users)
    }
    for name, target in mutations.items():
        touching = {tags.get(node) for node in (nodes[name], *buffers[target].users)}
        if len(touching) == 1 and touching <= has_outputs and buffers[target].users and results.count(nodes[name]) == 1:
            buffers[target].meta["delegation_tag"] = touching.pop()
