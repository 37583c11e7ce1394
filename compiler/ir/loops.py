"""Loops. Their body is no region: it is whatever depends on the loop's counter.

What passes from one step to the next, or out of the loop, lies in an array with a slot for each step. A carried value
has just two slots, which take turns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vkdelegate.compiler.ir.expressions import Field, Purpose, Slot, Tensor, cast
from vkdelegate.compiler.ir.operations import after
from vkdelegate.compiler.ir.primitives import Pointwise, for_purpose
from vkdelegate.serialization.symbolic import Dim, Shape, Symbol, upper

_TURNS = 2


@dataclass(frozen=True, eq=False, repr=False)
class SlotArray(Tensor):
    """Only names the memory. The tensors in its slots are what kernels read and write."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class SlotContents(Tensor):
    """What the `writers` have left in its slot. It takes no kernel."""

    loop: "Loop"
    writers: tuple[Field, ...]
    is_final: bool  # else it is read by the loop's body

    @cached_property
    def operands(self) -> dict[str, Field]:
        return {f"writer{number}": writer for number, writer in enumerate(self.writers)}

    def with_operands(self, change: Callable[[Field], Field]) -> "SlotContents":
        return replace(self, writers=tuple(map(change, self.writers)))


@dataclass(frozen=True)
class Loop:
    name: str  # unique in its graph
    steps: Dim

    @property
    def counter(self) -> Symbol:
        return Symbol(f"{self.name}.step", 0, max(upper(self.steps) - 1, 0))

    def carried(self, initial: Sequence[Tensor]) -> list[Tensor]:
        """The values at the start of a step."""
        step = self.counter.expr
        return [self._contents(first, first.shape, step % _TURNS, [first], False) for first in self._firsts(initial)]

    def results(
        self,
        initial: Sequence[Tensor],
        following: Sequence[Tensor],
        stacked: Sequence[Tensor] = (),
        goes_on: Tensor | None = None,
    ) -> list[Tensor]:
        """The carried values after the last step, and then each of `stacked` with all steps along a new first axis.

        With `goes_on`, all the steps are taken again for as long as that is true in the last. They must be even.
        """
        step, firsts = self.counter.expr, self._firsts(initial)
        nexts = [_in_slot(value, first.home, (step + 1) % _TURNS) for first, value in zip(firsts, following)]
        rows = [_in_slot(x, self._array(f"stack{n}", self.steps, x), step) for n, x in enumerate(stacked)]
        writers = [*firsts, *nexts, *rows]
        if goes_on is not None:
            # The counter keeps even a condition that never changes inside the loop.
            flag = after(cast(step, "int32"), cast(goes_on[()], "int32"))
            writers.append(for_purpose(Purpose.REPORT, Field((), flag)))
        return [
            *(self._contents(first, first.shape, self.steps % _TURNS, writers, True) for first in firsts),
            *(self._contents(row, row.home.shape, 0, writers, True) for row in rows),
        ]

    def _array(self, name: str, slots: Dim, like: Tensor) -> Tensor:
        return SlotArray((slots, *like.shape), like.dtype, f"{self.name}.{name}")

    def _firsts(self, initial: Sequence[Tensor]) -> list[Tensor]:
        return [_in_slot(x, self._array(f"carry{n}", _TURNS, x), 0) for n, x in enumerate(initial)]

    def _contents(self, beside: Tensor, shape: Shape, number: Dim, writers: Sequence[Tensor], is_final: bool) -> Tensor:
        fields, slot = tuple(writer.field for writer in writers), Slot(beside.home, number)
        return SlotContents(shape, beside.dtype, self, fields, is_final, purpose=Purpose.KEPT, slot=slot)


def _in_slot(value: Tensor, array: Tensor, number: Dim) -> Tensor:
    values = Field(value.shape, cast(value.field.body, array.dtype))
    return Pointwise(value.shape, array.dtype, values, purpose=Purpose.KEPT, slot=Slot(array, number))
