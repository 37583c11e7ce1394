"""The weights that interpolate between the elements of an axis."""

from vkdelegate.compiler.ir.expressions import Scalar, cast, op
from vkdelegate.compiler.ir.operations import lookup
from vkdelegate.serialization.symbolic import Dim

Taps = list[tuple[Scalar, Scalar]]  # whole-numbered positions along one axis, and their weights


def clamped(position: Scalar, size: Dim) -> Dim:
    return lookup(cast(position, "int32"), size, faults=False)


def linear_taps(place: Scalar) -> Taps:
    first = op("floor", place)
    return [(first, first + 1 - place), (first + 1, place - first)]


def cubic_near(distance: Scalar, a: float) -> Scalar:
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def cubic_far(distance: Scalar, a: float) -> Scalar:
    return ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a


def cubic_taps(place: Scalar) -> Taps:
    first = op("floor", place)
    t = place - first
    inner, outer = [cubic_near(d, -0.75) for d in (t, 1 - t)], [cubic_far(d, -0.75) for d in (t + 1, 2 - t)]
    return [(first - 1, outer[0]), (first, inner[0]), (first + 1, inner[1]), (first + 2, outer[1])]
