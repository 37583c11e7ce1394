"""Generates the load and store functions through which a template reaches memory.

A hook takes one integer for each axis that the template walks. The last counts vectors of `width` elements.
"""

from collections.abc import Callable, Sequence

from vkdelegate.compiler.codegen.bindings import Bindings
from vkdelegate.compiler.codegen.emitter import FunctionBody, spell, spell_atom
from vkdelegate.compiler.ir.layout import filled_load, vector_of
from vkdelegate.compiler.ir.primitives import Custom, Field, bind_axes, unflatten
from vkdelegate.compiler.ir.scalar import Mask, as_dim, cast, position, rewrite, simplify_mask
from vkdelegate.compiler.passes.fusion import Kernel
from vkdelegate.serialization.dtypes import ITEMSIZE
from vkdelegate.serialization.symbolic import Atom, Dim, Shape, product

Locate = Callable[..., Sequence[Dim]]  # from the template's positions to a tensor's index


def _same(*index: Dim) -> Sequence[Dim]:
    return index


class Hooks:
    def __init__(self, kernel: Kernel, bindings: Bindings) -> None:
        self.functions: list[str] = []
        self.bindings = bindings
        self._kernel = kernel

    def size(self, dim: Dim) -> str:
        """`dim` as one GLSL expression."""

        def name(atom: Atom) -> str:
            return spell_atom(atom, self.bindings, name)

        return spell(dim, name)

    def load(
        self,
        name: str,
        values: Field,
        width: int,
        walked: Shape | None = None,
        locate: Locate = _same,
    ) -> None:
        """Define `void name(positions..., out T values[width])`. Lanes past the end read nothing."""
        shape = walked or values.shape
        index, mask = _positions(shape, width)
        value = values.at(locate(*index), mask)
        body = FunctionBody(self.bindings, width)
        body.assign("values", value)
        self._add("void", name, shape, body, f"out {self.bindings.compute_type(value.dtype)} values[{width}]")

    def load_flat(self, name: str, values: Field) -> None:
        """Define `void name(int position, out T value[1])`, in row-major order."""
        self.load(name, values, 1, (product(values.shape),), lambda at: unflatten(at, values.shape))

    def load_vector(self, name: str, values: Field, dtype: str) -> None:
        """Define `uvec4 name(positions...)`, which gives 16 bytes of `dtype` from an aligned row."""
        width = 16 // ITEMSIZE[dtype]
        value = values.at(_positions(values.shape, width)[0])
        body = FunctionBody(self.bindings, width)
        stored = filled_load(value)
        if stored is None or not body.return_stored_vector(*stored, dtype):
            body.return_words(value, dtype)
        self._add("uvec4", name, values.shape, body)

    def store(self, width: int, walked: Shape | None = None, locate: Locate = _same) -> None:
        """Define `void store(positions..., T result[width])`: the epilogue and every write of the kernel."""
        kernel, root = self._kernel, self._kernel.root.tensor
        shape = walked or root.shape
        index, mask = _positions(shape, width)
        positions = bind_axes(kernel.root.walked, locate(*index))
        body = FunctionBody(self.bindings, width)
        for write in self._kernel.writes:
            place = [as_dim(rewrite(cast(at, "int32"), positions, mask)) for at in write.index]
            body.store(write.tensor, place, rewrite(write.value, positions, mask), mask)
        parts = range(len(kernel.stages) if kernel.operands or isinstance(root, Custom) else 0)
        kind = self.bindings.compute_type(root.dtype)
        self._add("void", "store", shape, body, *(f"{kind} result{part}[{width}]" for part in parts))

    def _add(self, returns: str, name: str, shape: Shape, body: FunctionBody, *parameters: str) -> None:
        positions = [*(f"int p{axis}" for axis in range(len(shape) - 1)), "int vector"]
        lines = [f"{returns} {name}({', '.join((*positions, *parameters))}) {{", *(f"  {x}" for x in body.lines()), "}"]
        self.functions.append("\n".join(lines))


def _positions(shape: Shape, width: int) -> tuple[tuple[Dim, ...], Mask]:
    """A hook's parameters as an index into `shape`, and the mask that cuts off a ragged last vector."""
    last, _ = vector_of(shape[-1], width)
    index = (*(position(f"p{axis}", size) for axis, size in enumerate(shape[:-1])), last)
    return index, simplify_mask([shape[-1] - 1 - last]) or ()
