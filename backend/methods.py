"""Readies programs that the user has traced for being the methods of one file."""

import copy
from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind


def editable_copy(program: ExportedProgram) -> ExportedProgram:
    """For lowering to change. It shares the weights and the trace's symbols."""
    twin = copy.copy(program)
    twin._graph_module = copy.deepcopy(program.graph_module, {id(x): x for x in program.graph_module.meta.values()})
    for node, original in zip(twin.graph.nodes, program.graph.nodes):
        node.name = original.name  # a copy renames one that hides a builtin, such as `input`
    twin._graph_signature = copy.deepcopy(program.graph_signature)
    twin._module_call_graph = copy.deepcopy(program.module_call_graph)
    twin._state_dict, twin._constants = dict(program.state_dict), dict(program.constants)
    return twin


def name_shared_buffers_alike(programs: Mapping[str, ExportedProgram]) -> None:
    """Methods share state by name, and two wrappers of one model may reach the same buffer by different paths."""
    names: dict[int, str] = {}
    for program in programs.values():
        signature = program.graph_signature
        for spec in (spec for spec in signature.input_specs if spec.kind == InputKind.BUFFER):
            tensors: dict[Any, Any] = program.state_dict if spec.target in program.state_dict else program.constants
            old, new = spec.target, names.setdefault(id(tensors[spec.target]), str(spec.target))
            if new in tensors:
                continue
            spec.target, tensors[new] = new, tensors.pop(old)
            for output in signature.output_specs:
                if output.kind == OutputKind.BUFFER_MUTATION and output.target == old:
                    output.target = new
