"""Groups stages into kernels: a pointwise joins the kernel that produces its input, as part of the epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vkdelegate.compiler.ir.layout import Storages, bindings_for, turned_axes
from vkdelegate.compiler.ir.primitives import (
    Check,
    Field,
    Matvec,
    Output,
    Pointwise,
    Scatter,
    Tap,
    Tensor,
    Update,
    axes,
    bind_axes,
    flatten,
    tensors_read,
    unflatten,
)
from vkdelegate.compiler.ir.scalar import Clamped, Load, Result, Scalar, as_dim, loads, rewrite, walk
from vkdelegate.compiler.passes.inlining import RESERVED_BINDINGS, Stage
from vkdelegate.compiler.passes.inversion import invert
from vkdelegate.serialization.symbolic import Dim
from vkdelegate.serialization.target import Target

_MAX_EPILOGUE_NODES = 256


@dataclass(frozen=True)
class Write:
    """Where an element goes and what it is, both in terms of the axes that the kernel walks."""

    tensor: Tensor
    index: tuple[Dim, ...]
    value: Scalar


@dataclass(frozen=True, eq=False)
class Kernel:
    stages: tuple[Stage, ...]  # one, or two matrix-vector products that share their vector
    writes: tuple[Write, ...]
    members: tuple[Stage, ...]  # those and every stage of the epilogue
    turned_axes: tuple[int, int] | None = None  # of a pointwise that is read along one and written along the other

    @property
    def root(self) -> Stage:
        return self.stages[0]

    @property
    def operands(self) -> tuple[Field, ...]:
        """What the template reads by itself, outside the epilogue."""
        is_all_epilogue = isinstance(self.root.tensor, Pointwise | Scatter) and not self.turned_axes
        return () if is_all_epilogue else tuple(item for stage in self.stages for item in stage.fields)

    @property
    def epilogue_nodes(self) -> int:
        return sum(1 for _ in walk(*(write.value for write in self.writes)))

    @property
    def faults(self) -> list[str]:
        """The messages with which it may fail a run."""
        bodies = (*(item.body for stage in self.stages for item in stage.fields), *(w.value for w in self.writes))
        return [node.fault for node in walk(*bodies) if isinstance(node, Clamped) and node.fault]

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        addresses = self.root.fields[1:] if isinstance(self.root.tensor, Scatter) else ()
        epilogue = (load.tensor for load in loads(*(write.value for write in self.writes)))
        return tuple(dict.fromkeys((*tensors_read((*self.operands, *addresses)), *epilogue)))


def fuse(stages: Sequence[Stage], storages: Storages, target: Target) -> list[Kernel]:
    """Kernels in an order that can run, without the writes that nothing reads."""
    kernels: dict[int, Kernel] = {}
    producer: dict[Tensor, int] = {}
    for number, stage in enumerate(_by_depth(stages)):
        # Everything else that the stage reads is ready before its latest producer, so no cycle can form.
        inputs = sorted({producer[t] for t in tensors_read(stage.fields) if t in producer})
        pair = len(inputs) > 1 and _paired(kernels, *inputs[-2:])
        if pair and (fused := _join(pair, stage, storages, target)):
            del kernels[inputs[-2]]
        elif not inputs or not (fused := _join(kernels[inputs[-1]], stage, storages, target)):
            fused, inputs = _start(stage, storages), [number]
        kernels[inputs[-1]] = fused
        producer.update(dict.fromkeys((write.tensor for write in fused.writes), inputs[-1]))

    needed: set[Tensor] = set()
    live = []
    for kernel in reversed(kernels.values()):
        writes = tuple(
            w for w in kernel.writes if w.tensor in needed or isinstance(w.tensor, Output | Check | Update | Scatter)
        )
        if writes:
            live.append(replace(kernel, writes=writes))
            needed.update(live[-1].reads)
    return live[::-1]


def _by_depth(stages: Sequence[Stage]) -> list[Stage]:
    """Constants first, then by the number of primitives upstream, so that a join lands on the longer branch."""
    depth: dict[Tensor, int] = {}
    for stage in stages:
        upstream = max((depth.get(tensor, 0) for tensor in tensors_read(stage.fields)), default=0)
        depth[stage.tensor] = 0 if stage.is_constant else upstream + (not isinstance(stage.tensor, Pointwise))
    return sorted(stages, key=lambda stage: (not stage.is_constant, depth[stage.tensor]))


def _start(stage: Stage, storages: Storages) -> Kernel:
    tensor, index, turned = stage.tensor, axes(stage.tensor.shape), None
    if isinstance(tensor, Scatter):
        index = unflatten(as_dim(stage.fields[1].body), tensor.shape)
    elif isinstance(tensor, Pointwise) and not stage.is_constant:
        turned = turned_axes(stage.fields[0], storages[tensor], storages)
    value = stage.fields[0].body if isinstance(tensor, Pointwise | Scatter) and not turned else Result(tensor.dtype, 0)
    return Kernel((stage,), (Write(tensor, index, value),), (stage,), turned)


def _paired(kernels: dict[int, Kernel], earlier: int, later: int) -> Kernel | None:
    """One kernel for two products of the same vector, if nothing up to the later needs the earlier's results."""
    first, second = kernels[earlier], kernels[later]
    a, b = first.root, second.root
    if not (isinstance(a.tensor, Matvec) and isinstance(b.tensor, Matvec)) or len(first.stages + second.stages) > 2:
        return None
    is_alike = (a.tensor.shape, a.tensor.epsilon, a.is_constant) == (b.tensor.shape, b.tensor.epsilon, b.is_constant)
    between = (kernel for number, kernel in kernels.items() if earlier < number <= later)
    results = {write.tensor for write in first.writes}
    if not is_alike or a.fields[::2] != b.fields[::2] or any(results.intersection(k.reads) for k in between):
        return None
    moved = (replace(write, value=rewrite(write.value, result_part=1)) for write in second.writes)
    return Kernel((a, b), (*first.writes, *moved), first.members + second.members)


def _join(kernel: Kernel, stage: Stage, storages: Storages, target: Target) -> Kernel | None:
    tensor = stage.tensor
    if not isinstance(tensor, Pointwise) or isinstance(tensor, Update | Tap) or isinstance(kernel.root.tensor, Scatter):
        return None
    written = {write.tensor: write for write in kernel.writes}
    inner = [load for load in loads(stage.fields[0].body) if load.tensor in written]
    if stage.is_constant != kernel.root.is_constant or any(
        load.mask or load.children or load.tensor.numel != tensor.numel for load in inner
    ):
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

    value = rewrite(stage.fields[0].body, positions, on_load=forward)
    fused = replace(kernel, writes=(*kernel.writes, Write(tensor, index, value)), members=(*kernel.members, stage))
    bindings = bindings_for((*fused.reads, *(write.tensor for write in fused.writes)), storages, target)
    fits = bindings + RESERVED_BINDINGS <= target.max_bindings and fused.epilogue_nodes <= _MAX_EPILOGUE_NODES
    return fused if fits else None
