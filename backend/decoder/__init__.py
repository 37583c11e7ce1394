"""Gives a Hugging Face causal model a key-value cache, with no code for any one architecture.

Every such model hands its queries, keys and values to an attention function that its configuration names. Ours
keeps the cache itself, so the model runs as if it had none. Recurrent layers get their states in the same way.
"""

from vkdelegate.backend.decoder.capturing import ContextTooLongError, capture_decoder, is_recurrent
from vkdelegate.backend.decoder.operator import cached_attention

__all__ = ["ContextTooLongError", "cached_attention", "capture_decoder", "is_recurrent"]
