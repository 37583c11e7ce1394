"""Element types, which are named as PyTorch names them."""

from typing import Any

import ml_dtypes
import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
DTYPES = ("bool", *INTEGERS, *FLOATS)
# Only at the edge of a graph. Inside it, such a tensor is float32, with one more axis for the two parts.
COMPLEX = "complex64"

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in (*DTYPES, COMPLEX)
}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY_DTYPES.items()}
# Weights may also be stored as "int4": two to a byte, the first in the low half.
BITS = {"int4": 4, **{name: ITEMSIZE[name] * 8 for name in DTYPES}}
HALF_MAX = 65504.0
