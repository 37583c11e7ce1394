"""Which single-precision tensors `precision="fp16"` stores in half.

Only activations are halved: what a matmul, convolution or norm reads or makes, and what follows from that or
from half weights. What would overflow or lose its meaning stays single: sums, arithmetic on inputs alone
(positions, angles, masks), and anything that carries a number beyond half's range or comes from a
module that the user keeps in single.
"""

import math
from collections.abc import Container, Iterable, Sequence

from vkdelegate.compiler.ir import (
    Attention,
    Dequantized,
    Field,
    IntegerMatmul,
    Kept,
    Pointwise,
    Reduce,
    Scatter,
    Source,
    Tensor,
    VectorAttention,
    tensors_read,
)
from vkdelegate.compiler.scalar import Const, Load, Op, Scalar
from vkdelegate.serialization.dtypes import FLOATS, HALF_MAX
from vkdelegate.serialization.graph import Precision

_SHRINKING = frozenset({"rsqrt", "exp", "sigmoid", "tanh", "log", "log1p", "sin", "cos", "erf", "erfc"})


class HalfPolicy:
    """Decides for each stored tensor, in topological order."""

    def __init__(self, precision: Precision, kept_single: Iterable[Tensor]) -> None:
        self._is_enabled = precision == "fp16"
        self._kept_single = set(kept_single)
        self._activations: set[Tensor] = set()
        self._precise: set[Tensor] = set()  # single, until a kernel makes an activation of them
        self._huge: set[Tensor] = set()

    def note(self, tensor: Tensor, inlined: Container[Tensor]) -> None:
        """A tensor takes over the user's choice for whatever is computed inside it."""
        if any(source in self._kept_single and source in inlined for source in tensor.inputs):
            self._kept_single.add(tensor)

    def stored_dtype(self, tensor: Tensor, fields: Sequence[Field]) -> str:
        if isinstance(tensor, Source):
            data = tensor.value.data
            if data and data.exceeds_half:
                self._huge.add(tensor)
            elif data and data.dtype == "float16":
                self._activations.add(tensor)
            elif tensor.dtype in FLOATS and tensor.kind != "weight":
                self._precise.add(tensor)
            return data.dtype if data else tensor.dtype
        if tensor in self._kept_single:
            self._huge.add(tensor)
            return tensor.dtype
        if isinstance(tensor, IntegerMatmul) or (isinstance(tensor, VectorAttention) and tensor.shape[1] != 1):
            self._precise.add(tensor)  # partial results, which are yet to be scaled
            return tensor.dtype
        is_sum = isinstance(tensor, Reduce) and tensor.operation in ("add", "mul")
        is_arithmetic = type(tensor) in (Pointwise, Dequantized, Reduce)
        reads = tensors_read(fields)
        reads_activation, reads_precise = (not group.isdisjoint(reads) for group in (self._activations, self._precise))
        if isinstance(tensor, Pointwise | Reduce) and self._is_huge(fields[0].body, {}):
            self._huge.add(tensor)
        elif (reads_activation or reads_precise) and (is_sum or (is_arithmetic and not reads_activation)):
            self._precise.add(tensor)
        elif reads_activation or reads_precise:
            self._activations.add(tensor)
            if self._is_enabled and tensor.dtype == "float32" and not isinstance(tensor, Kept | Scatter):
                return "float16"
        return tensor.dtype

    def allows_half_operands(self, tensor: Tensor, fields: Sequence[Field]) -> bool:
        """Whether a matmul or attention may round what it multiplies to half."""
        if isinstance(tensor, IntegerMatmul):
            return self._is_enabled and tensor not in self._kept_single
        operands = fields[:3] if isinstance(tensor, Attention) else fields
        if all(operand.body.dtype == "float16" for operand in operands):
            return True
        is_safe = not self._huge.intersection(tensors_read(operands))
        is_single = all(operand.body.dtype in ("float32", "float16") for operand in operands)
        return self._is_enabled and is_single and is_safe and tensor in self._activations

    def _is_huge(self, node: Scalar, known: dict[Scalar, bool]) -> bool:
        if node not in known:
            if node.dtype not in FLOATS or (isinstance(node, Op) and node.name in _SHRINKING):
                known[node] = False
            elif isinstance(node, Const):
                known[node] = HALF_MAX < abs(node.value) < math.inf
            elif isinstance(node, Load):
                known[node] = node.tensor in self._huge
            else:
                operands = node.operands[:1] if isinstance(node, Op) and node.name == "div" else node.operands
                known[node] = any(self._is_huge(operand, known) for operand in operands)
        return known[node]
