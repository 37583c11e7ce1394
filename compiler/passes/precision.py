"""Which single-precision tensors `precision="fp16"` stores in half.

Only activations are halved: what a matmul, convolution or norm reads or makes, and what follows from that or
from half weights. What would overflow or lose its meaning stays single: sums, arithmetic on inputs alone
(positions, angles, masks), an input with something added, whatever becomes an angle, a coordinate or single state,
arithmetic after the last layer, and anything that carries a number beyond half's range or comes from a module that the
user keeps in single.
"""

import math
from collections.abc import Container, Iterable, Sequence

from vkdelegate.compiler.ir.expressions import (
    Const,
    Load,
    Op,
    Purpose,
    Scalar,
    Select,
    Tensor,
    loads,
    tensors_read,
)
from vkdelegate.compiler.ir.loops import SlotContents
from vkdelegate.compiler.ir.primitives import Attention, Fourier, Matmul, Pointwise, Reduce, Scan, Source
from vkdelegate.compiler.passes.uses import Uses, is_arithmetic, multiplied
from vkdelegate.serialization.dtypes import FLOATS, HALF_MAX
from vkdelegate.serialization.graph import Precision

_SHRINKING = frozenset({"rsqrt", "exp", "sigmoid", "tanh", "log", "log1p", "sin", "cos", "erf", "erfc"})
_LAYER_WEIGHTS = ("float16", "int8", "uint8", "int4")
_KEEPING_OFFSETS = frozenset({"add", "sub", "neg", "cast", "where", "max", "min", "after"})


def _is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, Attention) and tensor.splits > 1


class HalfPolicy:
    """Decides for each stored tensor, in topological order."""

    def __init__(self, precision: Precision, order: Sequence[Tensor], kept_single: Iterable[Tensor]) -> None:
        self._is_enabled = precision != "fp32"
        self._kept_single = set(kept_single)
        self._activations: set[Tensor] = set()
        self._precise: set[Tensor] = set()  # single, until a kernel makes an activation of them
        self._huge: set[Tensor] = set()
        self._offsets: set[Tensor] = set()  # an input plus activations, which may be far smaller than it
        self._uses = Uses(order if self._is_enabled else ())

    def note(self, tensor: Tensor, inlined: Container[Tensor]) -> None:
        """A tensor takes over the user's choice for whatever is computed inside it."""
        if any(source in self._kept_single and source in inlined for source in tensor.inputs):
            self._kept_single.add(tensor)

    def stored_dtype(self, tensor: Tensor, closed: Tensor) -> str:
        """`closed` is the tensor as its stage computes it."""
        if isinstance(tensor, Source):
            data = tensor.value.data
            if data and data.exceeds_half:
                self._huge.add(tensor)
            elif data and data.dtype in _LAYER_WEIGHTS and (data.dtype == "float16" or tensor.rank > 1):
                self._activations.add(tensor)
            elif tensor.dtype in FLOATS and tensor.kind != "weight":
                self._precise.add(tensor)
                self._offsets.add(tensor)
            return data.dtype if data else tensor.dtype
        if isinstance(tensor, SlotContents) and not tensor.is_final:
            self._precise.add(tensor)  # like an input, since what the steps will make of it is yet to be seen
            self._offsets.add(tensor)
            return tensor.dtype
        if tensor in self._kept_single or isinstance(tensor, Fourier):  # a spectrum spans more than half's range
            self._huge.add(tensor)
            return tensor.dtype
        if (isinstance(tensor, Matmul) and tensor.is_on_codes) or _is_split(tensor):
            self._precise.add(tensor)  # partial results, which are yet to be scaled
            return tensor.dtype
        is_sum = isinstance(tensor, Reduce | Scan) and tensor.operation in ("add", "mul")
        # Layers round what they read, so what is laid out for one may as well be half.
        is_plain = is_arithmetic(tensor) and tensor.purpose is not Purpose.ROWS
        reads = closed.inputs
        reads_activation, reads_precise = (not group.isdisjoint(reads) for group in (self._activations, self._precise))
        if is_plain and not is_sum and self._keeps_an_offset(closed.bodies[0], {}):
            self._offsets.add(tensor)

        if isinstance(closed, Pointwise | Reduce) and self._is_huge(closed.values.body, {}):
            self._huge.add(tensor)
        elif (reads_activation and is_sum) or (
            reads_precise and not reads_activation and (is_plain or tensor in self._uses.before_exact)
        ):
            self._precise.add(tensor)
        elif reads_activation or reads_precise:
            self._activations.add(tensor)
            is_last = is_plain and tensor not in self._uses.hidden
            stays = tensor in self._uses.exact or is_last or tensor in self._offsets or tensor.purpose.is_kept
            if self._is_enabled and tensor.dtype == "float32" and not stays:
                return "float16"
        return tensor.dtype

    def _keeps_an_offset(self, node: Scalar, known: dict[Scalar, bool]) -> bool:
        if node not in known:
            if isinstance(node, Load):
                known[node] = node.tensor in self._offsets
            elif isinstance(node, Op) and node.name in ("mul", "div"):
                scaled, factor = node.operands
                pairs = [(scaled, factor), (factor, scaled)] if node.name == "mul" else [(scaled, factor)]
                known[node] = any(self._keeps_an_offset(a, known) and not self._reads_activation(b) for a, b in pairs)
            else:
                passes_on = isinstance(node, Select) or (isinstance(node, Op) and node.name in _KEEPING_OFFSETS)
                floats = (operand for operand in node.operands if operand.dtype in FLOATS)
                known[node] = passes_on and any(self._keeps_an_offset(operand, known) for operand in floats)
        return known[node]

    def _reads_activation(self, node: Scalar) -> bool:
        return any(load.tensor in self._activations for load in loads(node))

    def allows_half_operands(self, tensor: Tensor, closed: Tensor) -> bool:
        """Whether a matmul or attention may round what it multiplies to half."""
        if isinstance(tensor, Matmul) and tensor.is_on_codes:
            return self._is_enabled and tensor not in self._kept_single
        operands = multiplied(closed)
        if operands and all(operand.body.dtype == "float16" for operand in operands):
            return True
        is_safe = not self._huge.intersection(tensors_read(operands))
        is_single = all(operand.body.dtype in ("float32", "float16") for operand in operands)
        is_partial = _is_split(tensor) and tensor in self._precise and not self._activations.isdisjoint(closed.inputs)
        return self._is_enabled and is_single and is_safe and (is_partial or tensor in self._activations)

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
