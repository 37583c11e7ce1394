"""Sees the tensors of other libraries as numpy arrays, with no copy and without importing those libraries."""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.serialization.dtypes import NUMPY_DTYPES

_DLPACK_VERSION = (1, 0)
_HOST_DEVICES = (1, 3, 11)  # DLPack's codes for the CPU, and for the host memory that CUDA and ROCm pin
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Borrowed:
    """The memory of a DLPack object, whose capsule frees it. `np.from_dlpack` would refuse bfloat16."""

    def __init__(self, value: Any) -> None:
        try:
            self._capsule = value.__dlpack__(max_version=_DLPACK_VERSION)
        except TypeError:  # it is older than version 1
            self._capsule = value.__dlpack__()
        name = _capsule_name(self._capsule)
        address = _capsule_address(self._capsule, name)
        versioned = _VersionedTensor.from_address(address) if name == b"dltensor_versioned" else None
        tensor = versioned.tensor if versioned else _Tensor.from_address(address)
        if tensor.device[0] not in _HOST_DEVICES:
            raise TypeError("it is in the memory of another device. Copy it to the CPU first")
        kind = _KINDS.get(tensor.kind)
        dtype = NUMPY_DTYPES.get(kind if kind == "bool" else f"{kind}{tensor.bits}")
        if dtype is None or tensor.lanes != 1:
            raise TypeError("its elements are not real numbers of 8 to 64 bits")
        self.dtype = dtype
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data + tensor.offset, bool(versioned and versioned.flags & _READ_ONLY)),
            "typestr": f"=u{dtype.itemsize}",
            "shape": tuple(tensor.shape[: tensor.rank]),
            "strides": tuple(n * dtype.itemsize for n in tensor.strides[: tensor.rank]) if tensor.strides else None,
        }

    def array(self) -> NDArray[Any]:
        shape: Any = self.__array_interface__["shape"]
        return np.empty(shape, self.dtype) if 0 in shape else np.asarray(self).view(self.dtype)


def _is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def host_view(value: Any, is_for_writing: bool = False) -> Any:
    """An array of the same memory, for a torch tensor or a DLPack object. Anything else is returned as it is.

    So is what numpy can convert, even from another device, unless a copy would not do.
    """
    if isinstance(value, np.ndarray):
        return value
    if _is_torch_tensor(value):
        torch = sys.modules["torch"]
        tensor = value.detach() if value.requires_grad else value
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(NUMPY_DTYPES["bfloat16"])
        return tensor.resolve_neg().numpy()
    if hasattr(value, "__dlpack__") and (is_for_writing or not hasattr(value, "__array__")):
        return _Borrowed(value).array()
    return value


def note_change(value: Any) -> None:
    """After a write through its view. Autograd, and whatever else watches a tensor, goes by its version."""
    if _is_torch_tensor(value) and not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)
