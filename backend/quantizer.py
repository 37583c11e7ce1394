"""Applies `quantize=` to an exported program. It gives the graph and the numbers that torchao's `quantize_` would."""

from typing import Any, Literal, TypeAlias, get_args

import torch
from executorch.backends.transforms.utils import create_constant_placeholder, delete_constant_placeholder
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torchao.quantization import IntxUnpackedToInt8Tensor

from vkdelegate.backend.editing import Inserter
from vkdelegate.serialization.errors import ExportError, InputError

Recipe: TypeAlias = Literal["int8", "int4", "8da4w"]

GROUP_SIZE = 32
_aten = torch.ops.aten
# Where each operator has its weight. `addmm` is how GPT-2 and its kin spell a linear layer, with the weight transposed.
_WEIGHTS = {_aten.linear.default: 1, _aten.embedding.default: 0, _aten.addmm.default: 2}


def check_recipe(recipe: str | None) -> None:
    if recipe not in (None, *get_args(Recipe)):
        raise InputError(f"quantize must be one of {', '.join(get_args(Recipe))}, but is {recipe!r}")


def quantize_program(program: ExportedProgram, recipe: Recipe) -> None:
    """Quantize the linear and embedding layers. The model's own tensors are not touched."""
    parameters = program.graph_signature.inputs_to_parameters
    layers = [
        node
        for node in program.graph.nodes
        if node.target in _WEIGHTS
        and (weight := node.args[_WEIGHTS[node.target]]).name in parameters
        and weight.meta["val"].dim() == 2
        and not node.kwargs
    ]
    if not layers:
        raise ExportError("quantize= found no linear or embedding layer in floating point. Leave it out, or use PT2E")
    replaced = dict.fromkeys(node.args[_WEIGHTS[node.target]] for node in layers)
    stored: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    for node in layers:
        weight, is_transposed = (
            program.state_dict[parameters[node.args[_WEIGHTS[node.target]].name]],
            node.target is _aten.addmm.default,
        )
        rows = weight.T if is_transposed else weight
        # Tied layers share their codes. A transpose or a slice of a weight has its address too.
        if (key := (rows.data_ptr(), rows.shape, rows.stride(), rows.dtype)) not in stored:
            stored[key] = _store_codes(program, node.name, rows.contiguous(), recipe)
        _rewrite(node, stored[key], quantizes_input=recipe == "8da4w")
    for weight in (weight for weight in replaced if not weight.users):
        delete_constant_placeholder(program, weight)
    program.graph_module.recompile()


def _store_codes(program: ExportedProgram, name: str, weight: torch.Tensor, recipe: Recipe) -> tuple[Any, ...]:
    """The arguments of `dequantize_affine`. A row that groups do not divide has one scale."""
    is_grouped = recipe != "int8" and weight.shape[1] % GROUP_SIZE == 0
    block, limit = [1, GROUP_SIZE if is_grouped else weight.shape[1]], 128 if recipe == "int8" else 8
    quantized = IntxUnpackedToInt8Tensor.from_hp(weight.detach(), block, getattr(torch, f"int{limit.bit_length()}"))
    with program.graph.inserting_before(next(iter(program.graph.nodes))):
        codes, scale, zero = (
            create_constant_placeholder(
                program, program.graph, f"{name}_{part}", InputKind.PARAMETER, getattr(quantized, part)
            )
            for part in ("qdata", "scale", "zero_point")
        )
    return codes, block, scale, zero, torch.int8, -limit, limit - 1, weight.dtype


def _rewrite(node: fx.Node, arguments: tuple[Any, ...], quantizes_input: bool) -> None:
    insert, ops = Inserter(node), torch.ops.torchao
    weight = insert.call(ops.dequantize_affine.default, *arguments)
    if node.target is _aten.embedding.default:
        node.update_arg(0, weight)
        return
    x, bias = node.args[1::-1] if node.target is _aten.addmm.default else (*node.args, None)[0:3:2]
    assert isinstance(x, fx.Node)
    if quantizes_input:
        example, codes = x.meta["val"], (torch.int8, -128, 127)
        block = [1] * (example.dim() - 1) + [arguments[0].meta["val"].shape[1]]
        chosen = insert.call(ops.choose_qparams_affine.default, x, "ASYMMETRIC", block, *codes, None, None, torch.int8)
        scale, zero = insert.item(chosen, 0), insert.item(chosen, 1)
        quantized = insert.call(ops.quantize_affine.default, x, block, scale, zero, *codes)
        x = insert.call(ops.dequantize_affine.default, quantized, block, scale, zero, *codes, example.dtype)
    node.target, node.args = _aten.linear.default, (x, weight, bias)
