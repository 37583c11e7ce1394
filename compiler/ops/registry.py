"""The one list of supported operators."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from vkdelegate.compiler.ir import Tensor

# Called with the first result's dtype and shape, then with every argument in the order of the operator's
# schema. The results are converted to the dtypes that the graph declares.
Lowering = Callable[..., Tensor | Sequence[Tensor]]
AnyLowering = TypeVar("AnyLowering", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[AnyLowering], AnyLowering]:
    """Register for operators such as "relu" (the default ATen overload), "add.Tensor" or "library::op"."""

    def register(lowering: AnyLowering) -> AnyLowering:
        for name in names:
            namespace, _, op = name.rpartition("::")
            LOWERINGS[f"{namespace or 'aten'}.{op if '.' in op else op + '.default'}"] = lowering
        return lowering

    return register
