"""What a kernel family provides, and the helpers that several of them use."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.expressions import Field, SomeTensor, tensors_read
from vkdelegate.compiler.ir.layout import Storages
from vkdelegate.compiler.passes.fusion import FusedKernel
from vkdelegate.compiler.passes.sizes import Sample
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.symbolic import Dim, evaluate, exact_divide, upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.variants import Variant

# For the templates that compete, nanoseconds. For the others, any measure in which 1% more is 1% slower.
Costs: TypeAlias = dict[Variant, float]
# Not measured: enough that a variant which does without a feature is used only where the device lacks it.
FALLBACK_PENALTY = 2
_COST_OF_A_RANK = 0.1
_SLOW_SHARED_MEMORY = 16  # not measured: large enough that a mobile GPU multiplies in registers


@dataclass(frozen=True)
class Job:
    kernel: FusedKernel
    storages: Storages
    target: Target
    share: float = 1.0  # of the device; less where other matmuls run beside this one
    sample: Sample = field(default_factory=dict)
    allows_half_sums: bool = False

    def size(self, dim: Dim) -> int:
        """At the sample. That only ranks variants: each has to be right up to the symbols' bounds."""
        return evaluate(dim, self.sample)

    def primitive(self, kind: type[SomeTensor]) -> SomeTensor:
        assert isinstance(self.kernel.primitive, kind)
        return self.kernel.primitive

    def bits_read(self, operand: Field) -> int:
        """For each element of its largest input."""
        largest = max(tensors_read([operand]), key=lambda tensor: upper(tensor.numel), default=None)
        return BITS[self.storages[largest].dtype] if largest else BITS["float32"]

    @property
    def widest_vector(self) -> int:
        """Elements for each thread: enough for 16-byte accesses to the halves or singles that it touches."""
        touched = (*self.kernel.reads, *(write.tensor for write in self.kernel.writes))
        return 8 if any(BITS[self.storages[tensor].dtype] < 32 for tensor in touched) else 4

    def vector_width(self, size: Dim) -> int:
        """The widest useful vector that divides `size`."""
        return next(w for w in (8, 4, 2, 1) if w <= self.widest_vector and exact_divide(size, w) is not None)

    @property
    def resident_threads(self) -> int:
        """Roughly how many threads it takes to keep the device busy."""
        return self.target.compute_units * 512

    @property
    def shared_memory_penalty(self) -> float:
        """For a variant that passes its operands through shared memory."""
        return _SLOW_SHARED_MEMORY if self.target.register_tile_threads else 1

    def shuffle_span(self, variant: Variant) -> int:
        return shuffle_span(variant, self.target)


def shuffle_span(variant: Variant, target: Target) -> int:
    """How many neighbouring threads can exchange values without shared memory."""
    return target.subgroup_size if "subgroups" in variant.features else 1


@dataclass(frozen=True)
class Launch:
    groups: Dim
    threads: int
    work: int  # rough count of arithmetic operations
    constants: Mapping[str, Dim | str]  # become #defines
    options: Mapping[str, Any] = field(default_factory=dict)  # become template variables


def by_rank(variants: Iterable[Variant], key: Callable[[Variant], Any]) -> Costs:
    """For a family that can order its variants, but not tell their times."""
    return {variant: 1 + _COST_OF_A_RANK * rank for rank, variant in enumerate(sorted(variants, key=key))}


class Family(Protocol):
    TEMPLATES: tuple[str, ...]

    def candidates(self, job: Job) -> Costs:
        """The variants that are correct for the job and within the target's limits."""

    def registers(self, job: Job, variant: Variant) -> int:
        """For the values that one thread holds at once. Its addresses take more."""

    def launch(self, job: Job, variant: Variant, hooks: Hooks) -> Launch:
        """Define the template's hooks, and give everything else that it needs."""
