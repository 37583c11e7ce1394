"""The order of a traced tensor's axes in memory. The GPU's tensors are row-major, and PyTorch's need not be."""

import torch


def _hinted(sizes: tuple[int | torch.SymInt, ...]) -> list[int]:
    """As in the call that was traced. To compare the symbols themselves would add guards."""
    return [(size.node.hint or 0) if isinstance(size, torch.SymInt) else size for size in sizes]


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes from the outermost. One of size 1, or that is expanded, keeps its place."""
    sizes, strides = _hinted(tuple(tensor.shape)), _hinted(tensor.stride())
    placed = [axis for axis in range(tensor.dim()) if sizes[axis] > 1 and strides[axis]]
    outermost_first = iter(sorted(placed, key=lambda axis: -strides[axis]))
    return [next(outermost_first) if axis in placed else axis for axis in range(tensor.dim())]


def is_row_major(tensor: torch.Tensor) -> bool:
    """Whether its storage, from the start, is its elements in order."""
    sizes, strides = _hinted(tuple(tensor.shape)), _hinted(tensor.stride())
    dense = torch.empty(sizes, device="meta").stride()
    is_dense = all(size == 1 or stride == wanted for size, stride, wanted in zip(sizes, strides, dense))
    return is_dense and isinstance(offset := tensor.storage_offset(), int) and offset == 0
