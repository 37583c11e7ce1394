"""Decides which tensors reach memory, and folds all the others into their readers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vkdelegate.compiler.ir.expressions import (
    Const,
    Field,
    Load,
    Op,
    Purpose,
    Scalar,
    Select,
    Tensor,
    loads,
    rewrite,
    tensors_read,
    walk,
)
from vkdelegate.compiler.ir.layout import Storage, bindings_for, filled_load, is_vector_view, natural_order
from vkdelegate.compiler.ir.limits import ROW_ALIGNMENT
from vkdelegate.compiler.ir.primitives import Pointwise, Reduce, Scatter, Source, for_purpose, row_alignment
from vkdelegate.compiler.passes.decoding import codes_of, with_codes_in_rows
from vkdelegate.compiler.passes.precision import HalfPolicy
from vkdelegate.compiler.passes.scopes import ALWAYS, Scope, Scopes
from vkdelegate.serialization.symbolic import Dim, Shape, atoms, has_32_bit_terms, product, upper
from vkdelegate.serialization.target import Target

_MAX_INLINED_NODES = 96
_MAX_REPEATED_NODES = 24
_MAX_INDEX_TERMS = 64
RESERVED_BINDINGS = 2  # for the sizes and the fault flag


@dataclass(frozen=True)
class Stage:
    """A tensor that is computed and stored."""

    tensor: Tensor  # what its readers load
    primitive: Tensor  # the same values, from operands that read only stored tensors
    is_constant: bool
    allows_half: bool
    scope: Scope = ALWAYS
    awaited: tuple[Tensor, ...] = ()  # beside its operands, such as the sizes from data that it uses

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (*self.primitive.inputs, *self.awaited)

    @property
    def walked(self) -> Shape:
        """The shape whose positions its kernel computes."""
        return self.primitive.values.shape if isinstance(self.primitive, Scatter) else self.tensor.shape


def _is_view(body: Scalar) -> bool:
    while isinstance(body, Select) and isinstance(body.outside, Const):
        body = body.inside
    # Negation is exact and free, and rotary embeddings concatenate it.
    body = body.arguments[0] if isinstance(body, Op) and body.name == "neg" else body
    return isinstance(body, Load) and not body.children


def _is_modest(index: Dim) -> bool:
    """Each view in a chain multiplies an index's length and range, until storing a tensor starts both afresh."""
    return isinstance(index, int) or (index.length <= _MAX_INDEX_TERMS and has_32_bit_terms(index))


class Inliner:
    """Visits the tensors of a topological order."""

    def __init__(self, scopes: Scopes, policy: HalfPolicy, target: Target) -> None:
        order, self._scopes = scopes.order, scopes
        self.stages: list[Stage] = []
        self.storages: dict[Tensor, Storage] = {}
        self._inlined: dict[Tensor, Field] = {}
        self._policy = policy
        self._target = target
        self._constants: set[Tensor] = set()
        for tensor in order:
            if self._is_constant(tensor):
                self._constants.add(tensor)
        self._repeated = self._find_repeated(order)
        for tensor in order:
            self.visit(tensor)

    def _is_constant(self, tensor: Tensor) -> bool:
        if isinstance(tensor, Source):
            return tensor.kind == "weight"
        nodes = walk(*tensor.bodies)
        dims = (
            *(size for item in tensor.operands.values() for size in item.shape),
            *(dim for n in nodes for dim in n.dims),
        )
        is_static = not any(atom.is_size for dim in dims for atom in atoms(dim))
        return is_static and not tensor.purpose.is_kept and self._constants.issuperset(tensor.inputs)

    def _find_repeated(self, order: Sequence[Tensor]) -> set[Tensor]:
        """Tensors whose elements would be computed more than once if they were inlined."""
        repeated: set[Tensor] = set()
        reads: Counter[Tensor] = Counter()
        for reader in reversed(order):
            if reads[reader] > 1:
                repeated.add(reader)
            is_view = isinstance(reader, Pointwise) and reader.is_plain and _is_view(reader.values.body)
            passes_on = is_view and reader in repeated
            for item in reader.operands.values():
                for load in loads(item.body):
                    reads[load.tensor] += 1
                    is_broadcast = upper(product(item.shape)) > upper(load.tensor.numel)
                    in_every_run = load.tensor in self._constants and reader not in self._constants
                    in_every_step = len(self._scopes[reader].loops) > len(self._scopes[load.tensor].loops)
                    if passes_on or is_broadcast or in_every_run or in_every_step:
                        repeated.add(load.tensor)
        return repeated

    def visit(self, tensor: Tensor) -> None:
        closed = self._close(tensor)
        self._policy.note(tensor, self._inlined)
        if not isinstance(closed, Pointwise):
            self._store(tensor, closed)
        elif tensor in self._constants and (decoded := self._as_decoding(closed)):
            self._inlined[tensor] = decoded
        elif self._should_inline(tensor, closed):
            self._inlined[tensor] = closed.values
        else:
            self._store(tensor, closed)

    def _as_decoding(self, constant: Pointwise) -> Field | None:
        if (codes := codes_of(constant.values)) is None:
            return None
        is_in_rows = not codes.mask and is_vector_view(Field(constant.shape, codes), ROW_ALIGNMENT, self.storages)
        if constant.purpose is not Purpose.ROWS or is_in_rows:
            return constant.values
        rows, decoded = with_codes_in_rows(constant.values, codes)
        if rows not in self.storages:
            self._constants.add(rows)
            self._store(rows, rows)
        return decoded

    def _close(self, tensor: Tensor) -> Tensor:
        """The tensor with its inlined inputs written out, storing inputs until the bindings suffice."""

        def expand(load: Load) -> Scalar:
            source = self._inlined.get(load.tensor)
            return source.at(load.index, load.mask) if source else load

        def bindings(*tensors: Tensor) -> int:
            return bindings_for(tensors, self.storages, self._target)

        while True:
            closed = tensor.with_operands(lambda item: Field(item.shape, rewrite(item.body, on_load=expand)))
            widths = {t: bindings(t, *tensors_read([self._inlined[t]])) for t in tensor.inputs if t in self._inlined}
            widths = {t: width for t, width in widths.items() if width > 2 * bindings(t)}
            bound = (tensor, *closed.inputs, *self._scopes.of_stage(tensor, closed)[1])
            if not widths or bindings(*bound) + RESERVED_BINDINGS <= self._target.max_bindings:
                return closed
            widest = max(widths, key=widths.__getitem__)
            self._store(widest, for_purpose(widest.purpose, self._inlined.pop(widest)))

    def _should_inline(self, tensor: Tensor, closed: Pointwise) -> bool:
        if tensor.purpose is not Purpose.VALUE:
            may_be_a_view = tensor.purpose in (Purpose.ROWS, Purpose.STORED)
            return may_be_a_view and is_vector_view(closed.values, row_alignment(tensor), self.storages)
        nodes = list(walk(closed.values.body))
        if not all(_is_modest(dim) for node in nodes for dim in node.dims):
            return False
        if _is_view(closed.values.body):
            return True
        # Codes are smaller than what they stand for, and quick to decode again.
        quantization = tensor.quantization if isinstance(tensor, Pointwise) else None
        if quantization and all(source in self.storages for source in tensors_read([quantization.codes])):
            return len(nodes) <= _MAX_REPEATED_NODES
        if tensor in self._repeated:
            return len(nodes) <= _MAX_REPEATED_NODES and not any(isinstance(node, Load) for node in nodes)
        return len(nodes) <= _MAX_INLINED_NODES

    def _store(self, tensor: Tensor, closed: Tensor) -> None:
        order = tuple(range(tensor.rank))
        if isinstance(closed, Pointwise | Reduce) and tensor.purpose is Purpose.VALUE:
            order = tuple(axis for axis in natural_order(closed.values, self.storages) if axis < tensor.rank)
        dtype = self._policy.stored_dtype(tensor, closed)
        self.storages[tensor] = Storage(
            tensor.shape, "int4" if self._holds_nibbles(closed) else dtype, order, tensor.slot
        )
        if not isinstance(tensor, Source) and tensor.numel != 0:
            allows_half = self._policy.allows_half_operands(tensor, closed)
            is_constant = tensor in self._constants
            when = () if is_constant else self._scopes.of_stage(tensor, closed)
            self.stages.append(Stage(tensor, closed, is_constant, allows_half, *when))

    def _holds_nibbles(self, closed: Tensor) -> bool:
        if not isinstance(closed, Pointwise) or closed.purpose is not Purpose.ROWS:
            return closed.purpose is Purpose.NIBBLES
        copied = filled_load(closed.values.body)
        return copied is not None and self.storages[copied[0].tensor].dtype == "int4"
