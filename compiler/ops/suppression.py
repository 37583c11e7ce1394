"""Non-maximum suppression. Each block of the sorted boxes is settled, and then strikes out later ones."""

from collections.abc import Callable, Sequence

import numpy as np

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, constant, op
from vkdelegate.compiler.ir.limits import MAX_SIEVED, WORD_BITS
from vkdelegate.compiler.ir.loops import Loop
from vkdelegate.compiler.ir.operations import lookup, select, unrounded
from vkdelegate.compiler.ir.primitives import Sieve, field, pointwise
from vkdelegate.compiler.ops.common import At, compute_dtype, full, padded, reduce_field
from vkdelegate.compiler.ops.measures import measure
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.selecting import true_positions
from vkdelegate.compiler.ops.sorting import descending, pick, sort_rows
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, ceil_div, maximum, minimum, upper

Conflict = Callable[[Dim, Dim], Scalar]  # between the boxes at two places in the order


def _overlap(boxes: Tensor, one: Dim, other: Dim) -> Scalar:
    """Intersection over union, rounded as torchvision rounds it."""
    a, b = ([unrounded(boxes[place, corner]) for corner in range(4)] for place in (one, other))

    def area(left: Scalar, top: Scalar, right: Scalar, bottom: Scalar) -> Scalar:
        return (right - left) * (bottom - top)

    width, height = (op("max", op("min", a[n + 2], b[n + 2]) - op("max", a[n], b[n]), 0) for n in (0, 1))
    return op("exact_div", width * height, area(*a) + area(*b) - width * height)


def _rounded_down(threshold: float, dtype: str) -> float:
    """A number of `dtype` exceeds this exactly when it exceeds the threshold, which is a double."""
    nearest = np.array(threshold, dtype)
    return float(np.nextafter(nearest, np.array(-np.inf, dtype)) if float(nearest) > threshold else nearest)


def _holds(conditions: Sequence[Dim]) -> Scalar:
    return select(conditions, constant(True, "bool"), False)


def _settled(alive: Tensor, start: Dim, size: Dim, conflict: Conflict) -> Tensor:
    """Which of the boxes from `start` on stay, of those that are still alive."""

    def bit(at: At, step: At) -> Scalar:
        own, earlier = at[0], at[1] * WORD_BITS + step[0]
        is_pair = _holds([own - 1 - earlier, alive.numel - 1 - start - own])
        return op("shift_left", cast(is_pair & conflict(start + earlier, start + own), "int32"), step[0])

    conflicts = reduce_field("add", (size, ceil_div(size, WORD_BITS)), (WORD_BITS,), bit)
    return Sieve((size,), "bool", field((size,), lambda at: padded(alive, [start + at[0]], False)), conflicts.field)


def _survivors(name: str, count: Dim, conflict: Conflict) -> Tensor:
    everyone = full((count,), True, "bool")
    if upper(count) <= MAX_SIEVED:
        return _settled(everyone, 0, count, conflict)
    loop = Loop(name, ceil_div(count, MAX_SIEVED))
    (alive,), start = loop.carried([everyone]), loop.counter.expr * MAX_SIEVED
    kept = _settled(alive, start, MAX_SIEVED, conflict)

    def strikes(at: At, step: At) -> Scalar:
        return _holds([at[0] - start - MAX_SIEVED]) & kept[step] & conflict(start + step[0], at[0])

    struck = reduce_field("max", (count,), (MAX_SIEVED,), strikes)
    following = pointwise((count,), lambda at: alive[at] & ~struck[at] & padded(kept, [at[0] - start], True))
    return loop.results([everyone], [following])[0]


@lowers("vkdelegate::nms")
def suppress(out: Value, boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float) -> list[Tensor]:
    count, dtype = boxes.shape[0], compute_dtype(boxes.dtype)
    order = sort_rows(pointwise((1, count), lambda at: unrounded(scores[at[1],])), descending)[1]

    def in_order(x: Tensor, dtype: str) -> Tensor:
        return pointwise(x.shape, lambda at: cast(x[(lookup(order[0, at[0]], count, faults=False), *at[1:])], dtype))

    def conflict(one: Dim, other: Dim) -> Scalar:
        # A place past the end reads the last box. With a guard on each load, SwiftShader never ends compiling this.
        one, other = (minimum(place, maximum(count - 1, 0)) for place in (one, other))
        overlaps = _overlap(in_order(boxes, dtype), one, other) > _rounded_down(threshold, dtype)
        if classes is None:
            return overlaps
        return overlaps & op("eq", *(in_order(classes, classes.dtype)[place,] for place in (one, other)))

    (places,), kept = true_positions(_survivors(out.name, count, conflict), out.shape[0])
    return [pointwise(out.shape, lambda at: pick(order, 0, places[at])), measure(out.shape[0], kept)]
