"""Runs a transformers model around an attention function and recurrent layers of ours."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from vkdelegate.backend.decoder.recurrences import Carry, recurrences_of

Attend = Callable[..., tuple[torch.Tensor, None]]
_OURS = "vkdelegate"


@contextmanager
def attention_named(model: Any, name: str) -> Iterator[None]:
    before = model.config._attn_implementation
    model.set_attn_implementation(name)
    try:
        yield
    finally:
        model.set_attn_implementation(before)


@contextmanager
def own_attention(model: Any) -> Iterator[None]:
    """Inside, the model calls what `use_attention` was last given. transformers would keep that, and so the model."""
    use_attention(None)
    try:
        with attention_named(model, _OURS):
            yield
    finally:
        use_attention(None)


def use_attention(attend: Attend | None) -> None:
    transformers.AttentionInterface.register(_OURS, attend)


@contextmanager
def _replaced(module: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


@contextmanager
def hosting(model: Any) -> Iterator[None]:
    """Rotary frequencies that change with a sequence's length are held at their first, as those in a cache are."""
    with ExitStack() as stack:
        stack.enter_context(own_attention(model))
        for module in model.modules():
            kinds = getattr(module, "rope_type", "")
            if "dynamic" in str(kinds) or "longrope" in str(kinds):
                fixed = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
                stack.enter_context(_replaced(module, "rope_type", fixed))
                for name in (name for name in dir(module) if name.endswith("original_inv_freq")):
                    stack.enter_context(_replaced(module, name.replace("original_", ""), getattr(module, name).clone()))
        yield


@contextmanager
def carrying(model: Any, carry: Carry) -> Iterator[None]:
    """The model's recurrent layers get their states from `carry`."""
    with ExitStack() as stack:
        for source, name, recurrence in recurrences_of(model):
            stack.enter_context(_replaced(source, name, partial(recurrence.function, carry)))
        yield


class KeysAndValues(transformers.DynamicCache):
    """For use inside `carrying`: it holds no recurrent state."""

    def get_recurrent_state(self, *_: Any, **__: Any) -> None:
        pass

    def update_recurrent_state(self, *_: Any, **__: Any) -> None:
        pass

    def get_recurrent_states_to_keep(self, *_: Any, **__: Any) -> int:
        return 0


class _LengthAlone(KeysAndValues):
    """Holds nothing, and tells where the tokens begin."""

    def __init__(self, start: torch.Tensor) -> None:
        super().__init__()
        self._start = start

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return self._start[0]


def last_logits(model: Any, tokens: torch.Tensor, start: torch.Tensor, attend: Attend, asks_cache: bool) -> Any:
    """Inside `hosting`. `asks_cache` is for a model that takes a position from the length of its cache."""
    use_attention(attend)
    positions = start + torch.arange(tokens.shape[1])
    cache = {"past_key_values": _LengthAlone(start)} if asks_cache else {}
    return model(tokens, position_ids=positions[None], use_cache=False, logits_to_keep=1, **cache).logits[:, -1]
