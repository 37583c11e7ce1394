"""Hands mutated buffers to the delegate, so that they stay on the device between runs."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument

from vkdelegate.backend.anchor import ANCHOR
from vkdelegate.backend.editing import storage_of, written_storages
from vkdelegate.backend.settings import Settings
from vkdelegate.serialization.errors import ExportError

_log = logging.getLogger("vkdelegate")


def _mutates_buffers(program: ExportedProgram) -> bool:
    buffers = {storage_of(node) for node in _buffer_nodes(program).values()}
    return bool(program.graph_signature.buffers_to_mutate or buffers & written_storages(program.graph))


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
        is_returned = spec.kind == OutputKind.USER_OUTPUT and isinstance(spec.arg, TensorArgument)
        if not is_mutation and not (is_returned and source.op == "placeholder"):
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


def tag_state(program: ExportedProgram, tags: Mapping[fx.Node, str]) -> dict[str, str]:
    """Tag each mutated buffer that one partition does all the reading and writing of. Say why the others stay."""
    nodes = {node.name: node for node in program.graph.nodes}
    buffers, results = _buffer_nodes(program), program.graph.output_node().args[0]
    mutations = {name: target for name, target in program.graph_signature.buffers_to_mutate.items() if target != ANCHOR}
    # ExecuTorch deletes a delegate call that has no outputs, and its updates with it.
    has_outputs = {
        tag
        for node, tag in tags.items()
        if node.name not in mutations and any(tags.get(user) != tag for user in node.users)
    }
    reasons = {}
    for name, target in mutations.items():
        touching = {tags.get(node) for node in (nodes[name], *buffers[target].users)}
        if len(touching) > 1 or None in touching:
            reasons[target] = "a CPU operator or a second partition uses this mutated buffer"
        elif not touching <= has_outputs or not buffers[target].users or results.count(nodes[name]) > 1:
            reasons[target] = "ExecuTorch would drop or refuse this buffer's mutation in a delegate"
        else:
            buffers[target].meta["delegation_tag"] = touching.pop()
    return reasons


def buffers_left(program: ExportedProgram) -> list[str]:
    """Those that ExecuTorch keeps, and that something reads."""
    return [name for name, node in _buffer_nodes(program).items() if node.users and "delegation_tag" not in node.meta]


def check_sharing(partitions: Mapping[str, Sequence[ExportedProgram]], settings: Mapping[str, list[Settings]]) -> None:
    """Methods share a mutated buffer only if each has it on the device, and it starts the same in each."""
    mutated = {name for own in settings.values() for item in own for name in item.cpu_state}
    holders: dict[str, dict[str, torch.Tensor | None]] = {}
    for method, programs in partitions.items():
        for program, own in zip(programs, settings[method]):
            mutated.update(program.graph_signature.buffers_to_mutate.values())
            tensors = {**program.state_dict, **program.constants}
            held = {name: tensors[name] for name in program.graph_signature.buffers} | dict.fromkeys(own.cpu_buffers)
            for name, tensor in held.items():
                holders.setdefault(name, {})[method] = tensor

    for name in sorted(name for name in mutated if len(holders.get(name, ())) > 1):
        if on_cpu := [method for method, tensor in holders[name].items() if tensor is None]:
            raise ExportError(
                f"the buffer '{name}' stays with ExecuTorch in '{on_cpu[0]}', so {' and '.join(holders[name])} cannot "
                "share it. Keep its operators on the GPU, or give each method's buffer a name of its own"
            )
        first, *others = (tensor for tensor in holders[name].values() if tensor is not None)
        if not all(
            x.dtype == first.dtype and x.shape == first.shape and x.isclose(first, 0, 0, True).all() for x in others
        ):
            _log.warning(
                "The buffer '%s' starts differently in %s, so they do not share it", name, " and ".join(holders[name])
            )
