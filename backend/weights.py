"""Stores a partition's weights in the .pte's named data, once each."""

import hashlib

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore

from vkdelegate.backend.translator import dtype_name
from vkdelegate.serialization.dtypes import HALF_MAX
from vkdelegate.serialization.graph import Precision, WeightData

_ALIGNMENT = 16


def may_be_halved(tensor: torch.Tensor) -> bool:
    """Vectors (biases, statistics, frequencies) are tiny, and sensitive to rounding."""
    return tensor.dtype == torch.float32 and sum(size > 1 for size in tensor.shape) > 1


def store_weight(
    store: NamedDataStore, tensor: torch.Tensor, precision: Precision, file: str | None = None, is_halved: bool = False
) -> WeightData:
    """`file` names a .ptd to store it in instead."""
    tensor = tensor.detach().cpu()
    exceeds_half = False
    if precision != "fp32" and tensor.dtype == torch.float32 and tensor.numel():
        exceeds_half = bool(tensor.nan_to_num(0.0, 0.0, 0.0).abs().max() > HALF_MAX)
    if is_halved and not exceeds_half:
        tensor = tensor.half()
    dtype = dtype_name(tensor.dtype)
    if dtype == "int8" and tensor.numel() and tensor.min() >= -8 and tensor.max() <= 7:
        nibbles = torch.nn.functional.pad(tensor.flatten(), (0, tensor.numel() % 2)) & 15
        tensor, dtype = nibbles[::2] | nibbles[1::2] << 4, "int4"
    data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    key = hashlib.sha256(data).hexdigest()
    store.add_named_data(key, data, _ALIGNMENT, file)
    return WeightData(key, dtype, exceeds_half)
