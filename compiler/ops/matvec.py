"""Matrix-vector products, which take in an RMS norm that comes before them."""

from vkdelegate.compiler.ir.primitives import Field, Matvec, Norm, Pointwise, Tensor, axes
from vkdelegate.compiler.ir.scalar import Load, Op, Scalar, loads, rewrite

_DEEPEST_SEARCH = 8


def _factors(body: Scalar) -> list[Scalar]:
    if isinstance(body, Op) and body.name == "mul":
        return [factor for operand in body.arguments for factor in _factors(operand)]
    return [body]


def _written_out(body: Scalar, depth: int = _DEEPEST_SEARCH) -> Scalar:
    """`body` with the views and products in it expanded."""

    def expand(load: Load) -> Scalar:
        source = load.tensor
        if not depth or not isinstance(source, Pointwise):
            return load
        inner = _written_out(source.fields[0].at(load.index, load.mask), depth - 1)
        return inner if any(isinstance(f, Load) and isinstance(f.tensor, Norm) for f in _factors(inner)) else load

    return rewrite(body, on_load=expand)


def multiply_vector(a: Tensor, b: Tensor) -> Tensor:
    """[batch, 1, k] times [batch, n, k]. A norm only scales its row, so it can scale the results instead."""
    (batch, _, k), shape = a.shape, (*a.shape[:2], b.shape[1])
    body = _written_out(a.field.body)
    row, _, column = axes(a.shape)
    norms = [load for load in loads(body) if isinstance(load.tensor, Norm)]
    if len(norms) == 1 and _factors(body).count(norms[0]) == 1 and norms[0].index == (row, column):
        norm = norms[0].tensor
        assert isinstance(norm, Norm)
        if norm.kind == "rms_norm" and norm.shape == (batch, k):
            raw = norm.fields[0].at((row, column))
            scaled = rewrite(body, on_load=lambda load: raw if load is norms[0] else load)
            return Matvec(shape, "float32", (Field(a.shape, scaled), b.field, Field(a.shape, raw)), norm.epsilon)
    return Matvec(shape, "float32", (a.field, b.field), 0.0)
