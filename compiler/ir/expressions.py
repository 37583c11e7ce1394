"""Tensors, and the immutable expressions for their elements. Each kind refers to the other."""

from __future__ import annotations

import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from vkdelegate.compiler.ir.positions import Index, Mask, axes, bind_axes, simplify_mask
from vkdelegate.serialization.dtypes import FLOATS, ITEMSIZE, NUMPY_DTYPES
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Atom, Dim, Expr, Shape, atoms, product, replace, upper
from vkdelegate.shaders.operations import PREDICATES, spelling

Number: TypeAlias = bool | int | float


_instances: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


class Interned(type):
    """Equal arguments give the same object, so identity is equality and common subexpressions merge."""

    def __call__(cls, *arguments: Any) -> Any:
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        key = (cls, *(repr(item) if isinstance(item, float) else item for item in arguments))
        instance = _instances.get(key)
        if instance is None:
            instance = _instances[key] = super().__call__(*arguments)
        return instance


class Lookup(Atom):
    """A position that is read from data."""

    def __init__(self, source: Clamped) -> None:
        self.source = source
        self.key = f"lookup{source.serial:012}"
        self.low, self.high = 0, max(upper(source.size) - 1, 0)

    def ceiling(self) -> Dim:
        return self.source.size - 1


@dataclass(frozen=True, eq=False)
class Scalar(metaclass=Interned):
    dtype: str

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def dims(self) -> tuple[Dim, ...]:
        return ()

    @cached_property
    def children(self) -> tuple[Scalar, ...]:
        """The operands, and the sources of looked-up positions."""
        lookups = {atom for dim in self.dims for atom in atoms(dim) if isinstance(atom, Lookup)}
        return (*self.operands, *(lookup.source for lookup in sorted(lookups, key=repr)))

    @cached_property
    def indices(self) -> frozenset[Atom]:
        return frozenset().union(*map(indices_of, self.dims), *(operand.indices for operand in self.operands))

    def __add__(self, other: Operand) -> Scalar:
        return self if isinstance(other, int) and other == 0 else op("add", self, other)

    def __mul__(self, other: Operand) -> Scalar:
        return self if other == 1 else op("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Operand) -> Scalar:
        return op("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return op("sub", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        return op("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return op("div", other, self)

    def __neg__(self) -> Scalar:
        return op("neg", self)

    def __lt__(self, other: Operand) -> Scalar:
        return op("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return op("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return op("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return op("le", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return op("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return op("or", self, other)

    def __invert__(self) -> Scalar:
        return op("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no value until it runs; use `where`")


Operand: TypeAlias = Scalar | Number | Expr


@dataclass(frozen=True, eq=False)
class Const(Scalar):
    value: Number


@dataclass(frozen=True, eq=False)
class IndexValue(Scalar):
    """A position or a size, as an int32."""

    value: Expr

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Op(Scalar):
    name: str
    arguments: tuple[Scalar, ...]

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """An element of a tensor. Where `mask` is false nothing is read, and the value must not be used."""

    tensor: Tensor
    index: tuple[Dim, ...]
    mask: Mask

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (*self.index, *self.mask)


@dataclass(frozen=True, eq=False)
class Select(Scalar):
    """A choice by position, as padding and concatenation make."""

    mask: Mask
    inside: Scalar
    outside: Scalar

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.inside, self.outside)

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.mask


_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Clamped(Scalar):
    """An integer forced into [0, size). One that was outside fails the run with `fault`, if any, where `mask` holds."""

    value: Scalar
    size: Dim
    fault: str | None
    mask: Mask

    @cached_property
    def serial(self) -> int:
        return next(_serials)

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.value,)

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (self.size, *self.mask)


RESULT_AXIS = Index("result", 2)  # marks what varies with a kernel's result


@dataclass(frozen=True, eq=False)
class Result(Scalar):
    """The element that a kernel has just computed, as its epilogue sees it. A kernel of gates computes several."""

    part: int

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (RESULT_AXIS.expr,)


@dataclass(frozen=True)
class Field:
    """A value for each position of `shape`, as an expression in `axes(shape)`."""

    shape: Shape
    body: Scalar

    def at(self, index: Sequence[Dim], mask: Mask = ()) -> Scalar:
        return rewrite(self.body, bind_axes(self.shape, index), mask)


class Purpose(Enum):
    """Why a tensor has to reach memory, if it does."""

    VALUE = auto()  # the compiler decides
    ROWS = auto()  # a kernel reads it in aligned vectors along the last axis, so it is copied if it has to be
    NIBBLES = auto()  # a constant of int8 values from -8 to 7, which is stored two to a byte
    STORED = auto()  # the same, but it is not rounded to half just for that
    # The rest are stored by every run, densely and in their own dtypes.
    KEPT = auto()
    OUTPUT = auto()
    TAP = auto()  # an output that only observes: it is computed from what is stored anyway, in a kernel of its own
    CHECK = auto()  # nothing reads it, but it may fail the run
    MEASURE = auto()  # a size from data, which fails the run if it is out of bounds
    REPORT = auto()  # an int32 for the executor
    UPDATE = auto()  # it is written over the tensor's `state`

    @property
    def is_result(self) -> bool:
        return self in (Purpose.OUTPUT, Purpose.TAP, Purpose.CHECK, Purpose.MEASURE, Purpose.REPORT, Purpose.UPDATE)

    @property
    def is_kept(self) -> bool:
        return self is Purpose.KEPT or self.is_result


class Slot(NamedTuple):
    """A place along the first axis of one of a loop's arrays."""

    array: Tensor
    number: Dim


class InternedRecord(type):
    """Like `Interned`, for classes that are made with keywords and defaults."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        made = super().__call__(*arguments, **keywords)
        return _instances.setdefault((cls, *vars(made).values()), made)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(metaclass=InternedRecord):
    """A node of the DAG. Its kinds are in primitives.py, and each attribute that is a `Field` is an operand."""

    shape: Shape
    dtype: str
    _: KW_ONLY
    purpose: Purpose = Purpose.VALUE
    state: Value | None = None
    slot: Slot | None = None

    @property
    def home(self) -> Tensor:
        """The tensor whose memory it is in."""
        return self.slot.array if self.slot else self

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def numel(self) -> Dim:
        return product(self.shape)

    @cached_property
    def operands(self) -> dict[str, Field]:
        """Everything that it is computed from, by name."""
        attributes = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        return {name: value for name, value in attributes.items() if isinstance(value, Field)}

    def with_operands(self: SomeTensor, change: Callable[[Field], Field]) -> SomeTensor:
        changed: dict[str, Any] = {name: change(operand) for name, operand in self.operands.items()}
        return dataclasses.replace(self, **changed)

    @property
    def bodies(self) -> list[Scalar]:
        return [operand.body for operand in self.operands.values()]

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tensors_read(self.operands.values())

    @property
    def field(self) -> Field:
        return Field(self.shape, self[axes(self.shape)])

    @property
    def sole_value(self) -> Const | None:
        """If every element is the same constant."""
        return None

    def __getitem__(self, index: Sequence[Dim]) -> Scalar:
        assert len(index) == self.rank, f"{len(index)} indices for {self}"
        if self.numel == 0:
            return constant(0, self.dtype)
        # The edge dialect turns numbers into tensors; lowerings should still see them as numbers.
        if (sole := self.sole_value) is not None:
            return sole
        return Load(self.dtype, self, tuple(0 if size == 1 else at for at, size in zip(index, self.shape)), ())

    def checked(self, index: Sequence[Dim]) -> Scalar:
        """Like indexing, but positions read from data are checked even if the element does not vary with them."""
        lookups = sorted({atom for at in index for atom in atoms(at) if isinstance(atom, Lookup)}, key=repr)
        return Op(self.dtype, "after", (*(lookup.source for lookup in lookups), self[index]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.dtype}{list(self.shape)}>"


SomeTensor = TypeVar("SomeTensor", bound=Tensor)


def indices_of(dim: Dim) -> frozenset[Atom]:
    """The axes that `dim` varies with, directly or through data."""
    found = [atom.source.indices if isinstance(atom, Lookup) else {atom} for atom in atoms(dim)]
    return frozenset(atom for group in found for atom in group if isinstance(atom, Index))


def _has_lookup(dim: Dim) -> bool:
    return any(isinstance(atom, Lookup) for atom in atoms(dim))


def constant(value: Number, dtype: str) -> Const:
    """`value` converted as PyTorch converts it."""
    if dtype == "bool":
        return Const(dtype, bool(value))
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return Const(dtype, float(np.float64(value).astype(NUMPY_DTYPES[dtype])))
    bits = ITEMSIZE[dtype] * 8
    lowest = 0 if dtype.startswith("u") else -(1 << bits - 1)
    return Const(dtype, ((int(value) if math.isfinite(value) else lowest) - lowest) % (1 << bits) + lowest)


def cast(value: Operand, dtype: str) -> Scalar:
    if isinstance(value, Expr):
        value = IndexValue("int32", value)
    if not isinstance(value, Scalar):
        return constant(value, dtype)
    if isinstance(value, Const):
        return constant(value.value, dtype)
    return value if value.dtype == dtype else Op(dtype, "cast", (value,))


def as_dim(value: Scalar) -> Dim:
    """The inverse of casting a position to int32."""
    assert isinstance(value, IndexValue | Const)
    return value.value if isinstance(value, IndexValue) else int(value.value)


def op(name: str, *operands: Operand) -> Scalar:
    """Apply an operation of `shaders/operations.py`. Numbers take the dtype of the first Scalar."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Scalar))
    if spelling(name, dtype) is None:
        raise UnsupportedError(f"GLSL has no {name} for {dtype}")
    return Op("bool" if name in PREDICATES else dtype, name, tuple(cast(operand, dtype) for operand in operands))


def walk(*roots: Scalar) -> Iterator[Scalar]:
    """Each node once, parents first."""
    seen: set[Scalar] = set()
    stack = list(reversed(roots))
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack.extend(reversed(node.children))


def loads(*roots: Scalar) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]


def tensors_read(fields: Iterable[Field]) -> tuple[Tensor, ...]:
    return tuple(dict.fromkeys(load.tensor for load in loads(*(item.body for item in fields))))


def rewrite(
    root: Scalar,
    positions: Mapping[Atom, Dim] | None = None,
    mask: Mask = (),
    on_load: Callable[[Load], Scalar] | None = None,
    earlier_parts: int = 0,
) -> Scalar:
    """Substitute `positions` for axes, add `mask` to every load, and then pass each load through `on_load`."""
    done: dict[Scalar, Scalar] = {}
    substitutes = positions or {}

    def substitute(atom: Atom) -> Dim | None:
        if not isinstance(atom, Lookup):
            return substitutes.get(atom)
        source = visit(atom.source)
        return Lookup(source).expr if isinstance(source, Clamped) else 0

    def dims(values: Iterable[Dim]) -> tuple[Dim, ...]:
        return tuple(replace(value, substitute) if substitutes or _has_lookup(value) else value for value in values)

    def rebuild(node: Scalar) -> Scalar:
        match node:
            case Op(dtype, name, arguments):
                return Op(dtype, name, tuple(map(visit, arguments)))
            case Result(dtype, part):
                return Result(dtype, earlier_parts + part)
            case IndexValue(dtype, value):
                return cast(replace(value, substitute), dtype)
            case Select(dtype, conditions, inside, outside):
                choice = simplify_mask(dims(conditions))
                if not choice:
                    return visit(outside if choice is None else inside)
                return Select(dtype, choice, visit(inside), visit(outside))
            case Load() | Clamped():
                guard = simplify_mask((*dims(node.mask), *mask))
                if guard is None:
                    return constant(0, node.dtype)
                if isinstance(node, Clamped):
                    return Clamped(node.dtype, visit(node.value), node.size, node.fault, guard)
                load = Load(node.dtype, node.tensor, dims(node.index), guard)
                return on_load(load) if on_load else load
        return node

    def visit(node: Scalar) -> Scalar:
        if node not in done:
            done[node] = rebuild(node)
        return done[node]

    return visit(root)
