"""What each tensor is used for, which says how much of its precision the model needs."""

from collections.abc import Sequence

from vkdelegate.compiler.ir.expressions import Field, Op, Scalar, Tensor, loads, walk
from vkdelegate.compiler.ir.primitives import Attention, Depthwise, Either, Matmul, Pointwise, Reduce, Scan
from vkdelegate.serialization.dtypes import FLOATS

# An error in the operand of these is as large in the result, however large the operand is.
_KEEPING_ABSOLUTE_ERROR = frozenset({"sin", "cos", "tan", "floor", "ceil", "trunc", "fmod", "unrounded"})
_POSITIONS = ("int32", "int64")


def is_arithmetic(tensor: Tensor) -> bool:
    """As opposed to a layer: a product, a norm, attention or a user's shader."""
    return isinstance(tensor, Pointwise | Either | Reduce | Scan)


def multiplied(tensor: Tensor) -> tuple[Field, ...]:
    """The operands of a product, a convolution or attention."""
    if isinstance(tensor, Attention):
        return tensor.queries, tensor.keys, tensor.values
    return tuple(tensor.operands.values()) if isinstance(tensor, Matmul | Depthwise) else ()


def _is_touchy(node: Scalar) -> bool:
    if not isinstance(node, Op) or node.arguments[0].dtype not in FLOATS:
        return False
    return node.name in _KEEPING_ABSOLUTE_ERROR or (node.name == "cast" and node.dtype in _POSITIONS)


class Uses:
    """Follows each tensor through arithmetic, as far as the next layer."""

    def __init__(self, order: Sequence[Tensor]) -> None:
        self.exact: set[Tensor] = set()  # angles, coordinates, attention's logits, and what single state takes in
        self.hidden: set[Tensor] = set()  # what a layer or state takes in
        self.before_exact: set[Tensor] = set()  # those, and what a product makes them from
        for reader in reversed(order):
            if reader in self.exact or (reader in self.before_exact and is_arithmetic(reader)):
                self.before_exact.update((reader, *reader.inputs))
            if reader in self.hidden or not is_arithmetic(reader) or reader.state:
                self.hidden.update(reader.inputs)
            bodies = reader.bodies
            is_single_state = reader.state is not None and reader.dtype == "float32"
            passes_on = is_single_state or (reader in self.exact and is_arithmetic(reader))
            touchy = bodies if passes_on else filter(_is_touchy, walk(*bodies))
            self.exact.update(load.tensor for load in loads(*touchy) if load.dtype in FLOATS)
