"""Lets a matmul of a few rows take in the RMS norm before it, which saves a barrier."""

from dataclasses import replace

from vkdelegate.compiler.ir.expressions import Field, Load, Op, Scalar, Tensor, loads, rewrite
from vkdelegate.compiler.ir.limits import FEW_ROWS, MAX_MATVEC_DEPTH
from vkdelegate.compiler.ir.positions import axes
from vkdelegate.compiler.ir.primitives import Matmul, Norm, Pointwise
from vkdelegate.serialization.symbolic import upper

_DEEPEST_SEARCH = 8


def has_few_rows(tensor: Tensor) -> bool:
    return suits_matvec(tensor) and upper(tensor.shape[1]) <= FEW_ROWS


def suits_matvec(tensor: Tensor) -> bool:
    if not isinstance(tensor, Matmul):
        return False
    return not tensor.is_on_codes and not tensor.divides_by_deviation and upper(tensor.depth) <= MAX_MATVEC_DEPTH


def _factors(body: Scalar) -> list[Scalar]:
    if isinstance(body, Op) and body.name == "mul":
        return [factor for operand in body.arguments for factor in _factors(operand)]
    return [body]


def _written_out(body: Scalar, depth: int = _DEEPEST_SEARCH) -> Scalar:
    """`body` with the views and products in it expanded, as far as they lead to a norm."""

    def expand(load: Load) -> Scalar:
        source = load.tensor
        if (
            not depth
            or not isinstance(source, Pointwise)
            or (isinstance(source.values.body, Op) and source.values.body.name != "mul")
        ):
            return load
        inner = _written_out(source.values.at(load.index, load.mask), depth - 1)
        return inner if any(isinstance(f, Load) and isinstance(f.tensor, Norm) for f in _factors(inner)) else load

    return rewrite(body, on_load=expand)


def with_rms_norm_inside(tensor: Tensor) -> Matmul | None:
    """None unless the tensor is a matmul whose rows are those of an RMS norm, times any gains."""
    if not isinstance(tensor, Matmul) or not suits_matvec(tensor):
        return None
    body, (batch, row, column) = _written_out(tensor.a.body), axes(tensor.a.shape)
    norms = [load for load in loads(body) if isinstance(load.tensor, Norm)]
    if len(norms) != 1 or _factors(body).count(norms[0]) != 1:
        return None
    norm, place = norms[0].tensor, (batch * tensor.shape[1] + row, column)
    assert isinstance(norm, Norm)
    if norm.kind != "rms_norm" or norms[0].index != place or norm.shape[1] != tensor.depth:
        return None
    raw = norm.values.at(place)
    scaled = rewrite(body, on_load=lambda load: raw if load is norms[0] else load)
    shape = tensor.a.shape
    return replace(tensor, a=Field(shape, scaled), unnormalized=Field(shape, raw), epsilon=norm.epsilon)
