"""Gives a result to a partition that only changes state or makes checks.

ExecuTorch removes a delegate call whose results nothing uses, and refuses a method that gives no tensor. So such a
program also mutates a buffer of no elements, the anchor, which stays with ExecuTorch and takes its value from the
last partition. Earlier partitions feed later ones, so they need none.
"""

import logging

import torch
from executorch.backends.transforms.utils import create_constant_placeholder
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument

from vkdelegate.backend.editing import Inserter
from vkdelegate.backend.translator import is_data_check, is_item, is_size_check

ANCHOR = "vkdelegate_anchor"
_log = logging.getLogger("vkdelegate")


def _is_check(node: fx.Node) -> bool:
    return is_size_check(node) or is_data_check(node)


def has_anchor(program: ExportedProgram) -> bool:
    return ANCHOR in program.graph_signature.buffers


def _needs_anchor(program: ExportedProgram) -> bool:
    signature = program.graph_signature
    returned = (spec.arg for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT)
    only_changes_state = signature.buffers_to_mutate and not any(isinstance(arg, TensorArgument) for arg in returned)
    return bool(only_changes_state) or any(_is_check(node) or is_item(node) for node in program.graph.nodes)


def with_anchor(program: ExportedProgram) -> ExportedProgram:
    if has_anchor(program) or not _needs_anchor(program):
        return program
    program = program.run_decompositions({})  # a copy, whose signature lists every mutation
    program._state_dict = dict(program.state_dict)  # shared until now
    output = program.graph.output_node()
    with program.graph.inserting_before(next(iter(program.graph.nodes))):
        create_constant_placeholder(program, program.graph, ANCHOR, InputKind.BUFFER, torch.empty(0), True)
    value = Inserter(output).call(torch.ops.aten.full.default, [0], 0.0)
    output.args = ((value, *output.args[0]),)
    spec = OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(value.name), ANCHOR)
    program.graph_signature.output_specs.insert(0, spec)
    program.graph_module.recompile()
    return program


def anchored(program: ExportedProgram, tags: dict[fx.Node, str]) -> dict[fx.Node, str]:
    """The tags, with the anchor's value in the last partition. With no anchor, one without a result is given up."""
    values = {name for name, target in program.graph_signature.buffers_to_mutate.items() if target == ANCHOR}
    if values and tags:
        last = max(tags.values(), key=lambda tag: (len(tag), tag))
        return tags | {node: last for node in program.graph.nodes if node.name in values}
    fruitful = {tag for node, tag in tags.items() if any(tags.get(user) != tag for user in node.users)}
    for check in (node for node, tag in tags.items() if tag not in fruitful and _is_check(node)):
        _log.warning("Runs do not make this check. Lower with to_edge_transform_and_lower: %s", check.args[1])
    return {node: tag for node, tag in tags.items() if tag in fruitful}
