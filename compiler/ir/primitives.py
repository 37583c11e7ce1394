"""The primitives that every operator lowers to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from vkdelegate.compiler.ir.expressions import Const, Field, IndexValue, Load, Number, Op, Purpose, Scalar, Tensor
from vkdelegate.compiler.ir.limits import ROW_ALIGNMENT
from vkdelegate.compiler.ir.positions import axes
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape, fits_32_bits, total

_DEEPEST_POSITION = 12


@dataclass(frozen=True, eq=False, repr=False)
class Source(Tensor):
    kind: Literal["input", "weight", "state"]
    value: Value


class Quantization(NamedTuple):
    """The parts of `(codes - zeros) * scales`, for products that work on the codes."""

    codes: Field
    scales: Field
    zeros: Field


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Tensor):
    """`values`, element by element. Views, padding, concatenation and gathers are all pointwise."""

    values: Field
    quantization: Quantization | None = None
    output_number: int = 0
    measured_size: Dim | None = None  # a size that has this one value in a run

    @property
    def is_plain(self) -> bool:
        """Whether nothing is asked or known of it beyond its values."""
        return self.purpose is Purpose.VALUE and self.quantization is None

    @property
    def sole_value(self) -> Const | None:
        return self.values.body if isinstance(self.values.body, Const) and self.is_plain else None

    def with_operands(self, change: Callable[[Field], Field]) -> "Pointwise":
        quantization = self.quantization and Quantization(*map(change, self.quantization))
        return replace(self, values=change(self.values), quantization=quantization)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Tensor):
    """`state`, changed in place. The addresses are row-major."""

    values: Field
    addresses: Field


class Threshold(NamedTuple):
    """A size up to which something is better done in another way."""

    size: Dim
    limit: int


@dataclass(frozen=True, eq=False, repr=False)
class Either(Tensor):
    """Two forms of the same values. A pass keeps `small` where the sizes are within the threshold, and else `large`."""

    small: Field
    large: Field
    threshold: Threshold


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Tensor):
    """Combines the trailing axes of `values`, those past `shape`."""

    values: Field
    operation: str


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Tensor):
    """Running combination along each row of [rows, length]."""

    values: Field
    operation: str


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Tensor):
    """Normalizes each row of [rows, length]."""

    values: Field
    kind: Literal["layer_norm", "rms_norm", "softmax", "log_softmax"]
    epsilon: float


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Tensor):
    """[batch, m, k] and [batch, n, k] give [batch, m, n]. A convolution is a matmul of a window view.

    A norm only scales its row, so a matmul can take it in and divide the row's results instead: by the root mean
    square of that row of `unnormalized`, or by the standard deviation of that row of `a`.
    """

    a: Field
    b: Field
    scales: Field | None = None  # [batch, n, groups], for equal groups of int8 codes along k
    unnormalized: Field | None = None
    has_centred_weights: bool = False  # each row of `b` sums to zero, and `a` is a layer norm or its input
    divides_by_deviation: bool = False
    epsilon: float = 0.0

    @property
    def depth(self) -> Dim:
        return self.a.shape[2]

    @property
    def is_on_codes(self) -> bool:
        return self.a.body.dtype == "int8"


@dataclass(frozen=True, eq=False, repr=False)
class Depthwise(Tensor):
    """A padded [image, y, x, channel] and weights [y, x, channel] give [image, y, x, channel]."""

    padded: Field
    weights: Field
    stride: tuple[int, int]
    dilation: tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Fourier(Tensor):
    """The transform of each row of [rows, length, part], in a stage for each of the length's `radices`."""

    values: Field
    roots: Field  # of unity, as [length, part]
    radices: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Sieve(Tensor):
    """Whether each item is kept: it is if it is a candidate, and conflicts with no earlier one that is kept."""

    candidates: Field
    conflicts: Field  # [item, word], with a bit for each earlier item


@dataclass(frozen=True)
class Scoring:
    scale: float
    is_causal: bool
    window: int = 0  # if not 0, a query sees only this many keys, up to its own
    softcap: float = 0.0  # if not 0, scores are squeezed into this range by tanh
    chunk: int = 0  # if not 0, the keys fall into chunks of this many, and a query sees only its own
    fill: float = 0.0  # if not 0, a bias of this value replaces its score
    hidden_row_is_nan: bool = False  # as from a softmax. PyTorch's own attention gives zeros


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Tensor):
    """Gives [batch, query, head, size] from operands of [batch, head, row, column].

    With several splits, each sees a part of the keys, and gives a row of its own after that of the split before. Such
    a row has one more vector, which holds the logarithm of its weight.
    """

    queries: Field
    keys: Field
    values: Field
    offset: Field  # the first query's position among the keys
    scoring: Scoring
    group: int  # neighbouring heads that share keys and values
    bias: Field | None = None
    sinks: Field | None = None  # one more score for each head, which takes its share of the weight and has no value
    splits: int = 1
    # What a cache is about to get, and in which row.
    newest_key: Field | None = None
    newest_value: Field | None = None
    newest_row: Field | None = None


class CustomVariant(NamedTuple):
    source: str
    threads: int
    groups: Dim
    features: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Tensor):
    """Result `number` of a user's shader."""

    arguments: tuple[tuple[str, Field], ...]
    numbers: tuple[tuple[str, Number | Dim], ...]
    variants: tuple[CustomVariant, ...]
    results: tuple[tuple[Shape, str], ...]
    number: int

    @cached_property
    def operands(self) -> dict[str, Field]:
        return dict(self.arguments)

    def with_operands(self, change: Callable[[Field], Field]) -> "Custom":
        return replace(self, arguments=tuple((name, change(operand)) for name, operand in self.arguments))


def row_alignment(x: Tensor) -> int:
    return 2 * ROW_ALIGNMENT if x.dtype == "int8" else ROW_ALIGNMENT


def field(shape: Iterable[Dim], element: Callable[[tuple[Dim, ...]], Scalar]) -> Field:
    shape = tuple(shape)
    return Field(shape, element(axes(shape)))


def pointwise(shape: Iterable[Dim], element: Callable[[tuple[Dim, ...]], Scalar]) -> Tensor:
    """The tensor whose element at each index is `element(index)`."""
    values = field(shape, element)
    body = values.body
    if isinstance(body, Load) and body.tensor.shape == values.shape and body is body.tensor.field.body:
        return body.tensor
    return Pointwise(values.shape, body.dtype, values)


def for_purpose(purpose: Purpose, values: Field) -> Pointwise:
    return Pointwise(values.shape, values.body.dtype, values, purpose=purpose)


def either(threshold: Threshold, small: Tensor, large: Tensor) -> Tensor:
    return Either(large.shape, large.dtype, small.field, large.field, threshold)


def seen_through(values: Field) -> Load | None:
    """The load that `values` comes to through plain views, if it does nothing else."""
    body = values.body
    while isinstance(body, Load) and isinstance(view := body.tensor, Pointwise) and view.is_plain:
        if not isinstance(view.values.body, Load):
            break
        body = view.values.at(body.index, body.mask)
    return body if isinstance(body, Load) else None


def as_position(value: Scalar, depth: int = _DEEPEST_POSITION) -> Dim | None:
    """An integer as an expression in the axes, if it is made from those alone, as by `arange` and views."""
    if value.dtype not in ("int32", "int64") or not depth:
        return None
    match value:
        case Const(value=number):
            return int(number)
        case IndexValue(value=position) if not value.children:
            return position
        case Load(tensor=Pointwise(is_plain=True) as source, index=index, mask=()) if not value.children:
            return as_position(source.values.at(index), depth - 1)
        case Op(name="cast" | "add", arguments=arguments):
            parts = [part for argument in arguments if (part := as_position(argument, depth - 1)) is not None]
            return total(parts) if len(parts) == len(arguments) and fits_32_bits(total(parts)) else None
    return None


def topological_order(
    roots: Iterable[Tensor],
    skip: Callable[[Tensor], bool] = lambda _: False,
    inputs_of: Callable[[Tensor], Sequence[Tensor]] = lambda tensor: tensor.inputs,
) -> list[Tensor]:
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            order.append(tensor)
        elif tensor not in seen and not skip(tensor):
            seen.add(tensor)
            stack.append((tensor, True))
            stack.extend((source, False) for source in reversed(inputs_of(tensor)))
    return order
