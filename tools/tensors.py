"""Between torch and numpy, which has bfloat16 only through ml_dtypes."""

from typing import Any

import numpy as np
import torch

from vkdelegate.runtime.execution.executable import Array
from vkdelegate.serialization.dtypes import NUMPY_DTYPES


def to_array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:
        return value.detach().float().numpy().astype(NUMPY_DTYPES["bfloat16"])
    return value.detach().numpy()


def to_tensor(array: Array) -> torch.Tensor:
    is_bfloat = array.dtype == NUMPY_DTYPES["bfloat16"]
    return torch.tensor(array.astype(np.float32)).bfloat16() if is_bfloat else torch.tensor(np.array(array, order="C"))
