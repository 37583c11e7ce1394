"""Recurrent layers as one operator. torch would unroll them, which also fixes their length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from vkdelegate.backend.editing import editable_copy
from vkdelegate.backend.translator import aten_overload
from vkdelegate.serialization.errors import ExportError

KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_KIND_OF = {getattr(torch.ops.aten, kind).input: kind for kind in KINDS}


@torch.library.custom_op("vkdelegate::recurrent", mutates_args=())
def recurrent(
    kind: str,
    x: Tensor,
    initial: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Tensor]:
    """The outputs at all times, and then the last of each state."""
    states = initial if kind == "lstm" else initial[0]
    return list(
        getattr(torch, kind)(x, states, weights, has_biases, layers, 0.0, False, is_bidirectional, is_batch_first)
    )


@recurrent.register_fake
def _(kind: str, x: Tensor, initial: Sequence[Tensor], *others: Any) -> list[Tensor]:
    *_, is_bidirectional, is_batch_first = others
    steps, batch = x.shape[1::-1] if is_batch_first else x.shape[:2]
    outputs = x.new_empty(steps, batch, initial[0].shape[2] * (1 + is_bidirectional))
    return [outputs.transpose(0, 1) if is_batch_first else outputs, *(x.new_empty(state.shape) for state in initial)]


RECURRENT = torch.ops.vkdelegate.recurrent.default


def _own_arguments(kind: str, x: Any, initial: Any, weights: Any, has_biases: bool, *others: Any) -> Any:
    """From those of torch's operator. None if it draws random numbers."""
    layers, dropout, is_training, is_bidirectional, is_batch_first = others
    states = list(initial) if kind == "lstm" else [initial]
    arguments = kind, x, states, list(weights), has_biases, layers, is_bidirectional, is_batch_first
    return None if dropout and is_training and layers > 1 else arguments


def call_recurrent(kind: str, *theirs: Any) -> tuple[Tensor, ...]:
    """Stands in for torch's function of that name."""
    arguments = _own_arguments(kind, *theirs)
    return tuple(recurrent(*arguments) if arguments else getattr(torch, kind)(*theirs))


def refuse_packing(*_: Any) -> None:
    raise ExportError(
        "a packed sequence cannot be exported. Pass the padded tensor itself, and take each row's output at its length"
    )


def with_whole_recurrent_layers(program: ExportedProgram) -> ExportedProgram:
    """For a program that was traced with torch's own operators."""

    def layers(graph: fx.Graph) -> dict[fx.Node, Any]:
        kinds = {node: _KIND_OF.get(aten_overload(node)) for node in graph.nodes}
        return {node: own for node, kind in kinds.items() if kind and (own := _own_arguments(kind, *node.args))}

    if layers(program.graph):
        program = editable_copy(program)
        for node, arguments in layers(program.graph).items():
            node.target, node.args = RECURRENT, arguments
        program.graph_module.recompile()
    return program
