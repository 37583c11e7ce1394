"""Stores a partition's weights in the .pte's named data, once each, and without copying the large ones."""

import gc
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir._serialize._cord import FileBackedData
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.lowered_backend_module import get_lowered_submodules

from vkdelegate.serialization.dtypes import HALF_MAX
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.graph import Precision, WeightData

_ALIGNMENT = 16
_PIECE_ELEMENTS = 1 << 20
_BYTES_WORTH_A_COLLECTION = 1 << 25
_INT4 = range(-8, 8)


def may_be_halved(tensor: torch.Tensor, dtype: str) -> bool:
    """Vectors (biases, statistics, frequencies) are tiny, and sensitive to rounding."""
    return dtype == "float32" and sum(size > 1 for size in tensor.shape) > 1


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.contiguous().view(-1).split(_PIECE_ELEMENTS) if tensor.numel() else ()


def _encoded(tensor: torch.Tensor, dtype: str) -> Iterator[bytes]:
    for piece in _pieces(tensor):
        if dtype == "int4":
            nibbles = torch.nn.functional.pad(piece, (0, len(piece) % 2)) & 15
            stored = nibbles[::2] | nibbles[1::2] << 4
        else:
            stored = piece.to(getattr(torch, dtype))
        yield stored.flatten().view(torch.uint8).numpy().tobytes()


class _EncodedOnWriting(FileBackedData):
    """The one kind of data that ExecuTorch does not hold in memory. Here a tensor takes the file's place."""

    def __init__(self, tensor: torch.Tensor, dtype: str) -> None:
        self._tensor, self._dtype, self._version = tensor, dtype, tensor._version
        self._size, self._finalizer, hasher = 0, None, hashlib.sha256()
        for piece in self._read():
            hasher.update(piece)
            self._size += len(piece)
        self._sha256 = hasher.digest()

    def prefix(self, size: int) -> bytes:
        return next(self._read())[:size]

    def to_bytes(self) -> bytes:
        return b"".join(self._read())

    def write_to_file(self, outfile: Any) -> None:
        for piece in self._read():
            outfile.write(piece)

    def _read(self) -> Iterator[bytes]:
        if self._tensor._version != self._version:
            raise ExportError("a weight was changed after the program was lowered. Write the file first")
        return _encoded(self._tensor, self._dtype)


def stored_bytes(data: Any) -> memoryview:
    """Of one of a store's buffers."""
    return memoryview(data.to_bytes() if isinstance(data, FileBackedData) else data)


def store_weight(
    store: NamedDataStore,
    tensor: torch.Tensor,
    dtype: str,
    precision: Precision,
    file: str | None = None,
    is_halved: bool = False,
) -> WeightData:
    """`dtype` is the graph's, to which `tensor` is widened. `file` names a .ptd to store it in instead."""
    may_wait = isinstance(tensor, torch.nn.Parameter) and tensor.numel() > _PIECE_ELEMENTS and not tensor.is_inference()
    tensor = tensor.detach().cpu()
    exceeds_half = (
        precision != "fp32"
        and dtype == "float32"
        and any(float(piece.nan_to_num(0.0, 0.0, 0.0).abs().max()) > HALF_MAX for piece in _pieces(tensor))
    )
    if is_halved and not exceeds_half:
        dtype = "float16"
    if dtype == "int8" and tensor.numel() and int(tensor.min()) in _INT4 and int(tensor.max()) in _INT4:
        dtype = "int4"
    # A buffer is copied now, since running the model may change it before the file is written.
    data = _EncodedOnWriting(tensor, dtype) if may_wait else b"".join(_encoded(tensor, dtype))
    key = (hashlib.sha256(data).digest() if isinstance(data, bytes) else data.sha256()).hex()
    store.add_named_data(key, data, _ALIGNMENT, file)
    return WeightData(key, dtype, exceeds_half)


def release_weights(written: ExecutorchProgramManager) -> None:
    """The caches of torch and ExecuTorch keep each lowered module for as long as the process lives."""
    released = 0
    for method in written.methods:
        for _, lowered, _ in get_lowered_submodules(written.exported_program(method).graph_module):
            lowered.original_module.state_dict.clear()
            lowered.original_module.constants.clear()
            if lowered.named_data_store_output:
                released += sum(map(len, lowered.named_data_store_output.buffers))
                lowered.named_data_store_output.buffers.clear()
    if released > _BYTES_WORTH_A_COLLECTION:
        gc.collect()  # each trace leaves cycles that refer to the model
