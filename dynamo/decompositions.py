"""Has AOTAutograd give the operators that an export would."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.export.exported_program import (
    _override_composite_implicit_decomp,
    _split_decomp_table_to_cia_and_python_decomp,
)
from torch.nn import functional

from vkdelegate.backend.rewrites import decomposition_table
from vkdelegate.compiler.ops import LOWERINGS

_aten = torch.ops.aten
_MASKS_KEYS = 1  # the `mask_type` of a mask of [batch, keys]. The others broadcast as they are


@contextmanager
def decompositions() -> Iterator[dict[Any, Any]]:
    table: dict[Any, Any] = decomposition_table().materialize()
    for op in (op for op in table if getattr(op, "overloadpacket", None) is _aten.linspace):
        table[op] = _with_integer_ends(table[op])
    composites, others = _split_decomp_table_to_cia_and_python_decomp(dict(table))
    # Unlike an export, Dynamo follows torch.nn's transformer layers into their fused kernels for the CPU.
    others[_aten._native_multi_head_attention.default] = _multi_head_attention
    others[_aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    # The dispatcher decomposes a composite operator, such as linear, before any table is asked.
    kept = {op: keep for op, keep in composites.items() if op not in table and str(op) in LOWERINGS}
    with _override_composite_implicit_decomp(kept):
        yield others


def _with_integer_ends(linspace: Callable[..., Any]) -> Callable[..., Any]:
    """See backend/linspace.py."""

    def decomposition(start: Any, end: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype")
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            start, end = (x.long() if isinstance(x, Tensor) else torch.sym_int(x) for x in (start, end))
        return linspace(start, end, *args, **kwargs)

    return decomposition


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    projected = map(functional.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in projected)
    allowed = None if mask is None else mask == 0
    if allowed is not None and mask_type == _MASKS_KEYS:
        allowed = allowed[:, None, None]
    if need_weights:
        scores = query @ key.mT / math.sqrt(width // heads)
        weights = (scores if allowed is None else scores.where(allowed, -math.inf)).softmax(3)
        attended, weights = weights @ value, weights.mean(1) if averages_weights else weights
    else:
        attended, weights = functional.scaled_dot_product_attention(query, key, value, allowed), query.new_empty(0)
    return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norms_first: bool,
    epsilon: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        layers = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *layers, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), down_weight, down_bias)

    for block, gain, shift in ((attend, first_gain, first_shift), (feed_forward, second_gain, second_shift)):
        if norms_first:
            x = x + block(functional.layer_norm(x, (width,), gain, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), gain, shift, epsilon)
    return x
