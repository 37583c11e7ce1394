"""Pooling of any rank, as reductions over windows."""

from collections.abc import Callable, Sequence

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import identity, select, where
from vkdelegate.compiler.ir.positions import flatten, within
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, compute_dtype, padded, per_axis, reduce_field
from vkdelegate.compiler.ops.reductions import matches_extreme
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape, ceil_div, exact_divide, maximum, minimum, product, upper

Sizes = Sequence[int]


class _AdaptiveWindows:
    def __init__(self, old: Shape, new: Shape) -> None:
        self._sizes = list(zip(old, new))
        self.taps = tuple(exact_divide(old, new) or upper(old // new) + 2 for old, new in self._sizes)

    def spans(self, at: At) -> list[tuple[Dim, Dim]]:
        pixel = at[-len(self.taps) :]
        return [(i * old // new, ceil_div((i + 1) * old, new)) for i, (old, new) in zip(pixel, self._sizes)]

    def locate(self, at: At, tap: At) -> tuple[At, list[Dim]]:
        place = [start + t for (start, _), t in zip(self.spans(at), tap)]
        return (*at[: -len(tap)], *place), [end - 1 - i for i, (_, end) in zip(place, self.spans(at))]


def _maxima(x: Tensor, shape: Shape, taps: Shape, locate: Callable[[At, At], tuple[At, list[Dim]]]) -> list[Tensor]:
    """Each window's maximum and its position. `locate` gives a tap's element, and the conditions for having one."""

    def value(at: At, tap: At) -> Scalar:
        source, inside = locate(at, tap)
        return select(inside, x[source], identity("max", x.dtype))

    def candidate(at: At, tap: At) -> Scalar:
        """The position if it holds the maximum. PyTorch takes the first of those, but the last NaN."""
        source, inside = locate(at, tap)
        number, nowhere = cast(flatten(source[-len(tap) :], x.shape[-len(tap) :]), "int32"), identity("min", "int32")
        ranked = where(op("isnan", x[source]), -number, number)
        return select(inside, where(matches_extreme(x[source], largest[at]), ranked, nowhere), nowhere)

    largest = reduce_field("max", shape, taps, value)
    first = reduce_field("min", shape, taps, candidate)
    return [largest, pointwise(shape, lambda at: op("abs", first[at]))]


def _register(rank: int) -> None:
    def corner(at: At, stride: Sizes, padding: Sizes) -> list[Dim]:
        return [i * s - p for i, s, p in zip(at[-rank:], per_axis(stride, rank), per_axis(padding, rank))]

    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(
        out: Value, x: Tensor, taps: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, _ceil_mode: bool
    ) -> list[Tensor]:
        def place(at: At, tap: At) -> At:
            starts = corner(at, stride or taps, padding)
            return (*at[:-rank], *(start + t * d for start, t, d in zip(starts, tap, per_axis(dilation, rank))))

        def locate(at: At, tap: At) -> tuple[At, list[Dim]]:
            source = place(at, tap)
            return source, [c for i, size in zip(source, x.shape) for c in within(i, size)]

        return _maxima(x, out.shape, per_axis(taps, rank), locate)

    @lowers(f"avg_pool{rank}d")
    def average_pool(
        out: Value,
        x: Tensor,
        taps: Sizes,
        stride: Sizes,
        padding: Sizes,
        _ceil_mode: bool,
        counts_padding: bool,
        divisor: int | None = None,
    ) -> Tensor:
        window = per_axis(taps, rank)

        def term(at: At, tap: At) -> Scalar:
            place = (*at[:-rank], *(start + t for start, t in zip(corner(at, stride or taps, padding), tap)))
            return cast(padded(x, place), compute_dtype(x.dtype))

        def count(at: At) -> Dim:
            margins = per_axis(padding if counts_padding else 0, rank)
            extents = zip(corner(at, stride or taps, padding), window, x.shape[-rank:], margins)
            return product(minimum(start + n, size + m) - maximum(start, -m) for start, n, size, m in extents)

        sums = reduce_field("add", out.shape, window, term)
        return pointwise(out.shape, lambda at: sums[at] / (divisor or count(at)))

    @lowers(f"_adaptive_avg_pool{rank}d" if rank > 1 else "adaptive_avg_pool1d")
    def adaptive_average_pool(out: Value, x: Tensor, *_: object) -> Tensor:
        windows = _AdaptiveWindows(x.shape[-rank:], out.shape[-rank:])

        def term(at: At, tap: At) -> Scalar:
            source, inside = windows.locate(at, tap)
            return select(inside, cast(x[source], compute_dtype(x.dtype)), 0)

        sums = reduce_field("add", out.shape, windows.taps, term)
        return pointwise(out.shape, lambda at: sums[at] / product(end - start for start, end in windows.spans(at)))

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(out: Value, x: Tensor, *_: object) -> list[Tensor]:
        windows = _AdaptiveWindows(x.shape[-rank:], out.shape[-rank:])
        return _maxima(x, out.shape, windows.taps, windows.locate)


for _rank in (1, 2, 3):
    _register(_rank)
