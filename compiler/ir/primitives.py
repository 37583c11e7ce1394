"""The primitives that every operator lowers to. A tensor is an immutable node of a DAG."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from vkdelegate.compiler.ir.scalar import (
    Const,
    Index,
    Interned,
    Load,
    Lookup,
    Mask,
    Number,
    Op,
    Scalar,
    constant,
    loads,
    position,
    rewrite,
)
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Atom, Dim, Shape, atoms, product

ROW_ALIGNMENT = 8  # elements: 16 bytes of halves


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


@dataclass(frozen=True)
class Field:
    """A value for each position of `shape`, as an expression in `axes(shape)`."""

    shape: Shape
    body: Scalar

    def at(self, index: Sequence[Dim], mask: Mask = ()) -> Scalar:
        return rewrite(self.body, bind_axes(self.shape, index), mask)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(metaclass=Interned):
    shape: Shape
    dtype: str
    fields: tuple[Field, ...]  # everything that it is computed from

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def numel(self) -> Dim:
        return product(self.shape)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tensors_read(self.fields)

    @property
    def field(self) -> Field:
        return Field(self.shape, self[axes(self.shape)])

    def __getitem__(self, index: Sequence[Dim]) -> Scalar:
        assert len(index) == self.rank, f"{len(index)} indices for {self}"
        if self.numel == 0:
            return constant(0, self.dtype)
        # The edge dialect turns numbers into tensors; lowerings should still see them as numbers.
        if type(self) is Pointwise and isinstance(self.fields[0].body, Const):
            return self.fields[0].body
        return Load(self.dtype, self, tuple(0 if size == 1 else at for at, size in zip(index, self.shape)), ())

    def checked(self, index: Sequence[Dim]) -> Scalar:
        """Like indexing, but positions read from data are checked even if the element does not vary with them."""
        lookups = sorted({atom for at in index for atom in atoms(at) if isinstance(atom, Lookup)}, key=repr)
        return Op(self.dtype, "after", (*(lookup.source for lookup in lookups), self[index]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.dtype}{list(self.shape)}>"


@dataclass(frozen=True, eq=False, repr=False)
class Source(Tensor):
    kind: Literal["input", "weight", "state"]
    value: Value


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Tensor):
    """Its one field, element by element. Views, padding, concatenation and gathers are all pointwise."""


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Pointwise):
    """A pointwise that a kernel reads in aligned vectors along the last axis. It is copied if it has to be."""


@dataclass(frozen=True, eq=False, repr=False)
class Nibbles(Pointwise):
    """A constant of int8 values from -8 to 7, which is stored two to a byte."""


@dataclass(frozen=True, eq=False, repr=False)
class Dequantized(Pointwise):
    """`(codes - zeros) * scales`, with those parts at hand for products that work on the codes."""

    codes: Field
    scales: Field
    zeros: Field


@dataclass(frozen=True, eq=False, repr=False)
class Kept(Pointwise):
    """A pointwise that every run stores densely and in its own dtype."""


@dataclass(frozen=True, eq=False, repr=False)
class Output(Kept):
    number: int


@dataclass(frozen=True, eq=False, repr=False)
class Tap(Output):
    """An output that only observes: it is computed from what is stored anyway, in a kernel of its own."""


@dataclass(frozen=True, eq=False, repr=False)
class Check(Kept):
    """Computed in every run though nothing reads it, because it may fail the run."""


@dataclass(frozen=True, eq=False, repr=False)
class Update(Kept):
    """Overwrites `state`, after everything else has read it."""

    state: Value


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Tensor):
    """`state`, changed in place. The fields are the new values and their row-major addresses."""

    state: Value


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Tensor):
    """Combines the field's trailing axes, those past `shape`."""

    operation: str


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Tensor):
    """Running combination along each row of [rows, length]."""

    operation: str


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Tensor):
    """Normalizes each row of [rows, length]."""

    kind: Literal["layer_norm", "rms_norm", "softmax", "log_softmax"]
    epsilon: float


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Tensor):
    """[batch, m, k] and [batch, n, k] give [batch, m, n]. A convolution is a matmul of a window view."""


@dataclass(frozen=True, eq=False, repr=False)
class IntegerMatmul(Matmul):
    """Of int8 operands. A third field, [batch, n, groups], scales equal groups along k and makes the result a float."""


@dataclass(frozen=True, eq=False, repr=False)
class NormalizedMatmul(Matmul):
    """Each row of the result is divided by the standard deviation of that row of the first field."""

    epsilon: float


@dataclass(frozen=True, eq=False, repr=False)
class Matvec(Tensor):
    """A matmul with an m of 1. With a third field, the result is divided by that row's root mean square."""

    epsilon: float


@dataclass(frozen=True, eq=False, repr=False)
class Depthwise(Tensor):
    """A padded [image, y, x, channel] and weights [y, x, channel] give [image, y, x, channel]."""

    stride: tuple[int, int]
    dilation: tuple[int, int]


@dataclass(frozen=True)
class Scoring:
    scale: float
    is_causal: bool
    window: int = 0  # if not 0, a query sees only this many keys, up to its own
    softcap: float = 0.0  # if not 0, scores are squeezed into this range by tanh
    chunk: int = 0  # if not 0, the keys fall into chunks of this many, and a query sees only its own
    has_sinks: bool = False  # each head has one more score, which takes its share of the weight and has no value


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Tensor):
    """Gives [batch, query, head, size]. The fields are queries, keys and values, the first query's position among
    the keys, perhaps a bias, and perhaps each head's sink. The first three and the bias are [batch, head, ...]."""

    scoring: Scoring


@dataclass(frozen=True, eq=False, repr=False)
class VectorAttention(Attention):
    """Of one query, giving [batch, split, head, size]. Several splits each add a vector with their log weight."""

    group: int  # neighbouring heads that share keys and values


class CustomVariant(NamedTuple):
    source: str
    threads: int
    groups: Dim
    features: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Tensor):
    """Result `number` of a user's shader, which knows its fields by `names`."""

    names: tuple[str, ...]
    numbers: tuple[tuple[str, Number | Dim], ...]
    variants: tuple[CustomVariant, ...]
    results: tuple[tuple[Shape, str], ...]
    number: int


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
    return Pointwise(values.shape, body.dtype, (values,))


def tensors_read(fields: Iterable[Field]) -> tuple[Tensor, ...]:
    return tuple(dict.fromkeys(load.tensor for load in loads(*(item.body for item in fields))))


def topological_order(roots: Iterable[Tensor], skip: Callable[[Tensor], bool] = lambda _: False) -> list[Tensor]:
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
            stack.extend((source, False) for source in reversed(tensor.inputs))
    return order
