"""Groups stages into kernels: a pointwise joins the kernel that produces its input, as part of the epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from vkdelegate.compiler.ir.expressions import (
    Clamped,
    Field,
    Load,
    Purpose,
    Result,
    Scalar,
    Tensor,
    as_dim,
    loads,
    rewrite,
    tensors_read,
    walk,
)
from vkdelegate.compiler.ir.layout import Storages, bindings_for, turned_axes
from vkdelegate.compiler.ir.loops import Loop, SlotContents
from vkdelegate.compiler.ir.positions import axes, bind_axes, flatten, unflatten
from vkdelegate.compiler.ir.primitives import Matmul, Pointwise, Scatter
from vkdelegate.compiler.passes.few_rows import has_few_rows
from vkdelegate.compiler.passes.inlining import RESERVED_BINDINGS, Stage
from vkdelegate.compiler.passes.inversion import invert
from vkdelegate.compiler.passes.scopes import Scope
from vkdelegate.serialization.symbolic import Dim
from vkdelegate.serialization.target import Target

_MAX_EPILOGUE_NODES = 256
_MOST_MATRICES = 4  # the gates of an LSTM


@dataclass(frozen=True)
class Write:
    """Where an element goes and what it is, both in terms of the axes that the kernel walks."""

    tensor: Tensor
    index: tuple[Dim, ...]
    value: Scalar


@dataclass(frozen=True, eq=False)
class FusedKernel:
    stages: tuple[Stage, ...]  # one, or several matmuls of the same few rows
    writes: tuple[Write, ...]
    members: tuple[Stage, ...]  # those and every stage of the epilogue
    turned_axes: tuple[int, int] | None = None  # of a pointwise that is read along one and written along the other
    awaited: tuple[Tensor, ...] = ()  # see Stage

    @property
    def scope(self) -> Scope:
        return self.root.scope

    @property
    def root(self) -> Stage:
        return self.stages[0]

    @property
    def primitive(self) -> Tensor:
        return self.root.primitive

    @property
    def operands(self) -> tuple[Field, ...]:
        """What the template reads by itself, outside the epilogue."""
        is_all_epilogue = isinstance(self.primitive, Pointwise | Scatter) and not self.turned_axes
        return () if is_all_epilogue else tuple(x for stage in self.stages for x in stage.primitive.operands.values())

    @cached_property
    def epilogue_nodes(self) -> int:
        return sum(1 for _ in walk(*(write.value for write in self.writes)))

    @cached_property
    def faults(self) -> list[str]:
        """The messages with which it may fail a run."""
        bodies = (*(body for stage in self.stages for body in stage.primitive.bodies), *(w.value for w in self.writes))
        return [node.fault for node in walk(*bodies) if isinstance(node, Clamped) and node.fault]

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        addresses = [self.primitive.addresses] if isinstance(self.primitive, Scatter) else []
        epilogue = (load.tensor for load in loads(*(write.value for write in self.writes)))
        return tuple(dict.fromkeys((*tensors_read((*self.operands, *addresses)), *epilogue, *self.awaited)))


def fuse(stages: Sequence[Stage], storages: Storages, target: Target) -> list[FusedKernel]:
    """Kernels in an order that can run, without the writes that nothing reads."""
    kernels: dict[int, FusedKernel] = {}
    producer: dict[Tensor, int] = {}
    for number, stage in enumerate(_with_loops_together(_by_depth(stages))):
        # Everything else that the stage reads is ready before its latest producer, so no cycle can form.
        inputs = sorted({producer[t] for t in stage.inputs if t in producer})
        for latest in (inputs[-count:] for count in range(min(len(inputs), _MOST_MATRICES), 0, -1)):
            host = _merged(kernels, latest) if len(latest) > 1 else kernels[latest[0]]
            if host and (fused := _join(host, stage, storages, target)):
                break
        else:
            fused, latest = _start(stage, storages), [number]
        for absorbed in latest[:-1]:
            del kernels[absorbed]
        kernels[latest[-1]] = fused
        producer.update(dict.fromkeys((write.tensor for write in fused.writes), latest[-1]))

    needed: set[Tensor] = set()
    live = []
    for kernel in reversed(kernels.values()):
        writes = tuple(w for w in kernel.writes if w.tensor in needed or w.tensor.purpose.is_result)
        if writes:
            live.append(replace(kernel, writes=writes))
            needed.update(live[-1].reads)
    return live[::-1]


def _by_depth(stages: Sequence[Stage]) -> list[Stage]:
    """Constants first, then by the number of primitives upstream, so that a join lands on the longer branch."""
    depth: dict[Tensor, int] = {}
    for stage in stages:
        upstream = max((depth.get(tensor, 0) for tensor in stage.inputs), default=0)
        depth[stage.tensor] = 0 if stage.is_constant else upstream + (not isinstance(stage.tensor, Pointwise))
    return sorted(stages, key=lambda stage: (not stage.is_constant, depth[stage.tensor]))


def _with_loops_together(stages: Sequence[Stage]) -> list[Stage]:
    """A body goes after all that it reads from outside, so that none of that keeps its stages from joining."""
    ends: dict[Loop, int] = {}
    for number, stage in enumerate(stages):
        if isinstance(stage.primitive, SlotContents) and stage.primitive.is_final:
            ends.setdefault(stage.primitive.loop, number)

    def place(number: int) -> tuple[float, ...]:
        stage = stages[number]
        is_carried = isinstance(stage.primitive, SlotContents) and not stage.primitive.is_final
        return (*(ends.get(loop, len(stages)) - 0.5 for loop in stage.scope.loops), -1 if is_carried else number)

    return [stages[number] for number in sorted(range(len(stages)), key=place)]


def _start(stage: Stage, storages: Storages) -> FusedKernel:
    primitive, index, turned = stage.primitive, axes(stage.tensor.shape), None
    value: Scalar = Result(primitive.dtype, 0)
    if isinstance(primitive, Scatter):
        index, value = unflatten(as_dim(primitive.addresses.body), primitive.shape), primitive.values.body
    elif isinstance(primitive, Pointwise):
        turned = None if stage.is_constant else turned_axes(primitive.values, storages[stage.tensor], storages)
        value = value if turned else primitive.values.body
    return FusedKernel((stage,), (Write(stage.tensor, index, value),), (stage,), turned, stage.awaited)


def _merged(kernels: dict[int, FusedKernel], numbers: Sequence[int]) -> FusedKernel | None:
    """One kernel for products of the same rows, if nothing up to the last needs the results of another."""
    first, *others = parts = [kernels[number] for number in numbers]
    a = first.primitive
    if not isinstance(a, Matmul) or not has_few_rows(a) or sum(len(part.stages) for part in parts) > _MOST_MATRICES:
        return None
    for other in others:
        b = other.primitive
        if not isinstance(b, Matmul) or replace(a, b=b.b) is not b or not _run_together(first.root, other.root):
            return None
    for number in numbers:
        results = {write.tensor for write in kernels[number].writes}
        if any(results.intersection(k.reads) for later, k in kernels.items() if number < later <= numbers[-1]):
            return None

    def with_another(merged: FusedKernel, other: FusedKernel) -> FusedKernel:
        moved = (replace(w, value=rewrite(w.value, earlier_parts=len(merged.stages))) for w in other.writes)
        stages, members = merged.stages + other.stages, merged.members + other.members
        return FusedKernel(stages, (*merged.writes, *moved), members, awaited=merged.awaited + other.awaited)

    return reduce(with_another, others, first)


def _run_together(a: Stage, b: Stage) -> bool:
    return (a.is_constant, a.scope) == (b.is_constant, b.scope)


def _join(kernel: FusedKernel, stage: Stage, storages: Storages, target: Target) -> FusedKernel | None:
    tensor, primitive = stage.tensor, stage.primitive
    stands_alone = tensor.purpose in (Purpose.UPDATE, Purpose.TAP) or isinstance(
        kernel.primitive, Scatter | SlotContents
    )
    if not isinstance(primitive, Pointwise) or stands_alone:
        return None
    written = {write.tensor: write for write in kernel.writes}
    inner = [load for load in loads(primitive.values.body) if load.tensor in written]
    if not _run_together(stage, kernel.root) or not written.keys().isdisjoint(stage.awaited):
        return None
    if any(load.mask or load.children or load.tensor.numel != tensor.numel for load in inner):
        return None

    def flat(source: Tensor, index: Sequence[Dim]) -> Dim:
        return flatten(index, source.shape)

    anchor = inner[0]
    index = invert(flat(anchor.tensor, anchor.index), tensor.shape, flat(anchor.tensor, written[anchor.tensor].index))
    if index is None:
        return None
    positions = bind_axes(tensor.shape, index)
    for load in inner[1:]:
        moved, own = rewrite(load, positions), written[load.tensor].index
        if not isinstance(moved, Load) or flat(load.tensor, moved.index) != flat(load.tensor, own):
            return None

    def forward(load: Load) -> Scalar:
        return written[load.tensor].value if load.tensor in written else load

    value = rewrite(primitive.values.body, positions, on_load=forward)
    writes, members = (*kernel.writes, Write(tensor, index, value)), (*kernel.members, stage)
    fused = replace(kernel, writes=writes, members=members, awaited=kernel.awaited + stage.awaited)
    bindings = bindings_for((*fused.reads, *(write.tensor for write in fused.writes)), storages, target)
    fits = bindings + RESERVED_BINDINGS <= target.max_bindings and fused.epilogue_nodes <= _MAX_EPILOGUE_NODES
    return fused if fits else None
