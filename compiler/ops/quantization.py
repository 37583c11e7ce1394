"""Quantize, dequantize and choose parameters, for torchao and for PT2E. Each step rounds as PyTorch's does,
because one differing bit in a scale can move a whole code."""

from collections.abc import Callable, Sequence

import numpy as np

from vkdelegate.compiler.ir.expressions import Const, Field, Op, Operand, Purpose, Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import where
from vkdelegate.compiler.ir.primitives import Pointwise, Quantization, field, for_purpose, pointwise
from vkdelegate.compiler.ops.common import At, Input, compute_dtype, promote, reduce, reshape
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.dtypes import FLOATS, INTEGERS, NUMPY_DTYPES
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape, exact_divide, minimum, product

_SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126, "float32": 2.0**-126, "float64": 2.0**-1022}


def _pt2e(*names: str) -> list[str]:
    return [f"quantized_decomposed::{name}" for name in names]


def _rounded(value: Operand, dtype: str) -> Scalar:
    return cast(cast(value, dtype), compute_dtype(dtype))


def _code_range(dtype: str, low: Input | None, high: Input | None) -> tuple[Input, Input]:
    if dtype not in INTEGERS:
        raise UnsupportedError(f"it quantizes to {dtype}")
    return int(np.iinfo(dtype).min) if low is None else low, int(np.iinfo(dtype).max) if high is None else high


def _as_computed(x: Tensor) -> Tensor:
    """PT2E widens the parameters that it chooses to 64 bits. Undoing that spares the device double precision."""
    body = x.values.body if isinstance(x, Pointwise) and x.is_plain else None
    if x.dtype == "float64" and isinstance(body, Op) and body.name == "cast" and body.arguments[0].dtype == "float32":
        return pointwise(x.shape, Field(x.shape, body.arguments[0]).at)
    return x


def _blocks(shape: Shape, block: Sequence[Dim]) -> Shape:
    counts = tuple(1 if size == extent else exact_divide(size, extent) for size, extent in zip(shape, block))
    if None in counts:
        raise UnsupportedError("its blocks do not divide the tensor")
    return tuple(count or 0 for count in counts)


def by_block(parameter: Input | None, shape: Shape, block: Sequence[Dim]) -> Field:
    """For each element of `shape`, the parameter of its block."""
    if not isinstance(parameter, Tensor) or parameter.numel == 0:
        number = 0 if parameter is None or isinstance(parameter, Tensor) else parameter
        return Field(shape, cast(number, "float64" if isinstance(number, float) else "int64"))
    counts = _blocks(shape, block) if parameter.numel != 1 else (1,) * len(shape)
    table = reshape(_as_computed(parameter), counts)
    return field(shape, lambda at: table[[0 if n == 1 else i // size for i, size, n in zip(at, block, counts)]])


def _quantize(
    out: Value,
    x: Tensor,
    block: Sequence[Dim],
    scale: Input,
    zero: Input | None,
    low: Input | None,
    high: Input | None,
    dtype: str,
    rounds_last: bool = False,
) -> Tensor:
    scales, zeros = (by_block(parameter, x.shape, block) for parameter in (scale, zero))
    limits = [by_block(limit, x.shape, x.shape) for limit in _code_range(out.dtype, low, high)]

    def element(at: At) -> Scalar:
        step = scales.at(at)
        if isinstance(step, Const):
            inverse = _rounded(
                1 / step.value if step.value else np.inf, step.dtype if isinstance(scale, Tensor) else dtype
            )
        else:
            inverse = _rounded(op("exact_div", 1, cast(step, compute_dtype(step.dtype))), step.dtype)
        value = _rounded(_rounded(x[at], dtype) * cast(inverse, compute_dtype(dtype)), dtype)
        shifted = _rounded((value if rounds_last else op("round", value)) + cast(zeros.at(at), value.dtype), dtype)
        code = op("round", shifted) if rounds_last else shifted
        return op("min", op("max", code, cast(limits[0].at(at), code.dtype)), cast(limits[1].at(at), code.dtype))

    return pointwise(x.shape, lambda at: cast(element(at), out.dtype))


def _working_dtype(x: Tensor, scale: Input) -> str:
    return promote(x, _as_computed(scale)) if isinstance(scale, Tensor) else x.dtype


def dequantize(codes: Tensor, block: Sequence[Dim], scale: Input, zero: Input | None, dtype: str) -> Tensor:
    scales, zeros = (by_block(parameter, codes.shape, block) for parameter in (scale, zero))
    working = "float64" if scales.body.dtype == "float64" and isinstance(scale, Tensor) else compute_dtype(dtype)

    def element(at: At) -> Scalar:
        code, offset = cast(codes[at], working), cast(zeros.at(at), working)
        centred = code if isinstance(offset, Const) and not offset.value else code - offset
        return cast(centred * cast(scales.at(at), working), dtype)

    return Pointwise(codes.shape, dtype, field(codes.shape, element), Quantization(codes.field, scales, zeros))


def _channel_block(x: Tensor, axis: int) -> Shape:
    return tuple(1 if number == axis % x.rank else size for number, size in enumerate(x.shape))


def row_block(x: Tensor, length: Dim | None = None) -> Shape:
    return (*[1] * (x.rank - 1), x.shape[-1] if length is None else minimum(length, x.shape[-1]))


@lowers("torchao::quantize_affine")
def quantize_affine(
    out: Value, x: Tensor, block: Sequence[Dim], scale: Tensor, zero: Tensor | None, _: str, *limits: int | None
) -> Tensor:
    return _quantize(out, x, block, scale, zero, limits[0], limits[1], promote(x, reshape(scale, (scale.numel,))))


@lowers("torchao::dequantize_affine")
def dequantize_affine(
    out: Value, x: Tensor, block: Sequence[Dim], scale: Tensor, zero: Tensor | None, *_: object
) -> Tensor:
    return dequantize(x, block, scale, zero, out.dtype)


@lowers(*_pt2e("quantize_per_tensor", "quantize_per_tensor.tensor", "quantize_per_tensor.tensor2"))
def quantize_tensor(out: Value, x: Tensor, scale: Input, zero: Input, low: Input, high: Input, *_: object) -> Tensor:
    return _quantize(out, x, x.shape, scale, zero, low, high, compute_dtype(x.dtype))


@lowers(*_pt2e("dequantize_per_tensor", "dequantize_per_tensor.tensor", "dequantize_per_tensor.tensor2"))
def dequantize_tensor(out: Value, x: Tensor, scale: Input, zero: Input, *_: object) -> Tensor:
    return dequantize(x, x.shape, scale, zero, out.dtype)


@lowers(*_pt2e("quantize_per_channel"))
def quantize_channels(
    out: Value, x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, _: str
) -> Tensor:
    return _quantize(out, x, _channel_block(x, axis), scale, zero, low, high, compute_dtype(_working_dtype(x, scale)))


@lowers(*_pt2e("dequantize_per_channel"))
def dequantize_channels(out: Value, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, *_: object) -> Tensor:
    return dequantize(x, _channel_block(x, axis), scale, zero, out.dtype)


@lowers(*_pt2e("quantize_per_token", "quantize_per_channel_group"))
def quantize_rows(
    out: Value, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, _: str, group: int | None = None
) -> Tensor:
    return _quantize(out, x, row_block(x, group), scale, zero, low, high, _working_dtype(x, scale), rounds_last=True)


@lowers(*_pt2e("dequantize_per_token", "dequantize_per_channel_group"))
def dequantize_rows(out: Value, x: Tensor, scale: Tensor, zero: Tensor | None, *rest: object) -> Tensor:
    return dequantize(x, row_block(x, rest[3] if isinstance(rest[3], int) else None), scale, zero, out.dtype)


def _from_extremes(
    x: Tensor, block: Sequence[Dim], shape: Shape, choose: Callable[[Scalar, Scalar], tuple[Scalar, Scalar]]
) -> list[Tensor]:
    """The scale and zero point of each block, from its least and greatest value with zero among them."""
    counts = _blocks(x.shape, block)
    split = reshape(x, [size for pair in zip(counts, block) for size in pair])
    low, high = (reshape(reduce(name, split, range(1, split.rank, 2)), (product(counts),)) for name in ("min", "max"))

    def chosen(at: At) -> tuple[Scalar, Scalar]:
        dtype = compute_dtype(x.dtype)
        return choose(op("min", cast(low[at], dtype), 0), op("max", cast(high[at], dtype), 0))

    # A scale may be far below half's range, so it is kept in single at any precision.
    scales = field(low.shape, lambda at: chosen(at)[0])
    results = for_purpose(Purpose.KEPT, scales), pointwise(low.shape, lambda at: chosen(at)[1])
    return [reshape(result, shape) for result in results]


def choose_parameters(
    x: Tensor, block: Sequence[Dim], shape: Shape, mapping: str, first: int, last: int, floor: float, centre: int
) -> list[Tensor]:
    def ratio(a: Operand, b: Operand) -> Scalar:
        return _rounded(op("exact_div", a, b), x.dtype)

    def choose(low: Scalar, high: Scalar) -> tuple[Scalar, Scalar]:
        if mapping == "ASYMMETRIC":
            scale = op("max", ratio(_rounded(high - low, x.dtype), last - first), floor)
            zero = _rounded(first - op("round", ratio(low, scale)), x.dtype)
            return scale, op("min", op("max", zero, first), last)
        if mapping == "SYMMETRIC":
            scale = ratio(op("max", -low, high), (last - first) / 2)
        else:
            scale = op("max", ratio(low, first), ratio(high, last))
        return op("max", scale, floor), cast(centre, scale.dtype)

    if x.dtype not in FLOATS:
        raise UnsupportedError(f"it chooses parameters for {x.dtype}")
    return _from_extremes(x, block, shape, choose)


@lowers("torchao::choose_qparams_affine")
def choose_affine(
    out: Value,
    x: Tensor,
    mapping: str,
    block: Sequence[Dim],
    dtype: str,
    low: int | None,
    high: int | None,
    floor: float | None,
    *_: object,
) -> list[Tensor]:
    first, last = _code_range(dtype, low, high)
    assert isinstance(first, int) and isinstance(last, int)
    floor = _SMALLEST_NORMAL.get(x.dtype, 0) if floor is None else floor
    return choose_parameters(x, block, out.shape, mapping, first, last, floor, int((first + last + 1) / 2))


@lowers(*_pt2e("choose_qparams.tensor"))
def choose_for_tensor(out: Value, x: Tensor, first: int, last: int, floor: float, _: str) -> list[Tensor]:
    return choose_parameters(x, x.shape, out.shape, "ASYMMETRIC", first, last, floor, 0)


@lowers(*_pt2e("choose_qparams_symmetric.tensor"))
def choose_symmetric_for_tensor(out: Value, x: Tensor, first: int, last: int, floor: float, dtype: str) -> list[Tensor]:
    return choose_parameters(x, x.shape, out.shape, "SYMMETRIC", first, last, floor, 128 * (dtype == "uint8"))


@lowers(*_pt2e("choose_qparams_per_token"))
def choose_for_tokens(out: Value, x: Tensor, _: str) -> list[Tensor]:
    def choose(low: Scalar, high: Scalar) -> tuple[Scalar, Scalar]:
        return op("exact_div", op("max", op("max", -low, high), 1e-5), 127), cast(0, low.dtype)

    return _from_extremes(x, row_block(x), out.shape, choose)


@lowers(*_pt2e("choose_qparams_per_token_asymmetric", "_choose_qparams_per_token_asymmetric_impl"))
def choose_asymmetric_for_tokens(out: Value, x: Tensor, _: str) -> list[Tensor]:
    def choose(low: Scalar, high: Scalar) -> tuple[Scalar, Scalar]:
        span = _rounded(op("exact_div", _rounded(high - low, x.dtype), 255), x.dtype)
        scale = op("max", span, float(np.finfo(NUMPY_DTYPES["float32"]).eps))
        below, above = (_rounded(op("exact_div", end, scale), x.dtype) for end in (low, high))
        zero = _rounded(where((below - 128) + (above + 127) > 0, -128 - below, 127 - above), x.dtype)
        return scale, op("round", op("min", op("max", zero, -128), 127))

    return _from_extremes(x, row_block(x), out.shape, choose)
