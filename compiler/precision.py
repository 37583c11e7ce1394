"""Which single-precision tensors `precision="fp16"` stores in half.

Only activations are halved: what a matmul, convolution or norm reads or makes, and what follows from that or
from half weights. What would overflow or lose its meaning stays single: sums, arithmetic on inputs alone
(positions, angles, masks), and anything that carries a number beyond half's range.
"""

import math
from collections.abc import Sequence

from vkdelegate.compiler.ir import Attention, Field, Kept, Pointwise, Reduce, Source, Tensor, tensors_read
from vkdelegate.compiler.scalar import Const, Load, Op, Scalar
from vkdelegate.serialization.dtypes import FLOATS, HALF_MAX
from vkdelegate.serialization.graph import Precision

_SHRINKING = frozenset({"rsqrt", "exp", "sigmoid", "tanh", "log", "log1p", "sin", "cos", "erf", "erfc"})


class HalfPolicy:
    """Decides for each stored tensor, in topological order."""

    def __init__(self, precision: Precision) -> None:
        self._is_enabled = precision == "fp16"
        self._activations: set[Tensor] = set()
        self._precise: set[Tensor] = set()  # single, until a kernel makes an activation of them
        self._huge: set[Tensor] = set()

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
        is_sum = isinstance(tensor, Reduce) and tensor.operation in ("add", "mul")
        reads = tensors_read(fields)
        reads_activation, reads_precise = (not group.isdisjoint(reads) for group in (self._activations, self._precise))
        if isinstance(tensor, Pointwise | Reduce) and self._is_huge(fields[0].body, {}):
            self._huge.add(tensor)
        elif (reads_activation or reads_precise) and (is_sum or (type(tensor) is Pointwise and not reads_activation)):
            self._precise.add(tensor)
        elif reads_activation or reads_precise:
            self._activations.add(tensor)
            if self._is_enabled and tensor.dtype == "float32" and not isinstance(tensor, Kept):
                return "float16"
        return tensor.dtype

    def allows_half_operands(self, tensor: Tensor, fields: Sequence[Field]) -> bool:
        """Whether a matmul or attention may round what it multiplies to half."""
        operands = fields[:3] if isinstance(tensor, Attention) else fields
        if all(operand.body.dtype == "float16" for operand in operands):
            return True
        is_safe = not self._huge.intersection(tensors_read(operands))
        is_single = all(operand.body.dtype == "float32" for operand in operands)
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
