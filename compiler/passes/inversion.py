"""Finds which element of a reshaped or permuted tensor a given element of its source becomes."""

from collections.abc import Mapping

from vkdelegate.compiler.ir.positions import Index, bind_axes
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


def invert(read: Dim, shape: Shape, element: Dim) -> tuple[Dim, ...] | None:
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
