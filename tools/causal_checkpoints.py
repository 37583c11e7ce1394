"""Loads a causal model and its tokenizer from any kind of checkpoint, without widening its weights in memory."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from vkdelegate.serialization.errors import ExportError
from vkdelegate.tools.checkpoints import Checkpoint, load_checkpoint, load_config
from vkdelegate.tools.compact_models import assemble
from vkdelegate.tools.packed_checkpoints import load_packed, packing_of


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not Path(name).is_dir()


def load_causal(name: str) -> Checkpoint:
    if is_gguf(name):
        from vkdelegate.tools.gguf_files import load_gguf

        return load_gguf(name)
    config = load_config(name)
    if config.is_encoder_decoder:
        raise ExportError(
            f"{name} has an encoder, without which its decoder says nothing of the input. "
            "Give --task text2text-generation"
        )
    if settings := getattr(config, "quantization_config", None):
        return _load_quantized(name, config, settings)
    with contextlib.suppress(Exception):  # transformers raises many kinds, and the plain way then tells what is wrong
        dtypes = {tensor.dtype for tensor in _tensors(name).values() if tensor.is_floating_point()}
        if dtypes in ({torch.float16}, {torch.bfloat16}):
            return _load_in_16_bits(name, *dtypes)
    return load_checkpoint(name, transformers.AutoModelForCausalLM)


def load_tokenizer(name: str) -> Any:
    """None if it has none."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        if is_gguf(name):
            path = Path(name).absolute()
            return transformers.PreTrainedTokenizerFast.from_pretrained(path.parent, gguf_file=path.name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # For a folder with no tokenizer's files, transformers makes up one that has only special tokens.
        if tokenizer.is_fast and len(tokenizer) > len(tokenizer.all_special_ids):
            return tokenizer
    return None


def _tensors(name: str) -> dict[str, torch.Tensor]:
    """They are mapped from their files, and take no memory until they are read."""
    index = cached_file(name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
    shards = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {SAFE_WEIGHTS_NAME}
    files = [cached_file(name, shard, _raise_exceptions_for_missing_entries=False) for shard in sorted(shards)]
    if None in files:
        raise ExportError(f"{name} lacks some of {', '.join(sorted(shards))}")
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def _load_quantized(name: str, config: Any, settings: dict[str, Any]) -> Checkpoint:
    packing = packing_of(name, settings)
    del config.quantization_config
    try:
        tensors = _tensors(name)
    except (OSError, SafetensorError) as error:
        raise ExportError(f"cannot read the weights of {name}: {error}") from error
    checkpoint = load_packed(name, config, packing, tensors)
    with contextlib.suppress(OSError):
        checkpoint.model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return checkpoint


def _load_in_16_bits(name: str, dtype: torch.dtype) -> Checkpoint:
    """A model that is made in 16 bits also rounds the constants that it computes, so only its weights are taken."""
    transformers.logging.disable_progress_bar()
    narrow, found = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True)
    weights = {key: x for key, x in narrow.state_dict(keep_vars=True).items() if key not in found["missing_keys"]}
    checkpoint = assemble(name, narrow.config, weights)
    checkpoint.model.generation_config = narrow.generation_config
    return replace(checkpoint, left_over=found["unexpected_keys"])
