"""Positions along axes, and conditions on them."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from vkdelegate.serialization.symbolic import Atom, Dim, Expr, Shape, at_least, upper

Mask: TypeAlias = tuple[Expr, ...]  # true where every entry is at least 0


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


def axes(shape: Shape) -> tuple[Dim, ...]:
    """The positions in which a field over `shape` is written."""
    return tuple(position(f"i{axis}", size) for axis, size in enumerate(shape))


def bind_axes(shape: Shape, index: Sequence[Dim]) -> dict[Atom, Dim]:
    return {Index(f"i{axis}", size): at for axis, (size, at) in enumerate(zip(shape, index, strict=True))}


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for at, size in zip(index, shape, strict=True):
        flat = flat * size + at
    return flat


def unflatten(flat: Dim, shape: Sequence[Dim]) -> tuple[Dim, ...]:
    index: list[Dim] = []
    for size in reversed(shape[1:]):
        index.append(flat % size)
        flat = flat // size
    return (flat, *reversed(index)) if shape else ()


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
