"""Applies `quantize=` to an exported program. Without calibration it gives the graph and numbers of torchao."""

from collections.abc import Collection, Sequence
from typing import Any, get_args

import torch
from executorch.backends.transforms.utils import create_constant_placeholder, delete_constant_placeholder
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from vkdelegate.backend.calibration import Sample
from vkdelegate.backend.compact import Codes
from vkdelegate.backend.editing import Inserter
from vkdelegate.backend.layers import Identity, Kind, Layer, find_layers
from vkdelegate.backend.progress import counted
from vkdelegate.backend.rehearsal import Rehearsal
from vkdelegate.backend.rounding import compensated_codes, nearest_codes
from vkdelegate.serialization.errors import ExportError, InputError
from vkdelegate.serialization.graph import Recipe

_aten, _torchao = torch.ops.aten, torch.ops.torchao


def check_recipe(recipe: str | None, is_calibrated: bool = False) -> None:
    if recipe not in (None, *get_args(Recipe)):
        raise InputError(f"quantize must be one of {', '.join(get_args(Recipe))}, but is {recipe!r}")
    if is_calibrated and recipe in (None, "int8"):
        raise InputError("calibration is for weights of 4 bits. Quantize with int4, or leave it out")


@torch.no_grad()
def quantize_program(program: ExportedProgram, recipe: Recipe, samples: Sequence[Sample] = ()) -> None:
    """Quantize the linear layers, experts and embeddings, calibrated on any `samples`. The model is not touched."""
    layers = find_layers(program)
    if not layers:
        raise ExportError("quantize= found no linear or embedding layer in floating point. Leave it out, or use PT2E")
    in_8_bits = layers if recipe == "int8" else _ends(layers) if recipe == "int4-mixed" or samples else []
    codes = _codes_by_identity(program, layers, {layer.identity for layer in in_8_bits}, samples)
    stored: dict[Identity, tuple[Any, ...]] = {}
    for layer in layers:
        if layer.identity not in stored:
            name = f"{layer.node.name}_{len(stored)}"  # nodes of different bodies may have one name
            stored[layer.identity] = _store(program, name, codes[layer.identity])
        _rewrite(layer, stored[layer.identity], quantizes_input=recipe == "8da4w")
    _drop_unused(program, {node for layer in layers for node in layer.weight_nodes})
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            module.recompile()


def _codes_by_identity(
    program: ExportedProgram, layers: Sequence[Layer], in_8_bits: Collection[Identity], samples: Sequence[Sample]
) -> dict[Identity, Codes]:
    rehearsal, codes = Rehearsal(program, samples), dict[Identity, Codes]()
    for layer in counted("Calibrating" if samples else "Quantizing", layers):
        key = layer.identity
        if samples and key not in in_8_bits and not layer.construct:
            if key not in codes:
                codes[key] = compensated_codes(layer.rows, layer.dtype, rehearsal.inputs_of(layer))
            rehearsal.run_rounded(layer, codes[key].dequantized())
        elif key not in codes:
            codes[key] = nearest_codes(layer.rows, layer.dtype, 8 if key in in_8_bits else 4)
    return codes


def _ends(layers: Sequence[Layer]) -> list[Layer]:
    """A text model's embeddings and output layer, where 4 bits cost the most."""
    embeddings = [layer for layer in layers if layer.kind is Kind.EMBEDDING]
    return [*embeddings, layers[-1]] if embeddings else []


def _store(program: ExportedProgram, name: str, codes: Codes) -> tuple[Any, ...]:
    """The arguments of `dequantize_affine`."""
    parts = {"qdata": codes.codes, "scale": codes.scales, "zero_point": codes.zeros}
    with program.graph.inserting_before(next(iter(program.graph.nodes))):
        inputs = [
            create_constant_placeholder(program, program.graph, f"{name}_{part}", InputKind.PARAMETER, tensor)
            for part, tensor in parts.items()
        ]
    return codes.arguments(*inputs)


def _rewrite(layer: Layer, arguments: tuple[Any, ...], quantizes_input: bool) -> None:
    node, insert = layer.node, Inserter(layer.node)
    weight = _dequantized(layer, arguments)
    if layer.kind is Kind.EMBEDDING:
        node.update_arg(layer.signature.weight, weight)
    elif layer.kind is Kind.EXPERTS:
        node.update_arg(layer.signature.weight, insert.call(_aten.transpose.int, weight, -2, -1))
    else:
        x, bias = node.args[1::-1] if node.target is _aten.addmm.default else (*node.args, None)[0:3:2]
        assert isinstance(x, fx.Node)
        x = _through_8_bits(insert, x, layer.rows.shape[1]) if quantizes_input else x
        node.target, node.args = _aten.linear.default, (x, weight, bias)


def _dequantized(layer: Layer, arguments: tuple[Any, ...]) -> Any:
    """The weight, as a node of the layer's own graph."""
    construct, former = layer.construct, layer.weight_nodes[0]
    if not construct:
        return Inserter(layer.node).call(_torchao.dequantize_affine.default, *arguments)
    if construct in former.users:  # or a tied layer has seen to it
        construct.replace_input_with(former, Inserter(construct).call(_torchao.dequantize_affine.default, *arguments))
    return layer.node.args[layer.signature.weight]


def _through_8_bits(insert: Inserter, x: fx.Node, length: int) -> fx.Node:
    """With a scale and a zero point for each vector of this length."""
    example, codes = x.meta["val"], (torch.int8, -128, 127)
    block = [1] * (example.dim() - 1) + [length]
    chosen = insert.call(_torchao.choose_qparams_affine.default, x, "ASYMMETRIC", block, *codes, None, None, torch.int8)
    scale, zero = insert.item(chosen, 0), insert.item(chosen, 1)
    quantized = insert.call(_torchao.quantize_affine.default, x, block, scale, zero, *codes)
    return insert.call(_torchao.dequantize_affine.default, quantized, block, scale, zero, *codes, example.dtype)


def _drop_unused(program: ExportedProgram, nodes: set[fx.Node]) -> None:
    for node in reversed(program.graph.nodes):
        if node in nodes and not node.users:
            if node.op == "placeholder":
                delete_constant_placeholder(program, node)
            else:
                program.graph.erase_node(node)
