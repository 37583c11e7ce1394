"""Layers that carry a state, for any number of tokens at once and without a loop.

transformers' models call these by name. Theirs branch on the number of tokens, or loop over them, so cannot be traced.
Each function here takes a `Carry` first, and then the arguments of the one that it replaces. The batch is 1.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

Step = Callable[[Tensor], tuple[Tensor, Tensor]]  # from a state to a result and the next state
Carry = Callable[[Sequence[int], Step], Tensor]  # runs a step on the layer's state, which has this shape

_DELTA_DOUBLINGS = 5
_NORM_EPSILON = 1e-6


def forgetful(shape: Sequence[int], step: Step) -> Tensor:
    return step(torch.zeros(shape))[0]


def _convolution(
    carry: Carry, layer: Any, x: Tensor, _cache: Any, _number: int, activation: str | None = None, **_: Any
) -> Tensor:
    """Causal and depthwise, of [1, channels, tokens]. The state is the last inputs."""
    taps, (channels, count) = layer.weight[:, 0].T, x.shape[1:]

    def step(past: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([past, x[0].T])
        result = inputs.narrow(0, 0, count) * taps[0]
        for shift in range(1, len(taps)):
            result = result + inputs.narrow(0, shift, count) * taps[shift]
        return result if layer.bias is None else result + layer.bias, inputs.narrow(0, count, len(past))

    result = carry((len(taps) - 1, channels), step).T[None]
    return ACT2FN[activation](result) if activation else result


def _order(count: int) -> tuple[Tensor, Tensor]:
    """Each token's number as the later of a pair, in a column, and as the earlier, in a row."""
    numbers = torch.arange(count)
    return numbers[:, None], numbers[None]


def _sums_between(x: Tensor) -> Tensor:
    """From [..., tokens] to [..., later, earlier]: the sum after the earlier token, up to and with the later.

    A difference of two running sums would lose the small ones to rounding.
    """
    later, earlier = _order(x.shape[-1])
    return torch.where(later > earlier, x[..., None], 0).cumsum(-2)


def _if_causal(pairs: Tensor) -> Tensor:
    later, earlier = _order(pairs.shape[-1])
    return torch.where(later >= earlier, pairs, 0)


def _linear_attention(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """For each head and token: state = decay * state + outer(value, key), and result = state @ query."""
    between, since_start = _if_causal(_sums_between(log_decay).exp()), log_decay.cumsum(1).exp()[..., None]
    # The products with the state are not matmuls, which would round it to half under fp16.
    from_state = (queries[:, :, None] * state[:, None]).sum(3)
    weights = (queries[:, :, None] * keys[:, None]).sum(3) * between
    result = (weights[..., None] * values[:, None]).sum(2) + since_start * from_state
    added = ((values * between[:, -1, :, None])[..., None] * keys[:, :, None]).sum(1)
    return result, since_start[:, -1, None] * state + added


def _by_head(x: Tensor, groups: int, heads: int) -> Tensor:
    """From [1, tokens, groups * size] to [heads, tokens, size]."""
    grouped: Tensor = x[0].unflatten(1, (groups, -1)).transpose(0, 1)
    return grouped[:, None].expand(-1, heads // groups, -1, -1).flatten(0, 1)


def _mamba2(carry: Carry, mixer: Any, x: Tensor, b: Tensor, c: Tensor, steps: Tensor, *_: Any, **__: Any) -> Tensor:
    heads = mixer.num_heads
    x, keys, queries = _by_head(x, heads, heads), _by_head(b, mixer.n_groups, heads), _by_head(c, mixer.n_groups, heads)
    steps = softplus(steps[0] + mixer.dt_bias).clamp(*mixer.time_step_limit).T
    values, log_decay = x * steps[..., None], -mixer.A_log.exp()[:, None] * steps
    shape = heads, x.shape[2], keys.shape[2]
    result = carry(shape, lambda state: _linear_attention(state, queries, keys, values, log_decay))
    skipped: Tensor = x * mixer.D[:, None, None]
    return (result + skipped).transpose(0, 1).flatten(1)[None]


def _mamba(
    carry: Carry, mixer: Any, x: Tensor, steps: Tensor, b: Tensor, c: Tensor, gate: Tensor, *_: Any, **__: Any
) -> Tensor:
    """`x`, `steps` and `gate` are [1, channels, tokens]. Each element of the state decays at a rate of its own."""
    x, rates, bias = x[0], -mixer.A_log.exp(), mixer.dt_proj.bias
    steps = softplus(steps[0] if bias is None else steps[0] + bias[:, None])

    def step(state: Tensor) -> tuple[Tensor, Tensor]:
        decays = _if_causal((rates[..., None, None] * _sums_between(steps)[:, None]).exp())
        added = (decays * ((x * steps)[:, None] * b[0].T)[:, :, None]).sum(3)
        states = added + (rates[..., None] * steps.cumsum(1)[:, None]).exp() * state[..., None]
        return (states * c[0].T).sum(1), states[..., -1]

    skipped: Tensor = x * mixer.D[:, None]
    return (carry(rates.shape, step) + skipped)[None] * silu(gate)


def _inverse_of_identity_plus(lower: Tensor) -> Tensor:
    """Of the part below the diagonal. The inverses of blocks on the diagonal are joined in pairs."""
    later, earlier = _order(lower.shape[-1])
    inverse: Tensor = (later == earlier).to(lower.dtype).expand_as(lower)
    for size in (1 << doubling for doubling in range(_DELTA_DOUBLINGS)):
        joins = (later // size == earlier // size + 1) & (later // size % 2 == 1)
        inverse = inverse - inverse @ torch.where(joins, lower, 0) @ inverse
    return inverse


def _gated_delta_rule(
    carry: Carry, *vectors: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    """Linear attention whose values are what the state fails to recall for their keys, times `beta`."""
    heads = vectors[2].shape[2]
    queries, keys, values = (_by_head(x.flatten(2), x.shape[2], heads) for x in vectors)
    if use_qk_l2norm_in_kernel:
        queries, keys = (x * (x.square().sum(2, keepdim=True) + _NORM_EPSILON).rsqrt() for x in (queries, keys))
    log_decay, rates = g[0].T, beta[0].T[..., None]

    def step(state: Tensor) -> tuple[Tensor, Tensor]:
        recalled = log_decay.cumsum(1).exp()[..., None] * (keys[:, :, None] * state[:, None]).sum(3)
        overlaps = rates * (keys @ keys.mT) * _sums_between(log_decay).exp()
        corrections = _inverse_of_identity_plus(overlaps) @ (rates * (values - recalled))
        return _linear_attention(state, queries * keys.shape[2] ** -0.5, keys, corrections, log_decay)

    return carry((heads, values.shape[2], keys.shape[2]), step).transpose(0, 1)[None], None


@dataclass(frozen=True)
class Recurrence:
    function: Callable[..., Any]
    longest_run: int = sys.maxsize  # the work grows with the square of a run's tokens


_RECURRENCES = {
    "causal_conv1d_forward": Recurrence(_convolution),
    "mamba_scan_forward": Recurrence(_mamba, 32),
    "mamba2_scan_forward": Recurrence(_mamba2, 64),
    "torch_chunk_gated_delta_rule": Recurrence(_gated_delta_rule, 1 << _DELTA_DOUBLINGS),
}


def recurrences_of(model: torch.nn.Module) -> Iterator[tuple[ModuleType, str, Recurrence]]:
    """Each with the Python module that has a function of this name."""
    for name in dict.fromkeys(type(layer).__module__ for layer in model.modules()):
        source = sys.modules[name]
        yield from ((source, key, ours) for key, ours in _RECURRENCES.items() if hasattr(source, key))
