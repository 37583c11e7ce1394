"""The one list of supported operators."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from vkdelegate.compiler.ir import Tensor

# Called with the first result's dtype and shape, then with every argument in the order of the operator's
# schema. The results are converted to the dtypes that the graph declares.
Lowering = Callable[..., Tensor | Sequence[Tensor]]
AnyLowering = TypeVar("AnyLowering", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}

# Why operators whose names hold these words have no lowering. This only words the refusal.
_REASONS = {
    "it is a Fourier transform": ("fft",),
    "it draws random numbers": ("rand", "bernoulli", "multinomial", "uniform"),
    "it belongs to the backward pass": ("backward",),
    "the shape of its result depends on data": ("nonzero", "unique", "masked_select"),
    "its number sets a shape, or is a result of the model": ("_local_scalar_dense",),
}


def reason_for_missing(op: str, otherwise: str = "there is no lowering for this operator") -> str:
    found = (reason for reason, words in _REASONS.items() if any(word in op for word in words))
    return next(found, otherwise)


def lowers(*names: str) -> Callable[[AnyLowering], AnyLowering]:
    """Register for operators such as "relu" (the default ATen overload), "add.Tensor" or "library::op"."""

    def register(lowering: AnyLowering) -> AnyLowering:
        for name in names:
            namespace, _, op = name.rpartition("::")
            LOWERINGS[f"{namespace or 'aten'}.{op if '.' in op else op + '.default'}"] = lowering
        return lowering

    return register
