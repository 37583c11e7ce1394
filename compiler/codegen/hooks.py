"""Generates the load and store functions through which a template reaches memory.

A hook takes one integer for each axis that the template walks. The last counts vectors of `width` elements.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from vkdelegate.compiler.codegen.bindings import Bindings
from vkdelegate.compiler.codegen.emitter import FunctionBody, spell, spell_atom
from vkdelegate.compiler.codegen.two_step_loads import in_two_steps
from vkdelegate.compiler.ir.expressions import Field, Load, as_dim, cast, rewrite
from vkdelegate.compiler.ir.layout import filled_load, vector_of
from vkdelegate.compiler.ir.positions import Mask, bind_axes, position, simplify_mask, unflatten
from vkdelegate.compiler.ir.primitives import Custom, Matmul
from vkdelegate.compiler.passes.fusion import FusedKernel
from vkdelegate.serialization.dtypes import ITEMSIZE
from vkdelegate.serialization.symbolic import Atom, Dim, Shape, product

Locate = Callable[..., Sequence[Dim]]  # from the template's positions to a tensor's index


def _same(*index: Dim) -> Sequence[Dim]:
    return index


class Hooks:
    """Those of one kernel. Its variants share most of them, so each is written just once."""

    def __init__(self, kernel: FusedKernel, bindings: Bindings) -> None:
        self.functions: list[str] = []
        self.bindings = bindings
        self._kernel = kernel
        self._written: dict[Hashable, str] = {}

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

        def write() -> str:
            shape = walked or values.shape
            index, mask = _positions(shape, width)
            value, body = values.at(locate(*index), mask), self._loading_body(width)
            body.assign("values", value)
            result = f"out {self.bindings.compute_type(value.dtype)} values[{width}]"
            return _function(f"void {name}", [*_parameters(shape), result], body)

        self._define((name, values, width, locate), write)

    def load_flat(self, name: str, values: Field) -> None:
        """Define `void name(int position, out T value[1])`, in row-major order."""
        self.load(name, values, 1, (product(values.shape),), lambda at: unflatten(at, values.shape))

    def load_vector(self, name: str, values: Field, dtype: str) -> None:
        """Define `uvec4 name(positions...)` and `uvec4 finish_name(uvec4)`, which in turn give 16 bytes of `dtype`."""

        def write() -> str:
            width = 16 // ITEMSIZE[dtype]
            value = values.at(_positions(values.shape, width)[0])
            read, finish = self._loading_body(width), self._loading_body(width)
            finish.return_vector([f"raw.{word}" for word in "xyzw"])
            stored = filled_load(value)
            if stored is None or not read.return_stored_vector(*stored, dtype):
                if steps := in_two_steps(value, dtype, partial(self._loading_body, width)):
                    read, finish = steps
                else:
                    read.return_words(value, dtype)
            reading = _function(f"uvec4 {name}", _parameters(values.shape), read)
            return f"{reading}\n{_function(f'uvec4 finish_{name}', ['uvec4 raw'], finish)}"

        self._define((name, values, dtype), write)

    def load_bits(self, name: str, values: Field, width: int) -> None:
        """Define `uvec4 name(positions...)`, for values that are a load of `width` elements in 16 aligned bytes."""

        def write() -> str:
            load, body = values.at(_positions(values.shape, width)[0]), self._loading_body(width)
            assert isinstance(load, Load)
            bits = body.raw_bits(load)
            assert bits
            body.return_vector(bits.words)
            return _function(f"uvec4 {name}", _parameters(values.shape), body)

        self._define((name, values, width), write)

    def store(self, width: int, walked: Shape | None = None, locate: Locate = _same) -> None:
        """Define `void store(positions..., T result[width])`: the epilogue and every write of the kernel."""

        def write() -> str:
            kernel, root = self._kernel, self._kernel.primitive
            shape = walked or root.shape
            index, mask = _positions(shape, width)
            positions = bind_axes(kernel.root.walked, locate(*index))
            body = FunctionBody(self.bindings, width)
            for item in kernel.writes:
                place = [as_dim(rewrite(cast(at, "int32"), positions, mask)) for at in item.index]
                body.store(item.tensor, place, rewrite(item.value, positions, mask), mask)
            parts = range(len(kernel.stages) if kernel.operands or isinstance(root, Custom) else 0)
            results = (f"{self.bindings.compute_type(root.dtype)} result{part}[{width}]" for part in parts)
            return _function("void store", [*_parameters(shape), *results], body)

        self._define(("store", width, locate), write)

    def _loading_body(self, width: int) -> FunctionBody:
        """A matmul's loads only decode and scale, which regrouping cannot spoil."""
        is_hot = isinstance(self._kernel.primitive, Matmul) and self.bindings.target.traits.has_slow_precise
        return FunctionBody(self.bindings, width, is_precise=not is_hot)

    def _define(self, key: Hashable, write: Callable[[], str]) -> None:
        if key not in self._written:
            self._written[key] = write()
        self.functions.append(self._written[key])


def _parameters(shape: Shape) -> list[str]:
    return [*(f"int p{axis}" for axis in range(len(shape) - 1)), "int vector"]


def _function(head: str, parameters: Sequence[str], body: FunctionBody) -> str:
    return "\n".join([f"{head}({', '.join(parameters)}) {{", *(f"  {line}" for line in body.lines()), "}"])


def _positions(shape: Shape, width: int) -> tuple[tuple[Dim, ...], Mask]:
    """A hook's parameters as an index into `shape`, and the mask that cuts off a ragged last vector."""
    last, _ = vector_of(shape[-1], width)
    index = (*(position(f"p{axis}", size) for axis, size in enumerate(shape[:-1])), last)
    return index, simplify_mask([shape[-1] - 1 - last]) or ()
