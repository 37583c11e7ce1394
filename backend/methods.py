"""Readies programs that the user has traced for being the methods of one file."""

from collections.abc import Mapping
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind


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
