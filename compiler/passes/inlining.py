"""Decides which tensors reach memory, and folds all the others into their readers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vkdelegate.compiler.ir.layout import Storage, bindings_for, filled_load, is_vector_view, natural_order
from vkdelegate.compiler.ir.primitives import (
    ROW_ALIGNMENT,
    Dequantized,
    Field,
    Kept,
    Nibbles,
    Pointwise,
    Reduce,
    Rows,
    Scatter,
    Source,
    Tensor,
    row_alignment,
    tensors_read,
)
from vkdelegate.compiler.ir.scalar import Const, Load, Op, Scalar, Select, loads, rewrite, walk
from vkdelegate.compiler.passes.decoding import codes_of, with_codes_in_rows
from vkdelegate.compiler.passes.precision import HalfPolicy
from vkdelegate.serialization.symbolic import Dim, Shape, atoms, has_32_bit_terms, product, upper
from vkdelegate.serialization.target import Target

_MAX_INLINED_NODES = 96
_MAX_REPEATED_NODES = 24
_MAX_INDEX_TERMS = 64
RESERVED_BINDINGS = 2  # for the sizes and the fault flag


@dataclass(frozen=True)
class Stage:
    """A tensor that is computed and stored, with fields that read only other stored tensors."""

    tensor: Tensor
    fields: tuple[Field, ...]
    is_constant: bool
    allows_half: bool

    @property
    def walked(self) -> Shape:
        """The shape whose positions its kernel computes."""
        return self.fields[0].shape if isinstance(self.tensor, Scatter) else self.tensor.shape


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

    def __init__(self, order: Sequence[Tensor], policy: HalfPolicy, target: Target) -> None:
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
        nodes = walk(*(item.body for item in tensor.fields))
        dims = (*(size for item in tensor.fields for size in item.shape), *(dim for n in nodes for dim in n.dims))
        is_static = not any(atom.is_size for dim in dims for atom in atoms(dim))
        return is_static and not isinstance(tensor, Kept | Scatter) and self._constants.issuperset(tensor.inputs)

    def _find_repeated(self, order: Sequence[Tensor]) -> set[Tensor]:
        """Tensors whose elements would be computed more than once if they were inlined."""
        repeated: set[Tensor] = set()
        reads: Counter[Tensor] = Counter()
        for reader in reversed(order):
            if reads[reader] > 1:
                repeated.add(reader)
            passes_on = type(reader) is Pointwise and reader in repeated and _is_view(reader.fields[0].body)
            for item in reader.fields:
                for load in loads(item.body):
                    reads[load.tensor] += 1
                    is_broadcast = upper(product(item.shape)) > upper(load.tensor.numel)
                    in_every_run = load.tensor in self._constants and reader not in self._constants
                    if passes_on or is_broadcast or in_every_run:
                        repeated.add(load.tensor)
        return repeated

    def visit(self, tensor: Tensor) -> None:
        fields = self._close(tensor)
        self._policy.note(tensor, self._inlined)
        if decoded := self._as_decoding(tensor, fields):
            self._inlined[tensor] = decoded
        elif isinstance(tensor, Pointwise) and self._should_inline(tensor, fields[0]):
            self._inlined[tensor] = fields[0]
        else:
            self._store(tensor, fields)

    def _as_decoding(self, tensor: Tensor, fields: Sequence[Field]) -> Field | None:
        codes = codes_of(fields[0]) if isinstance(tensor, Pointwise) and tensor in self._constants else None
        if codes is None:
            return None
        as_stored = Field(tensor.shape, codes)
        if not isinstance(tensor, Rows) or (not codes.mask and is_vector_view(as_stored, ROW_ALIGNMENT, self.storages)):
            return fields[0]
        rows, decoded = with_codes_in_rows(fields[0], codes)
        if rows not in self.storages:
            self._constants.add(rows)
            self._store(rows, rows.fields)
        return decoded

    def _close(self, tensor: Tensor) -> tuple[Field, ...]:
        """The tensor's fields with inlined inputs written out, storing inputs until the bindings suffice."""

        def expand(load: Load) -> Scalar:
            source = self._inlined.get(load.tensor)
            return source.at(load.index, load.mask) if source else load

        def bindings(written: Tensor, read: Sequence[Field]) -> int:
            return bindings_for((written, *tensors_read(read)), self.storages, self._target)

        while True:
            fields = tuple(Field(item.shape, rewrite(item.body, on_load=expand)) for item in tensor.fields)
            widths = {t: bindings(t, (self._inlined[t],)) for t in tensor.inputs if t in self._inlined}
            widths = {t: width for t, width in widths.items() if width > 2 * bindings(t, ())}
            if not widths or bindings(tensor, fields) + RESERVED_BINDINGS <= self._target.max_bindings:
                return fields
            widest = max(widths, key=widths.__getitem__)
            self._store(widest, (self._inlined.pop(widest),))

    def _should_inline(self, tensor: Pointwise, values: Field) -> bool:
        if isinstance(tensor, Kept | Nibbles):
            return False
        if isinstance(tensor, Rows):
            return is_vector_view(values, row_alignment(tensor), self.storages)
        nodes = list(walk(values.body))
        if not all(_is_modest(dim) for node in nodes for dim in node.dims):
            return False
        if _is_view(values.body):
            return True
        # Codes are smaller than what they stand for, and quick to decode again.
        if isinstance(tensor, Dequantized) and all(load.tensor in self.storages for load in loads(tensor.codes.body)):
            return len(nodes) <= _MAX_REPEATED_NODES
        if tensor in self._repeated:
            return len(nodes) <= _MAX_REPEATED_NODES and not any(isinstance(node, Load) for node in nodes)
        return len(nodes) <= _MAX_INLINED_NODES

    def _store(self, tensor: Tensor, fields: tuple[Field, ...]) -> None:
        order = tuple(range(tensor.rank))
        if type(tensor) in (Pointwise, Dequantized, Reduce):
            order = tuple(axis for axis in natural_order(fields[0], self.storages) if axis < tensor.rank)
        dtype, copied = (
            self._policy.stored_dtype(tensor, fields),
            isinstance(tensor, Rows) and filled_load(fields[0].body),
        )
        if isinstance(tensor, Nibbles) or (copied and self.storages[copied[0].tensor].dtype == "int4"):
            dtype = "int4"
        self.storages[tensor] = Storage(tensor.shape, dtype, order)
        if not isinstance(tensor, Source) and tensor.numel != 0:
            allows_half = self._policy.allows_half_operands(tensor, fields)
            self.stages.append(Stage(tensor, fields, tensor in self._constants, allows_half))
