"""Reads a language model from a GGUF file, with the codes of its quantized weights unchanged."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.gguf import dequant, reader

from vkdelegate.backend.compact import Codes
from vkdelegate.serialization.errors import ExportError
from vkdelegate.tools.checkpoints import Checkpoint
from vkdelegate.tools.compact_models import Stored, assemble

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_END_TOKENS = ("eos", "eot", "eom")
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_ROPE_DIVISORS = "rope_freqs.weight"


def _half(pair: torch.Tensor) -> torch.Tensor:
    return pair.contiguous().view(torch.float16).float()


def _q4_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A scale, and 16 bytes whose low nibbles are the first codes."""
    nibbles = blocks[:, 2:]
    return torch.cat([nibbles & 15, nibbles >> 4], 1).view(torch.int8) - 8, _half(blocks[:, :2])


def _q8_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return blocks[:, 2:].view(torch.int8), _half(blocks[:, :2])


def _q6_k(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For two halves of 128 codes, their low 4 bits and their high 2; a factor for each 16; and a scale."""
    low, high, factors, scale = blocks.split([128, 64, 16, 2], 1)
    low, high = low.unflatten(1, (2, 64)), high.unflatten(1, (2, 32))
    codes = torch.cat([low & 15, low >> 4], 2) | torch.cat([high >> shift & 3 for shift in (0, 2, 4, 6)], 2) << 4
    return codes.view(torch.int8) - 32, factors.view(torch.int8) * _half(scale)


# From a row of bytes for each block to its codes and scales, and the bits that we hold those codes in.
# llama.cpp's Q4_0 files have their output layer in Q6_K.
_KINDS: dict[str, tuple[Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]], int]] = {
    "Q4_0": (_q4_0, 4),
    "Q8_0": (_q8_0, 8),
    "Q6_K": (_q6_k, 8),
}


def _refuse(path: str, reason: str) -> ExportError:
    return ExportError(f"{path} {reason}. Take another file, or export the model that it was made from with --quantize")


def _weight(stored: Any) -> Stored:
    data = stored[...]
    if stored.ggml_type not in dequant.GGML_BLOCK:
        return data  # type: ignore[no-any-return]
    (decode, bits), (_, block_bytes) = _KINDS[dequant.GGML_NAME[stored.ggml_type]], dequant.GGML_BLOCK[stored.ggml_type]
    codes, scales = (part.reshape(*data.shape[:-1], -1) for part in decode(data.view(-1, block_bytes)))
    return Codes(codes.contiguous(), scales, torch.zeros_like(scales, dtype=torch.int8), bits)


def _config(path: str, metadata: Mapping[str, Any], weights: Mapping[str, Any]) -> Any:
    architecture = metadata["general.architecture"]
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    width, heads = own["embedding_length"], own["attention.head_count"]
    head_size = own.get("attention.key_length", width // heads)
    if own.get("expert_count"):
        raise _refuse(path, "has experts, which are not read from GGUF")
    if own.get("rope.scaling.type", "none") != "none" or own.get("rope.dimension_count", head_size) != head_size:
        raise _refuse(path, "has a scaled or partial position encoding, which is not read from GGUF")
    ends = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in _END_TOKENS)
    return transformers.AutoConfig.for_model(
        architecture,
        vocab_size=weights["token_embd.weight"].shape[0],
        hidden_size=width,
        intermediate_size=own["feed_forward_length"],
        num_hidden_layers=own["block_count"],
        num_attention_heads=heads,
        num_key_value_heads=own.get("attention.head_count_kv", heads),
        head_dim=head_size,
        max_position_embeddings=own["context_length"],
        rms_norm_eps=own["attention.layer_norm_rms_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)},
        attention_bias="blk.0.attn_q.bias" in weights,
        mlp_bias="blk.0.ffn_up.bias" in weights,
        tie_word_embeddings="output.weight" not in weights,
        eos_token_id=[token for token in ends if token is not None] or None,
    )


def _with_halves_apart(weight: Stored, head_size: int) -> Stored:
    """For Llama, GGUF has the two rows that rotate together side by side. transformers has them half a head apart."""
    return weight[torch.arange(weight.shape[0]).view(-1, head_size // 2, 2).mT.flatten()]


def load_gguf(path: str) -> Checkpoint:
    try:
        (metadata, _), header = reader.read_gguf_metadata(path), reader.GgufHeader.from_file(path)
    except Exception as error:  # a damaged header raises many kinds
        raise ExportError(f"cannot read {path} as a GGUF file: {error}") from error
    kinds = {dequant.GGML_NAME[kind] for kind in header.ggml_types.values() if kind in dequant.GGML_BLOCK}
    if others := sorted(kinds - set(_KINDS)):
        raise _refuse(path, f"has weights in {', '.join(others)}, and only {', '.join(_KINDS)} and floats are read")
    if header.architecture not in _ARCHITECTURES:
        raise _refuse(path, f"is a {header.architecture}, and only {', '.join(_ARCHITECTURES)} are read from GGUF")
    if any(header.data_start + info.offset + info.nbytes > Path(path).stat().st_size for info in header.tensors):
        raise ExportError(f"{path} is cut short. Download it again")
    stored = reader.load_gguf_state_dict(header)
    try:
        config = _config(path, metadata, stored)
    except KeyError as error:
        raise _refuse(path, f"lacks {error}") from error

    weights = {}
    for key in stored.keys() - {_ROPE_DIVISORS}:
        weight, parts = _weight(stored[key]), key.split(".")
        if header.architecture == "llama" and {"attn_q", "attn_k"} & set(parts):
            weight = _with_halves_apart(weight, config.head_dim)
        weights[".".join(_NAMES.get(part, part) for part in parts)] = weight
    checkpoint = assemble(path, config, weights)
    if _ROPE_DIVISORS in stored:  # as since Llama 3.1
        checkpoint.model.model.rotary_emb.inv_freq /= stored[_ROPE_DIVISORS][...]
    return checkpoint
