"""Groups stages into kernels: a pointwise joins the kernel that produces its input, as part of the epilogue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vkdelegate.compiler.inlining import RESERVED_BINDINGS, Stage
from vkdelegate.compiler.ir import Output, Pointwise, Tensor, Update, axes, bind_axes, flatten, tensors_read
from vkdelegate.compiler.layout import Storages, bindings_for
from vkdelegate.compiler.scalar import Index, Load, Result, Scalar, loads, rewrite, walk
from vkdelegate.serialization.symbolic import (
    Atom,
    Dim,
    Quotient,
    Remainder,
    Shape,
    coefficient,
    digits,
    exact_divide,
    terms,
    upper,
)
from vkdelegate.serialization.target import Target

_MAX_EPILOGUE_NODES = 256


@dataclass(frozen=True)
class Write:
    """Where an element goes and what it is, both in terms of the axes of the kernel's root."""

    tensor: Tensor
    index: tuple[Dim, ...]
    value: Scalar


@dataclass(frozen=True, eq=False)
class Kernel:
    root: Stage
    writes: tuple[Write, ...]

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        operands = () if isinstance(self.root.tensor, Pointwise) else tensors_read(self.root.fields)
        epilogue = (load.tensor for load in loads(*(write.value for write in self.writes)))
        return tuple(dict.fromkeys((*operands, *epilogue)))


def fuse(stages: Sequence[Stage], storages: Storages, target: Target) -> list[Kernel]:
    """Kernels in an order that can run, without the writes that nothing reads."""
    kernels: list[Kernel] = []
    producer: dict[Tensor, int] = {}
    for stage in _by_depth(stages):
        # Everything else that the stage reads is ready before its latest producer, so no cycle can form.
        latest = max((producer[t] for t in tensors_read(stage.fields) if t in producer), default=None)
        fused = None if latest is None else _join(kernels[latest], stage, storages, target)
        if latest is not None and fused:
            kernels[latest] = fused
        else:
            latest = len(kernels)
            value = stage.fields[0].body if isinstance(stage.tensor, Pointwise) else Result(stage.tensor.dtype)
            kernels.append(Kernel(stage, (Write(stage.tensor, axes(stage.tensor.shape), value),)))
        producer[stage.tensor] = latest

    needed: set[Tensor] = set()
    live = []
    for kernel in reversed(kernels):
        writes = tuple(
            write for write in kernel.writes if write.tensor in needed or isinstance(write.tensor, Output | Update)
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


def _join(kernel: Kernel, stage: Stage, storages: Storages, target: Target) -> Kernel | None:
    tensor = stage.tensor
    if not isinstance(tensor, Pointwise) or isinstance(tensor, Update) or stage.is_constant != kernel.root.is_constant:
        return None
    written = {write.tensor: write for write in kernel.writes}
    inner = [load for load in loads(stage.fields[0].body) if load.tensor in written]
    if any(load.mask or load.children or load.tensor.numel != tensor.numel for load in inner):
        return None

    def flat(source: Tensor, index: Sequence[Dim]) -> Dim:
        return flatten(index, source.shape)

    anchor = inner[0]
    index = _invert(flat(anchor.tensor, anchor.index), tensor.shape, flat(anchor.tensor, written[anchor.tensor].index))
    if index is None:
        return None
    positions = bind_axes(tensor.shape, index)
    for load in inner[1:]:
        moved = rewrite(load, positions)
        if not isinstance(moved, Load) or flat(load.tensor, moved.index) != flat(
            load.tensor, written[load.tensor].index
        ):
            return None

    def forward(load: Load) -> Scalar:
        return written[load.tensor].value if load.tensor in written else load

    value = rewrite(stage.fields[0].body, positions, on_load=forward)
    fused = Kernel(kernel.root, (*kernel.writes, Write(tensor, index, value)))
    bindings = bindings_for((*fused.reads, *(write.tensor for write in fused.writes)), storages, target)
    nodes = sum(1 for _ in walk(*(write.value for write in fused.writes)))
    return fused if bindings + RESERVED_BINDINGS <= target.max_bindings and nodes <= _MAX_EPILOGUE_NODES else None


def _invert(read: Dim, shape: Shape, element: Dim) -> tuple[Dim, ...] | None:
    """The index over `shape` at which `read` equals `element`, if `read` only reorders and reshapes."""
    axis_of = {atom: axis for axis, atom in enumerate(bind_axes(shape, shape))}
    spelled = digits(read)
    pieces = []
    for monomial in {tuple(atom for atom in monomial if not atom.is_size) for monomial in terms(spelled)}:
        digit = _digit(monomial[0], axis_of) if len(monomial) == 1 else None
        if digit is None:
            return None
        pieces.append((coefficient(spelled, monomial), *digit))

    index: list[Dim] = [0] * len(shape)
    covered: list[Dim] = [1] * len(shape)
    expected: Dim = 1
    for stride, axis, weight, size in sorted(pieces, key=lambda piece: upper(piece[0])):
        if stride != expected:
            return None
        expected = expected * size
        covered[axis] = covered[axis] * size
        index[axis] = index[axis] + element % size * weight
        element = element // size
    return tuple(index) if tuple(covered) == shape else None


def _digit(atom: Atom, axis_of: Mapping[Atom, int]) -> tuple[int, Dim, Dim] | None:
    """Read `atom` as `(position // weight) % size`, and give the axis, the weight and the size."""
    if isinstance(atom, Index):
        return (axis_of[atom], 1, atom.size) if atom in axis_of else None
    if not isinstance(atom, Quotient | Remainder):
        return None
    operand = next((m[0] for m in terms(atom.left) if len(m) == 1 and m[0].expr == atom.left), None)
    whole = operand and _digit(operand, axis_of)
    if not whole or (count := exact_divide(whole[2], atom.right)) is None:
        return None
    axis, weight, _ = whole
    return (axis, weight, atom.right) if isinstance(atom, Remainder) else (axis, weight * atom.right, count)
