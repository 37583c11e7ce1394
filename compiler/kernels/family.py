"""What a kernel family provides, and the helpers that several of them use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.layout import Storages
from vkdelegate.compiler.passes.fusion import Kernel
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.symbolic import Dim, exact_divide
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.variants import Variant

PORTABLE_THREADS = 128  # every device allows workgroups of this size


@dataclass(frozen=True)
class Job:
    kernel: Kernel
    storages: Storages
    target: Target
    share: float = 1.0  # of the device; less where other matmuls run beside this one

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

    def shuffle_span(self, variant: Variant) -> int:
        """How many neighbouring threads can exchange values without shared memory."""
        return self.target.subgroup_size if "subgroups" in variant.features else 1


@dataclass(frozen=True)
class Launch:
    groups: Dim
    threads: int
    work: int  # rough count of arithmetic operations
    constants: Mapping[str, Dim | str]  # become #defines
    options: Mapping[str, Any] = field(default_factory=dict)  # become template variables


class Family(Protocol):
    def candidates(self, job: Job) -> list[Variant]:
        """The variants that are correct for the job and within the target's limits, the likely fastest first."""

    def launch(self, job: Job, variant: Variant, hooks: Hooks) -> Launch:
        """Define the template's hooks, and give everything else that it needs."""
