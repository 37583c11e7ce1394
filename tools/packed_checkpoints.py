"""Reads the layers of a GPTQ or AWQ checkpoint as codes. Both pack eight codes of 4 bits into each int32."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from vkdelegate.backend.compact import Codes
from vkdelegate.serialization.errors import ExportError
from vkdelegate.tools.checkpoints import Checkpoint
from vkdelegate.tools.compact_models import Stored, assemble

_BITS = 4
_MIDDLE = 8  # their codes are unsigned, and ours are signed
_IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of each code
_PARTS = ("qweight", "qzeros", "scales", "g_idx")


def packing_of(name: str, settings: Mapping[str, Any]) -> str:
    """From a `quantization_config`: "gptq", "gptq_v2" or "gemm", which is AWQ's."""
    method, bits = settings.get("quant_method", "an unnamed method"), settings.get("bits", _BITS)
    usual = "gemm" if method == "awq" else "gptq"
    packing = str(next(filter(None, map(settings.get, ("checkpoint_format", "version", "format"))), usual)).lower()
    if method not in ("gptq", "awq"):
        kind = method
    elif bits != _BITS:
        kind = f"{method} in {bits} bits"
    elif packing not in (usual, "gptq_v2"):
        kind = f"{method} in the format {packing}"
    else:
        return packing
    raise ExportError(
        f"{name} is quantized with {kind}, and only GPTQ and AWQ in 4 bits can be loaded. "
        "Export the model that it was made from, with --quantize"
    )


def load_packed(name: str, config: Any, packing: str, tensors: dict[str, torch.Tensor]) -> Checkpoint:
    weights: dict[str, Stored] = {}
    input_orders: dict[str, torch.Tensor] = {}
    for layer in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        parts = {part: tensors.pop(f"{layer}.{part}") for part in _PARTS if f"{layer}.{part}" in tensors}
        try:
            weights[f"{layer}.weight"], order = _codes(parts, packing)
        except (KeyError, RuntimeError, ValueError) as error:
            raise ExportError(f"{layer} of {name} is not a whole layer of 4 bits in even groups: {error}") from error
        if order is not None:
            input_orders[layer] = order
    checkpoint = assemble(name, config, {**tensors, **weights})
    layers = dict(checkpoint.model.named_modules())
    for layer, order in input_orders.items():
        if layer not in layers:
            raise ExportError(f"{layer} of {name} has its inputs in an order of its own (desc_act), as experts may not")
        layers[layer].register_buffer("input_order", order)
        layers[layer].register_forward_pre_hook(_reorder_input)
    # AutoGPTQ saves a bias of zeros for a layer that has none.
    return replace(
        checkpoint, left_over=[key for key in checkpoint.left_over if key not in tensors or tensors[key].any()]
    )


def _reorder_input(layer: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].index_select(-1, layer.input_order)


def _unpacked(words: torch.Tensor, nibbles: tuple[int, ...]) -> torch.Tensor:
    """Along the last axis."""
    return torch.stack([(words >> _BITS * nibble & 15).to(torch.int8) for nibble in nibbles], -1).flatten(-2)


def _codes(parts: Mapping[str, torch.Tensor], packing: str) -> tuple[Codes, torch.Tensor | None]:
    """Where groups are scattered over the inputs, the columns are sorted by group, and that order is given too."""
    if packing == "gemm":
        codes, zeros = (_unpacked(parts[part], _AWQ_ORDER).T for part in ("qweight", "qzeros"))
    else:
        codes, zeros = _unpacked(parts["qweight"].T, _IN_ORDER), _unpacked(parts["qzeros"], _IN_ORDER).T
    if packing == "gptq":
        zeros = (zeros + 1) & 15  # its first version stores them less one
    scales, columns = parts["scales"].T.float(), codes.shape[1]
    if zeros.shape != scales.shape or len(codes) != len(scales) or columns % scales.shape[1]:
        raise ValueError(f"its codes are {list(codes.shape)}, and its scales {list(scales.shape)}")
    contiguous, order = torch.arange(columns) // (columns // scales.shape[1]), None
    if "g_idx" in parts and not torch.equal(parts["g_idx"].long(), contiguous):
        groups, order = parts["g_idx"].long().sort(stable=True)
        if not torch.equal(groups, contiguous):
            raise ValueError("its groups differ in size")
        codes = codes[:, order]
    return Codes((codes - _MIDDLE).contiguous(), scales.contiguous(), (zeros - _MIDDLE).contiguous(), _BITS), order
