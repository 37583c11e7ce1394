"""Finds the layers of an exported program whose weights can be quantized."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend.compact import widened_weight
from vkdelegate.backend.control_flow.flattening import bodies_of

Identity = tuple[object, ...]


class Kind(Enum):
    EMBEDDING = auto()
    LINEAR = auto()
    EXPERTS = auto()  # a stack of matrices


@dataclass(frozen=True)
class Signature:
    """Where an operator has its arguments."""

    kind: Kind
    weight: int
    input: int
    is_transposed: bool = False  # each column of its weight makes an output, and not each row
    group_ends: int | None = None


_GROUPED = Signature(Kind.EXPERTS, weight=1, input=0, is_transposed=True, group_ends=2)
_SIGNATURES = {
    "aten.embedding.default": Signature(Kind.EMBEDDING, weight=0, input=1),
    "aten.linear.default": Signature(Kind.LINEAR, weight=1, input=0),
    "aten.addmm.default": Signature(Kind.LINEAR, weight=2, input=1, is_transposed=True),  # as in GPT-2
    "aten.bmm.default": Signature(Kind.EXPERTS, weight=1, input=0, is_transposed=True),
    "aten._grouped_mm.default": _GROUPED,
    "transformers.grouped_mm_fallback.default": _GROUPED,
}


@dataclass(frozen=True)
class Layer:
    node: fx.Node
    signature: Signature
    weight_nodes: tuple[fx.Node, ...]  # from the layer's argument back to the parameter
    rows: torch.Tensor  # the parameter, as [outputs, inputs] or a stack of those
    dtype: torch.dtype  # in which the layer uses it
    construct: fx.Node | None = None  # the outermost branch or loop that it is in

    @property
    def kind(self) -> Kind:
        return self.signature.kind

    @property
    def identity(self) -> Identity:
        """Tied layers have the same. A transpose or a slice of a weight has its address too."""
        return self.rows.data_ptr(), self.rows.shape, self.rows.stride(), self.rows.dtype


def find_layers(program: ExportedProgram) -> list[Layer]:
    """In the order in which they run."""
    return list(_layers_in(program, program.graph, {node: node for node in program.graph.nodes}))


def _layers_in(program: ExportedProgram, graph: fx.Graph, outermost: Mapping[fx.Node, fx.Node]) -> Iterator[Layer]:
    """`outermost` has the nodes of `graph` that stand for one of the program's own."""
    for node in graph.nodes:
        if layer := _as_layer(program, node, outermost):
            yield layer
        for body, captured in bodies_of(node):
            passed = {inner: outermost[outer] for inner, outer in captured.items() if outer in outermost}
            # A body is handed its weights dequantized, as rows.
            layers = (layer for layer in _layers_in(program, body, passed) if not layer.signature.is_transposed)
            yield from (replace(layer, construct=node) for layer in layers)


def _swaps_last_axes(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.transpose.int and set(node.args[1:]) in ({-2, -1}, {1, 2})


def _as_layer(program: ExportedProgram, node: fx.Node, outermost: Mapping[fx.Node, fx.Node]) -> Layer | None:
    if (signature := _SIGNATURES.get(str(node.target))) is None or (node.kwargs and signature.kind is Kind.LINEAR):
        return None
    argument, is_transposed = node.args[signature.weight], signature.is_transposed
    if not isinstance(argument, fx.Node) or argument not in outermost:
        return None
    argument = outermost[argument]
    example, path = argument.meta["val"], [argument]
    if signature.kind is Kind.EXPERTS and _swaps_last_axes(argument):
        path, is_transposed = [argument, argument.all_input_nodes[0]], False
    path.append(widened_weight(path[-1]))
    target = program.graph_signature.inputs_to_parameters.get(path[-1].name)
    if target is None or example.dim() != (3 if signature.kind is Kind.EXPERTS else 2):
        return None
    weight = program.state_dict[target].detach()
    return Layer(node, signature, tuple(dict.fromkeys(path)), weight.mT if is_transposed else weight, example.dtype)
