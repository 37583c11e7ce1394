"""Products of quantized activations and weights, computed on their 8-bit codes."""

from collections.abc import Callable
from dataclasses import dataclass

from vkdelegate.compiler.ir.expressions import Const, Field, Load, Scalar, Tensor, cast
from vkdelegate.compiler.ir.positions import axes, position
from vkdelegate.compiler.ir.primitives import Matmul, Pointwise, field, pointwise
from vkdelegate.compiler.ops.common import At, aligned_rows, move_axis, reduce_field, reshape
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, atoms, exact_divide, upper

_GROUP_SIZES = (256, 128, 64, 32, 16)
_MAX_DEPTH = 1 << 16  # so that a sum of products fits 32 bits


@dataclass(frozen=True)
class Quantized:
    """A tensor's elements are `(codes - zeros) * scales`."""

    codes: Tensor
    scales: Field
    zeros: Field

    def varies(self, axis: int) -> bool:
        moving = atoms(axes(self.codes.shape)[axis])
        return not moving.isdisjoint(self.scales.body.indices | self.zeros.body.indices)

    def is_uniform_from(self, first_axis: int) -> bool:
        return not any(map(self.varies, range(first_axis, self.codes.rank)))

    def scale(self, at: At) -> Scalar:
        return cast(self.scales.at((*at, *[0] * (self.codes.rank - len(at)))), "float32")

    def zero(self, at: At) -> Scalar:
        return cast(self.zeros.at((*at, *[0] * (self.codes.rank - len(at)))), "int32")


def as_quantized(x: Tensor) -> Quantized | None:
    """If `x` is dequantized from 8 bits, or a view of that."""
    if isinstance(x, Pointwise) and x.quantization:
        codes, scales, zeros = x.quantization
        is_usable = codes.body.dtype == "int8" and x.dtype != "float64" and zeros.body.dtype.startswith("int")
        return Quantized(pointwise(x.shape, codes.at), scales, zeros) if is_usable else None
    view = x.values.body if isinstance(x, Pointwise) and x.is_plain else None
    if not isinstance(view, Load) or view.children or not (inner := as_quantized(view.tensor)):
        return None
    codes, scales, zeros = (
        Field(x.shape, item.at(view.index)) for item in (inner.codes.field, inner.scales, inner.zeros)
    )
    return Quantized(pointwise(x.shape, codes.at), scales, zeros)


def is_symmetric(weight: Quantized) -> bool:
    return isinstance(weight.zeros.body, Const) and weight.zeros.body.value == 0


def group_size(weight: Quantized) -> Dim | None:
    """How many neighbours in a row of [n, k] share a scale, if that suits the integer kernel."""
    row, depth = axes(weight.codes.shape)[0], weight.codes.shape[1]
    if not weight.varies(1):
        return depth
    for size in _GROUP_SIZES:
        if (groups := exact_divide(depth, size)) is not None:
            member = position("member", size)
            if atoms(member).isdisjoint(weight.scales.at((row, position("group", groups) * size + member)).indices):
                return size
    return None


def fits_integers(depth: Dim) -> bool:
    return 0 < upper(depth) <= _MAX_DEPTH


def multiply_codes(
    a: Tensor, b: Tensor, zero: Callable[[At], Scalar], group_scales: Field | None = None, dtype: str = "float32"
) -> Tensor:
    """[batch, m, k] less `zero` of its row, times [batch, n, k]. Both are views of aligned rows."""
    (batch, m, k), n = a.shape, b.shape[1]
    products = Matmul((batch, m, n), "float32" if group_scales else "int32", a.field, b.field, group_scales)

    def weight(at: At, step: At) -> Scalar:
        code = cast(b[(*at, *step)], products.dtype)
        return code * group_scales.at((*at, step[0] // (k // group_scales.shape[2]))) if group_scales else code

    def element(at: At) -> Scalar:
        offset = cast(zero(at[:2]), products.dtype)
        is_centred = isinstance(offset, Const) and not offset.value
        return cast(products[at] if is_centred else products[at] - offset * totals[at[0], at[2]], dtype)

    totals = reduce_field("add", (batch, n), (k,), weight)
    return pointwise(products.shape, element)


def integer_linear(x: Tensor, weight: Tensor) -> Tensor | None:
    """[m, k] times [n, k], if both are quantized in a way that the integer kernel serves."""
    a, b = as_quantized(x), as_quantized(weight)
    if not a or not b or a.varies(1) or not is_symmetric(b) or not fits_integers(x.shape[1]):
        return None
    if (size := group_size(b)) is None:
        return None
    (n, k), rows, columns = weight.shape, aligned_rows(a.codes), aligned_rows(b.codes)
    scales = None if size == k else field((1, n, k // size), lambda at: b.scale((at[1], at[2] * size)))
    sums = multiply_codes(
        reshape(rows, (1, *rows.shape)), reshape(columns, (1, *columns.shape)), lambda at: a.zero(at[1:]), scales
    )
    return pointwise((x.shape[0], n), lambda at: sums[(0, *at)] * a.scale(at[:1]) * (1 if scales else b.scale(at[1:])))


@lowers("_int_mm")
def int_mm(out: Value, a: Tensor, b: Tensor) -> Tensor:
    if not fits_integers(a.shape[1]):
        return reduce_field("add", out.shape, a.shape[1:], lambda at, k: cast(a[at[0], k[0]], "int32") * b[k[0], at[1]])
    # torchao makes `a` unsigned when it exports on a processor with VNNI and no AMX.
    zero = -128 if a.dtype == "uint8" else 0
    codes = pointwise(a.shape, lambda at: cast(cast(a[at], "int32") + zero, "int8")) if zero else a
    rows, columns = (reshape(x, (1, *x.shape)) for x in map(aligned_rows, (codes, move_axis(b, 0, 1))))
    return reshape(multiply_codes(rows, columns, lambda _: cast(zero, "int32"), dtype="int32"), out.shape)
