"""Immutable expressions for one element of a tensor."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from vkdelegate.serialization.dtypes import FLOATS, INTEGERS, ITEMSIZE, NUMPY_DTYPES
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.plan import INDEX_FAULT
from vkdelegate.serialization.symbolic import Atom, Dim, Expr, at_least, atoms, replace, upper
from vkdelegate.shaders.operations import PREDICATES, spelling

if TYPE_CHECKING:
    from vkdelegate.compiler.ir.primitives import Tensor

Number: TypeAlias = bool | int | float
Mask: TypeAlias = tuple[Expr, ...]  # true where every entry is at least 0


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


class Index(Atom):
    """A position along an axis of `size` elements."""

    def __init__(self, name: str, size: Dim) -> None:
        self.name, self.size = name, size
        self.key = f"{name}<{size.key if isinstance(size, Expr) else size}>"
        self.low, self.high = 0, max(upper(size) - 1, 0)

    def __repr__(self) -> str:
        return self.name

    def ceiling(self) -> Dim:
        return self.size - 1


def position(name: str, size: Dim) -> Dim:
    return 0 if size == 1 else Index(name, size).expr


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
    """The element that a kernel has just computed, as its epilogue sees it. A gate's kernel computes two."""

    part: int

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (RESULT_AXIS.expr,)


def indices_of(dim: Dim) -> frozenset[Atom]:
    """The axes that `dim` varies with, directly or through data."""
    found = [atom.source.indices if isinstance(atom, Lookup) else {atom} for atom in atoms(dim)]
    return frozenset(atom for group in found for atom in group if isinstance(atom, Index))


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


def identity(operation: str, dtype: str) -> Const:
    """The value that "add", "mul", "max" or "min" leaves unchanged."""
    if operation in ("add", "mul"):
        return constant(operation == "mul", dtype)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return constant(limits.min if operation == "max" else limits.max, dtype)
    return constant(operation == "min" if dtype == "bool" else -math.inf if operation == "max" else math.inf, dtype)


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


def where(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    dtype = next(operand.dtype for operand in (if_true, if_false) if isinstance(operand, Scalar))
    if isinstance(condition, Const):
        return cast(if_true if condition.value else if_false, dtype)
    return Op(dtype, "where", (cast(condition, "bool"), cast(if_true, dtype), cast(if_false, dtype)))


def unrounded(value: Scalar) -> Scalar:
    """The same value, whose sources stay single under `precision="fp16"`."""
    return Op(value.dtype, "unrounded", (value,))


def lookup(value: Scalar, size: Dim, faults: bool = True) -> Dim:
    """Use an integer as a position along an axis of `size` elements."""
    if isinstance(value, Const) and value.value >= 0 and at_least(size - 1, int(value.value)):
        return int(value.value)
    return Lookup(Clamped("int32", value, size, INDEX_FAULT if faults else None, ())).expr


def require(condition: Scalar, fault: str) -> Scalar:
    """Fails the run with that message unless `condition` holds."""
    return Clamped("int32", cast(~condition, "int32"), 1, fault, ())


def within(index: Dim, size: Dim) -> tuple[Dim, Dim]:
    """The conditions for `0 <= index < size`."""
    return index, size - 1 - index


def simplify_mask(conditions: Iterable[Dim]) -> Mask | None:
    """The conditions that can fail, or None if one always does."""
    kept: set[Expr] = set()
    for condition in conditions:
        if upper(condition) < 0:
            return None
        if isinstance(condition, Expr) and not at_least(condition, 0):
            kept.add(condition)
    return tuple(sorted(kept, key=lambda condition: condition.key))


def select(conditions: Iterable[Dim], inside: Operand, outside: Operand) -> Scalar:
    """`inside` where every condition is at least 0. Its loads happen only there."""
    dtype = next(operand.dtype for operand in (inside, outside) if isinstance(operand, Scalar))
    mask = simplify_mask(conditions)
    if mask is None:
        return cast(outside, dtype)
    if not mask:
        return cast(inside, dtype)
    return Select(dtype, mask, rewrite(cast(inside, dtype), mask=mask), cast(outside, dtype))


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


def rewrite(
    root: Scalar,
    positions: Mapping[Atom, Dim] | None = None,
    mask: Mask = (),
    on_load: Callable[[Load], Scalar] | None = None,
    result_part: int | None = None,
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
        return tuple(replace(value, substitute) for value in values)

    def rebuild(node: Scalar) -> Scalar:
        match node:
            case Op(dtype, name, arguments):
                return Op(dtype, name, tuple(map(visit, arguments)))
            case Result(dtype) if result_part is not None:
                return Result(dtype, result_part)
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
