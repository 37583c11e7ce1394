"""The shapes of an operator's results, from those of its arguments.

The files record only upper bounds, so other sizes must be worked out. A rule raises ValueError where sizes
disagree. An operator with no rule broadcasts its tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import (
    Dim,
    Shape,
    ceil_div,
    exact_divide,
    lower,
    maximum,
    minimum,
    product,
    total,
    upper,
)

Rule = Callable[..., Shape | list[Shape]]  # takes the first result's recorded shape, and then the arguments

RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def result_shapes(op: str, recorded: Shape, arguments: Sequence[Any]) -> list[Shape]:
    shapes = RULES.get(op.split(".")[1], _broadcast)(recorded, *arguments)
    return shapes if isinstance(shapes, list) else [shapes]


def _agree(*sizes: Dim) -> Dim:
    if len(set(sizes)) > 1:
        raise ValueError(f"the sizes {' and '.join(map(str, dict.fromkeys(sizes)))} differ")
    return sizes[0]


def _require(is_inside: bool) -> None:
    if not is_inside:
        raise ValueError("an index reaches past its tensor")


def _common(*shapes: Shape) -> Shape:
    columns = (
        [s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1] for axis in range(-max(map(len, shapes)), 0)
    )
    return tuple(_agree(*column or [1]) for column in columns)


def _with(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    axis %= max(len(shape), 1)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _broadcast(_: Shape, *arguments: Any) -> Shape:
    return _common((), *(item.shape for item in arguments if isinstance(item, Value)))


@_rule(
    "quantize_per_tensor dequantize_per_tensor quantize_per_token dequantize_per_token quantize_affine "
    "dequantize_affine apply_rotary_emb_interleaved custom_sdpa"
)
def _like_first(_: Shape, x: Value, *__: Any) -> Shape:
    return x.shape


@_rule("quantize_per_channel dequantize_per_channel")
def _by_channel(_: Shape, x: Value, scale: Value, _zero: Any, axis: int, *__: Any) -> Shape:
    return _with(x.shape, axis, _agree(x.shape[axis], scale.shape[0]))


@_rule("apply_rotary_emb apply_rotary_emb_hf")
def _rotated(_: Shape, query: Value, key: Value, *__: Any) -> list[Shape]:
    return [query.shape, key.shape]


@_rule("_native_batch_norm_legit_no_training")
def _batch_norm(recorded: Shape, x: Value, *_: Any) -> list[Shape]:
    return [_with(x.shape, 1, _agree(x.shape[1], recorded[1])), (0,), (0,)]


@_rule("native_layer_norm")
def _layer_norm(_: Shape, x: Value, row: Shape, *__: Any) -> list[Shape]:
    statistics = (*x.shape[: -len(row)], *[1] * len(row))
    return [(*x.shape[: -len(row)], *map(_agree, x.shape[-len(row) :], row)), statistics, statistics]


@_rule("native_group_norm")
def _group_norm(recorded: Shape, x: Value, *rest: Any) -> list[Shape]:
    return [_with(x.shape, 1, _agree(x.shape[1], recorded[1])), *[(x.shape[0], rest[-2])] * 2]


@_rule("choose_qparams")
def _tensor_parameters(recorded: Shape, *_: Any) -> list[Shape]:
    return [recorded, recorded]


@_rule("choose_qparams_per_token_asymmetric choose_qparams_affine")
def _token_parameters(recorded: Shape, x: Value, *_: Any) -> list[Shape]:
    return [recorded if product(recorded) == 1 != product(x.shape[:-1]) else (*x.shape[:-1], 1)[: len(recorded)]] * 2


@_rule("mean sum any amax amin argmax argmin")
def _reduced(_: Shape, x: Value, dims: Any, keeps: bool, *__: Any) -> Shape:
    axes = {dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(x.shape)))}
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keeps or axis not in axes)


@_rule("mm bmm")
def _product(_: Shape, a: Value, b: Value) -> Shape:
    _agree(a.shape[-1], b.shape[-2])
    return (*map(_agree, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


@_rule("addmm")
def _biased_product(__: Shape, bias: Value, a: Value, b: Value, *_: Any) -> Shape:
    _agree(a.shape[1], b.shape[0])
    return _common(bias.shape, (a.shape[0], b.shape[1]))


@_rule("linear")
def _linear(_: Shape, x: Value, weight: Value, *__: Any) -> Shape:
    _agree(x.shape[-1], weight.shape[-1])
    return (*x.shape[:-1], *weight.shape[:-1])


@_rule(
    "_weight_int8pack_mm linear_qcs4w linear_q4gsw linear_dq8ca_q4gsw linear_q8ta_q8csw q8ta_linear q8ta_linear_gemv"
)
def _packed_linear(recorded: Shape, x: Value, *_: Any) -> Shape:
    return (*x.shape[:-1], recorded[-1])


@_rule("sdpa")
def _attention(_: Shape, query: Value, key: Value, value: Value, *__: Any) -> Shape:
    _agree(query.shape[-1], key.shape[-1])
    _agree(key.shape[-2], value.shape[-2])
    return _with(query.shape, -1, value.shape[-1])


def _slide(sizes: Shape, *window: Sequence[Any], rounds_up: bool = False) -> Shape:
    """`window` is the taps, stride, padding and dilation."""

    def count(size: Dim, taps: Dim, stride: int, padding: int, dilation: int) -> Dim:
        room = size + 2 * padding - dilation * (taps - 1) - 1
        return minimum(ceil_div(room, stride), (size + padding - 1) // stride) + 1 if rounds_up else room // stride + 1

    return tuple(map(count, sizes, *(list(values) * len(sizes) for values in window)))


def _spread(sizes: Shape, *window: Sequence[Any]) -> Shape:
    each = zip(sizes, *(list(values) * len(sizes) for values in window))
    return tuple(
        (n - 1) * stride - 2 * pad + dilation * (taps - 1) + extra + 1 for n, taps, stride, pad, dilation, extra in each
    )


@_rule("convolution conv_with_clamp")
def _convolved(recorded: Shape, x: Value, weight: Value, _bias: Any, *rest: Any) -> Shape:
    *window, is_transposed, extra, groups = rest[:6]
    _agree(x.shape[1], weight.shape[0] if is_transposed else weight.shape[1] * groups)
    window = [weight.shape[2:], *window]
    return (
        x.shape[0],
        recorded[1],
        *(_spread(x.shape[2:], *window, extra) if is_transposed else _slide(x.shape[2:], *window)),
    )


@_rule("q8ta_conv2d q8ta_conv2d_pw q8ta_conv2d_dw")
def _integer_convolved(recorded: Shape, x: Value, *rest: Any) -> Shape:
    return (x.shape[0], recorded[1], *_slide(x.shape[2:], *rest[8:12]))


@_rule("q8ta_conv2d_transposed")
def _integer_spread(recorded: Shape, x: Value, *rest: Any) -> Shape:
    return (x.shape[0], recorded[1], *_spread(x.shape[2:], *rest[8:11], rest[12], rest[11]))


@_rule("max_pool2d max_pool2d_with_indices")
def _max_pooled(
    _: Shape, x: Value, taps: Any, stride: Any, padding: Any, dilation: Any, rounds_up: bool
) -> list[Shape]:
    return [(*x.shape[:-2], *_slide(x.shape[-2:], taps, stride or taps, padding, dilation, rounds_up=rounds_up))] * 2


@_rule("avg_pool2d")
def _average_pooled(_: Shape, x: Value, taps: Any, stride: Any, padding: Any, rounds_up: bool, *__: Any) -> Shape:
    return (*x.shape[:-2], *_slide(x.shape[-2:], taps, stride or taps, padding, [1], rounds_up=rounds_up))


@_rule("upsample_nearest2d upsample_bilinear2d")
def _upsampled(_: Shape, x: Value, size: Shape | None, *rest: Any) -> Shape:
    def scaled(size: Dim, factor: float) -> Dim:
        numerator, denominator = float(factor).as_integer_ratio()
        if isinstance(size, int):
            return int(size * factor)
        if denominator > 1024:
            raise ValueError("a dynamic size is scaled by an awkward factor")
        return size * numerator // denominator

    return (*x.shape[:2], *(size or map(scaled, x.shape[2:], rest[-1])))


@_rule("grid_sampler_2d")
def _sampled(_: Shape, x: Value, grid: Value, *__: Any) -> Shape:
    return (_agree(x.shape[0], grid.shape[0]), x.shape[1], *grid.shape[1:3])


@_rule("pixel_shuffle q8ta_pixel_shuffle")
def _shuffled(recorded: Shape, x: Value, *rest: Any) -> Shape:
    _agree(x.shape[-3], recorded[-3] * rest[-1] * rest[-1])
    return (*x.shape[:-3], recorded[-3], *(size * rest[-1] for size in x.shape[-2:]))


@_rule("grid_priors")
def _priors(_: Shape, x: Value, *__: Any) -> Shape:
    return (product(x.shape[-2:]), 2)


@_rule("view_copy")
def _viewed(_: Shape, x: Value, sizes: Shape) -> Shape:
    rest = exact_divide(product(x.shape), product(size for size in sizes if size != -1))
    shape = tuple((rest or 0) if size == -1 else size for size in sizes)
    _agree(product(x.shape), product(shape))
    return shape


@_rule("permute permute_copy t_copy")
def _permuted(_: Shape, x: Value, order: Sequence[int] | None = None) -> Shape:
    return x.shape[::-1] if order is None else tuple(x.shape[axis] for axis in order)


@_rule("squeeze_copy")
def _squeezed(recorded: Shape, x: Value, dims: Sequence[int]) -> Shape:
    dropped = {dim % len(x.shape) for dim in dims if x.shape[dim] == 1}
    return (
        x.shape if len(recorded) == len(x.shape) else tuple(n for axis, n in enumerate(x.shape) if axis not in dropped)
    )


@_rule("unsqueeze_copy")
def _unsqueezed(_: Shape, x: Value, dim: int) -> Shape:
    dim %= len(x.shape) + 1
    return (*x.shape[:dim], 1, *x.shape[dim:])


@_rule("expand_copy")
def _expanded(_: Shape, x: Value, sizes: Shape, *__: Any) -> Shape:
    return _common(x.shape, tuple(1 if size == -1 else size for size in sizes))


@_rule("repeat")
def _repeated(_: Shape, x: Value, counts: Shape) -> Shape:
    return tuple(size * count for size, count in zip((*[1] * (len(counts) - len(x.shape)), *x.shape), counts))


@_rule("cat")
def _joined(_: Shape, tensors: Sequence[Value], dim: int) -> Shape:
    shapes = [tensor.shape for tensor in tensors if tensor.shape != (0,)]
    others = tuple(map(_agree, *(_with(shape, dim, 0) for shape in shapes)))
    return _with(others, dim, total(shape[dim] for shape in shapes))


@_rule("select_copy")
def _selected(_: Shape, x: Value, dim: int, index: Dim) -> Shape:
    _require(lower(x.shape[dim] - index) > 0 and lower(x.shape[dim] + index) >= 0)
    return _with(x.shape, dim)


@_rule("slice_copy")
def _sliced(_: Shape, x: Value, dim: int, start: Dim | None, end: Dim | None, step: int) -> Shape:
    size = x.shape[dim]
    first, last = (
        minimum(maximum(at + size if upper(at) < 0 else at, 0), size)
        for at in (start or 0, size if end is None else end)
    )
    return _with(x.shape, dim, ceil_div(maximum(last - first, 0), step))


@_rule("narrow_at")
def _narrowed(_: Shape, x: Value, dim: int, _start: Value, length: Dim) -> Shape:
    return _with(x.shape, dim, length)


@_rule("split_with_sizes_copy")
def _split(_: Shape, x: Value, sizes: Shape, dim: int) -> list[Shape]:
    _agree(total(sizes), x.shape[dim])
    return [_with(x.shape, dim, size) for size in sizes]


@_rule("unfold_copy")
def _unfolded(_: Shape, x: Value, dim: int, size: Dim, step: int) -> Shape:
    return (*_with(x.shape, dim, (x.shape[dim] - size) // step + 1), size)


@_rule("constant_pad_nd")
def _padded(_: Shape, x: Value, padding: Shape, *__: Any) -> Shape:
    added = [before + after for before, after in zip(padding[::2], padding[1::2])][::-1]
    return tuple(size + extra for size, extra in zip(x.shape, (*[0] * (len(x.shape) - len(added)), *added)))


@_rule("gather")
def _gathered(_: Shape, x: Value, dim: int, index: Value, *__: Any) -> Shape:
    _require(all(lower(a - b) >= 0 for a, b in zip(_with(x.shape, dim), _with(index.shape, dim))))
    return index.shape


@_rule("index_select")
def _index_selected(_: Shape, x: Value, dim: int, index: Value) -> Shape:
    return _with(x.shape, dim, product(index.shape))


@_rule("index")
def _indexed(_: Shape, x: Value, indices: Sequence[Value | None]) -> Shape:
    given = {axis: index.shape for axis, index in enumerate(indices) if index}
    others = [size for axis, size in enumerate(x.shape) if axis not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    return (*others[:start], *_common(*given.values()), *others[start:])


@_rule("embedding embedding_q4gsw embedding_4bit")
def _embedded(recorded: Shape, _table: Value, *rest: Any) -> Shape:
    ids = [item for item in rest if isinstance(item, Value)][-1]
    return (*ids.shape, recorded[-1])


@_rule("arange")
def _counted(__: Shape, start: Any, end: Any, step: Any, *_: Any) -> Shape:
    return (maximum(ceil_div(end - start, step) if step > 0 else ceil_div(start - end, -step), 0),)


@_rule("full ones zeros")
def _created(_: Shape, sizes: Shape, *__: Any) -> Shape:
    return sizes
