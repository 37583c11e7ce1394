"""The one list of supported operators."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from vkdelegate.compiler.ir.expressions import Tensor

# Called with the first result's dtype and shape, then with every argument in the order of the operator's
# schema. The results are converted to the dtypes that the graph declares.
Lowering = Callable[..., Tensor | Sequence[Tensor]]
AnyLowering = TypeVar("AnyLowering", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
# These take a tensor of rank 0, the result of `item()`, wherever their schema has a number.
TAKES_ITEMS: set[str] = set()
# These get the values of all their results in place of the first.
TAKES_ALL_RESULTS: set[str] = set()

# Why operators whose names hold these words have no lowering. This only words the refusal.
_REASONS = {
    "it draws random numbers": ("rand", "bernoulli", "multinomial", "uniform"),
    "it belongs to the backward pass": ("backward",),
    "its input sets no bound on the size of its result": ("bincount",),
}


def reason_for_missing(op: str) -> str:
    found = (reason for reason, words in _REASONS.items() if any(word in op for word in words))
    return next(found, "there is no lowering for this operator")


def lowers(
    *names: str, takes_items: bool = False, takes_all_results: bool = False
) -> Callable[[AnyLowering], AnyLowering]:
    """Register for operators such as "relu" (the default ATen overload), "add.Tensor" or "library::op"."""

    def register(lowering: AnyLowering) -> AnyLowering:
        for name in names:
            namespace, _, op = name.rpartition("::")
            overload = f"{namespace or 'aten'}.{op if '.' in op else op + '.default'}"
            LOWERINGS[overload] = lowering
            if takes_items:
                TAKES_ITEMS.add(overload)
            if takes_all_results:
                TAKES_ALL_RESULTS.add(overload)
        return lowering

    return register
