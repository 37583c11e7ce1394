"""Building blocks for lowerings: promotion, broadcasting, views and reductions."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from vkdelegate.compiler.ir.expressions import Field, Number, Purpose, Scalar, Tensor, cast
from vkdelegate.compiler.ir.operations import identity, select
from vkdelegate.compiler.ir.positions import flatten, unflatten, within
from vkdelegate.compiler.ir.primitives import Reduce, Threshold, either, field, for_purpose, pointwise, row_alignment
from vkdelegate.serialization.dtypes import FLOATS, INTEGERS, ITEMSIZE
from vkdelegate.serialization.symbolic import (
    Dim,
    Expr,
    Shape,
    ceil_div,
    exact_divide,
    lower,
    maximum,
    product,
    symbols_in,
    upper,
)

Input: TypeAlias = Tensor | Number | Expr
At: TypeAlias = tuple[Dim, ...]

_CHUNK = 4096
_LONGEST_REDUCTION = 1 << 18
_LEAST_CHUNKS = 4
_FEW_RESULTS = 63  # would leave most of a device idle


def compute_dtype(dtype: str) -> str:
    """As in PyTorch, 16-bit floats are computed in single precision."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def _category(dtype: str) -> int:
    return 2 if dtype in FLOATS else int(dtype in INTEGERS)


def _promote_pair(a: str, b: str) -> str:
    if _category(a) != _category(b) or a == b:
        return max(a, b, key=_category)
    if {a, b} == {"float16", "bfloat16"}:
        return "float32"
    return "int16" if {a, b} == {"uint8", "int8"} else max(a, b, key=ITEMSIZE.__getitem__)


def promote(*operands: Input) -> str:
    """PyTorch's rule: rank-0 tensors, and then numbers, count only if they are of a higher category."""

    def standing(operand: Input) -> tuple[int, str]:
        if isinstance(operand, Tensor):
            return int(operand.rank == 0), operand.dtype
        return 2, "bool" if isinstance(operand, bool) else "float32" if isinstance(operand, float) else "int64"

    by_tier: dict[int, str] = {}
    for tier, dtype in sorted(map(standing, operands)):
        by_tier[tier] = _promote_pair(by_tier.get(tier, dtype), dtype)
    return max(by_tier.values(), key=_category)


def read(operand: Input, at: At, dtype: str) -> Scalar:
    """The operand's element, broadcast against `at`."""
    return cast(operand[at[len(at) - operand.rank :]] if isinstance(operand, Tensor) else operand, dtype)


def elementwise(shape: Shape, dtype: str, function: Callable[..., Scalar], *operands: Input) -> Tensor:
    return pointwise(shape, lambda at: function(*(read(operand, at, dtype) for operand in operands)))


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else elementwise(x.shape, x.dtype, lambda a, b: a + b, x, bias)


def full(shape: Shape, value: Input, dtype: str) -> Tensor:
    return pointwise(shape, lambda _: read(value, (), dtype))


def convert(x: Tensor, dtype: str) -> Tensor:
    return pointwise(x.shape, lambda at: cast(x[at], dtype))


def expand(x: Tensor, shape: Shape) -> Tensor:
    return pointwise(shape, lambda at: read(x, at, x.dtype))


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    # Axes that both shapes begin or end with keep their positions, which keeps the index simple.
    old = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    new = [axis for axis in range(len(shape)) if shape[axis] != 1]
    kept: dict[int, int] = {}
    for end in (0, -1):
        while old and new and x.shape[old[end]] == shape[new[end]]:
            kept[old.pop(end)] = new.pop(end)

    def element(at: At) -> Scalar:
        flat = flatten([at[axis] for axis in new], [shape[axis] for axis in new])
        index = {axis: at[kept[axis]] for axis in kept} | dict(zip(old, unflatten(flat, [x.shape[a] for a in old])))
        return x[[index.get(axis, 0) for axis in range(x.rank)]]

    return pointwise(shape, element)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [axis % x.rank for axis in order]
    return pointwise((x.shape[axis] for axis in order), lambda at: x[[at[order.index(a)] for a in range(x.rank)]])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return permute(x, order)


def replaced(values: Sequence[Dim], axis: int, *new: Dim) -> At:
    return (*values[:axis], *new, *values[axis + 1 :])


def padded(x: Tensor, at: Sequence[Dim], fill: Scalar | Number = 0) -> Scalar:
    """The element at `at`, or `fill` outside the tensor."""
    return select((c for i, size in zip(at, x.shape) for c in within(i, size)), x[at], fill)


def may_be_empty(size: Dim) -> bool:
    """In a run. Only a size from data can: one of an input has its own plan for 0."""
    return any(symbol.low < 1 for symbol in symbols_in(size)) and lower(size) < 1


def padded_rows(x: Tensor) -> Field:
    """`x` with its last axis padded by zeros to whole vectors."""
    length, multiple = x.shape[-1], row_alignment(x)
    if exact_divide(length, multiple) is None:
        length = ceil_div(length, multiple) * multiple
    if may_be_empty(length):
        length = maximum(length // multiple, 1) * multiple
    return field((*x.shape[:-1], length), lambda at: select([x.shape[-1] - 1 - at[-1]], x[at], 0))


def aligned_rows(x: Tensor) -> Tensor:
    """Those rows, contiguous in memory."""
    return for_purpose(Purpose.ROWS, padded_rows(x))


def reduce_field(operation: str, shape: Shape, over: Shape, element: Callable[[At, At], Scalar]) -> Tensor:
    """For each position of `shape`, combine `element(position, step)` for all steps of `over`."""
    rank, length = len(shape), product(over)
    values = field((*shape, *over), lambda at: element(at[:rank], at[rank:]))
    neutral = identity(operation, values.body.dtype)
    if length == 0:
        return pointwise(shape, lambda _: neutral)
    whole = Reduce(shape, neutral.dtype, values, operation)
    if upper(length) <= _LEAST_CHUNKS * _CHUNK:
        return whole

    def in_chunk(at: At, step: At) -> Scalar:
        flat = at[-1] * _CHUNK + step[0]
        return select([length - 1 - flat], values.at((*at[:-1], *unflatten(flat, over))), neutral)

    chunks = ceil_div(length, _CHUNK)
    partial = reduce_field(operation, (*shape, chunks), (_CHUNK,), in_chunk)
    in_chunks = reduce_field(operation, shape, (chunks,), lambda at, step: partial[(*at, *step)])
    if upper(length) > _LONGEST_REDUCTION:
        return in_chunks
    return either(Threshold(product(shape), _FEW_RESULTS), in_chunks, whole)


def reduce(operation: str, x: Tensor, axes: Iterable[int]) -> Tensor:
    """Combine over `axes`, which stay with size 1."""
    reduced = sorted({axis % x.rank for axis in axes}) if x.rank else []
    shape = tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape))

    def element(at: At, step: At) -> Scalar:
        return x[[step[reduced.index(axis)] if axis in reduced else at[axis] for axis in range(x.rank)]]

    return reduce_field(operation, shape, tuple(x.shape[axis] for axis in reduced), element) if reduced else x


def as_rows(x: Tensor, trailing_axes: int) -> Field:
    """`x` as [rows, length], where a row is its last `trailing_axes` axes."""
    split = x.rank - trailing_axes
    return reshape(x, (product(x.shape[:split]), product(x.shape[split:]))).field


def per_axis(values: Sequence[int] | int, count: int) -> tuple[int, ...]:
    """PyTorch lets one number stand for all spatial axes."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * count if len(values) == 1 else values
