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


def separate_outputs_from_state(program: ExportedProgram) -> ExportedProgram:
    """ExecuTorch cannot delegate a mutation whose node is also an output, so such an output gets a node of its own."""
    if not _mutates_buffers(program):
        return program
    program = program.run_decompositions({})
    output = program.graph.output_node()
    results = list(output.args[0])
    for number, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind == OutputKind.USER_OUTPUT and spec.arg.name in program.graph_signature.buffers_to_mutate:
            with program.graph.inserting_before(output):
                # A clone would be optimized away.
                copy = program.graph.call_function(torch.ops.aten.flip.default, (results[number], []))
            copy.meta = dict(results[number].meta)
            results[number], spec.arg = copy, TensorArgument(copy.name)
    output.args = (tuple(results),)
    program.graph_module.recompile()
    return program


def tag_state(program: ExportedProgram, tags: Mapping[fx.Node, str]) -> None:
    """Tag each mutated buffer that one partition does all the reading and writing of."""
    nodes = {node.name: node for node in program.graph.nodes}
    buffers = {target: nodes[name] for name, target in program.graph_signature.inputs_to_buffers.items()}
    results = program.graph.output_node().args[0]
    for name, target in program.graph_signature.buffers_to_mutate.items():
        touching = {tags.get(node) for node in (nodes[name], *buffers[target].users)}
        if len(touching) == 1 and None not in touching and buffers[target].users and results.count(nodes[name]) == 1:
            buffers[target].meta["delegation_tag"] = touching.pop()
