"""Where a stored tensor's elements lie, and whether an access to them can be a vector."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from vkdelegate.compiler.ir.expressions import (
    RESULT_AXIS,
    Const,
    Field,
    Load,
    Scalar,
    Select,
    Slot,
    Tensor,
    cast,
    indices_of,
    loads,
)
from vkdelegate.compiler.ir.positions import Index, Mask, axes, flatten, position, unflatten
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.symbolic import Atom, Dim, Shape, ceil_div, exact_divide, product, replace, upper
from vkdelegate.serialization.target import Target

_SMALLEST_TURNED = 1 << 12


@dataclass(frozen=True)
class Storage:
    """Dense, with the axes of `shape` nested in `order`, outermost first."""

    shape: Shape
    dtype: str
    order: tuple[int, ...]
    slot: Slot | None = None

    @property
    def elements(self) -> Dim:
        """Of the memory that it is in."""
        return self.slot.array.numel if self.slot else product(self.shape)

    @cached_property
    def size(self) -> int:
        """Bytes at the symbols' upper bounds."""
        return self.bytes_for(upper(self.elements))

    def bytes_for(self, elements: int) -> int:
        """In whole 16-byte vectors."""
        return max(-(-elements * BITS[self.dtype] // 128), 1) * 16

    def address(self, index: Sequence[Dim]) -> Dim:
        within = flatten([index[axis] for axis in self.order], [self.shape[axis] for axis in self.order])
        return self.slot.number * product(self.shape) + within if self.slot else within


Storages = Mapping[Tensor, Storage]


def page_bytes(target: Target) -> int:
    return 1 << target.max_buffer_range.bit_length() - 1


def pages(size: int, target: Target) -> int:
    """How many bindings it takes to reach `size` bytes."""
    return 1 if size <= target.max_buffer_range else -(-size // page_bytes(target))


def bindings_for(tensors: Iterable[Tensor], storages: Storages, target: Target) -> int:
    """A tensor that has no storage yet is counted in its own dtype."""
    stored = (storages.get(tensor) or Storage(tensor.shape, tensor.dtype, ()) for tensor in tensors)
    return sum(pages(storage.size, target) for storage in stored)


def index_at(address: Dim, shape: Shape, order: Sequence[int]) -> tuple[Dim, ...]:
    """The inverse of `Storage.address`."""
    nested = dict(zip(order, unflatten(address, [shape[axis] for axis in order])))
    return tuple(nested[axis] for axis in range(len(shape)))


def natural_order(values: Field, storages: Storages) -> tuple[int, ...]:
    """The axes by falling stride in the field's largest input, so that walking them reads it in sequence."""
    rank = len(values.shape)
    reads = loads(values.body)
    if not reads:
        return tuple(range(rank))
    largest = max(reads, key=lambda load: (len(load.indices), upper(load.tensor.numel)))
    address = storages[largest.tensor].address(largest.index)

    def address_at(axis: int) -> int:
        def value(atom: Atom) -> int | None:
            if isinstance(atom, Index):
                return int(atom.name == f"i{axis}")
            return None if atom.operands else atom.high

        return upper(replace(address, value))

    origin = address_at(-1)
    strides = {axis: abs(address_at(axis) - origin) for axis in range(rank) if values.shape[axis] != 1}
    moving = [axis for axis, stride in strides.items() if stride]
    ranked = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in moving else axis for axis in range(rank))


def varies_by_lane(dim: Dim, lane: Index) -> bool:
    return not indices_of(dim).isdisjoint((lane, RESULT_AXIS))


def without_lane(mask: Mask, lane: Index) -> tuple[Dim, ...] | None:
    """The same conditions written without `lane`, if they agree across a vector."""
    conditions = tuple(c // lane.size if lane in indices_of(c) else c for c in mask)
    return None if any(varies_by_lane(condition, lane) for condition in conditions) else conditions


def vector_access(address: Dim, mask: Mask, lane: Index) -> tuple[Dim, tuple[Dim, ...]] | None:
    """If the lanes together touch one aligned vector: its number, and the conditions for touching it."""
    start = address - lane.expr
    number = None if varies_by_lane(start, lane) else exact_divide(start, lane.size)
    conditions = without_lane(mask, lane)
    return None if number is None or conditions is None else (number, conditions)


def filled_load(body: Scalar) -> tuple[Load, Scalar] | None:
    """The load and the constant, if `body` only reads one tensor and is that constant elsewhere."""
    conditions: set[Dim] = set()
    fill = body.outside if isinstance(body, Select) else cast(0, body.dtype)
    while isinstance(body, Select) and isinstance(fill, Const) and body.outside is fill:
        conditions.update(body.mask)
        body = body.inside
    return (body, fill) if isinstance(body, Load) and conditions <= set(body.mask) else None


def vector_of(size: Dim, width: int) -> tuple[Dim, Index]:
    """A position along an axis, written as a vector and a lane within it."""
    lane = Index("lane", width)
    return position("vector", ceil_div(size, width)) * width + (lane.expr if width > 1 else 0), lane


def reads_vectors(body: Scalar, lane: Index, storages: Storages) -> bool:
    """Whether the largest input that varies with `lane` is read in whole vectors."""
    varying = [load for load in loads(body) if lane in load.indices]
    if not varying:
        return False
    load = max(varying, key=lambda load: upper(load.tensor.numel))
    return vector_access(storages[load.tensor].address(load.index), load.mask, lane) is not None


def is_read_in_vectors(values: Field, axis: int, width: int, storages: Storages) -> bool:
    along, lane = vector_of(values.shape[axis], width)
    index = [along if number == axis else at for number, at in enumerate(axes(values.shape))]
    return reads_vectors(values.at(index), lane, storages)


def turned_axes(values: Field, storage: Storage, storages: Storages) -> tuple[int, int] | None:
    """The axis along which the main input lies and that along which the result does, if they differ."""
    read, written = (
        next((axis for axis in reversed(order) if values.shape[axis] != 1), 0)
        for order in (natural_order(values, storages), storage.order)
    )
    if read == written or any(exact_divide(values.shape[axis], 4) is None for axis in (read, written)):
        return None
    is_large = upper(product(values.shape)) >= _SMALLEST_TURNED
    return (read, written) if is_large and is_read_in_vectors(values, read, 4, storages) else None


def is_vector_view(values: Field, width: int, storages: Storages) -> bool:
    last, lane = vector_of(values.shape[-1], width)
    body = values.at((*axes(values.shape)[:-1], last))
    return filled_load(body) is not None and reads_vectors(body, lane, storages)
