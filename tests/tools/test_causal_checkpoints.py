"""Checkpoints whose weights stay as they are stored: in 16 bits, GPTQ, AWQ and GGUF."""

import json
import struct

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.gguf import dequant

from language_support import SMALL, byte_tokenizer, needs_new_transformers, random_model
from support import assert_matches, device_target, run_direct
from vkdelegate.backend import ExportError
from vkdelegate.backend.direct import decompose, direct_graph
from vkdelegate.backend.settings import Settings
from vkdelegate.tools.causal_checkpoints import load_causal
from vkdelegate.tools.language_models import capture_language_model

SIZES = SMALL | {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "initializer_range": 0.05}
TOKENS = torch.tensor([[5, 200, 31, 7, 7, 90]])
long = pytest.mark.long


def assert_loads_as(source, model):
    with torch.no_grad():
        assert_matches([load_causal(str(source)).model(TOKENS).logits.numpy()], model(TOKENS).logits)


def exported(source, model):
    """The dtypes of its matrices in the file, once its logits have matched those of `model`, and its text model."""
    program, text_model = capture_language_model(str(source), 16, "fp32")
    direct = direct_graph(decompose(program), Settings())
    (results,) = run_direct(direct, [(TOKENS, torch.tensor([0]))], device_target())
    with torch.no_grad():
        assert_matches(results, model(TOKENS).logits[:, -1])
    return {value.data.dtype for value in direct.graph.values if value.data and len(value.shape) == 2}, text_model


def test_a_checkpoint_in_16_bits_computes_in_single(tmp_path):
    """Gemma scales its embeddings by a square root, which a model in 16 bits would round."""
    random_model(transformers.GemmaConfig(**SIZES | {"hidden_size": 264})).bfloat16().save_pretrained(tmp_path)
    held = load_causal(str(tmp_path)).model
    assert [weight.dtype for weight in held.parameters() if weight.shape == (260, 264)] == [torch.bfloat16]
    single = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert exported(tmp_path, single)[0] == {"float32"}


def test_a_checkpoint_in_16_bits_that_lacks_a_weight_is_refused(tmp_path):
    random_model(transformers.LlamaConfig(**SIZES)).half().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({key: x.clone() for key, x in tensors.items() if "lm_head" not in key}, tmp_path / "model.safetensors")
    with pytest.raises(ExportError, match=r"lacks weights.*lm_head"):
        capture_language_model(str(tmp_path), 16, "fp32")


def packed(codes, order=range(8)):
    """Along the last axis. Nibble `n` of a word holds its code number `order[n]`."""
    words = sum(codes[..., place::8].long() << 4 * nibble for nibble, place in enumerate(order))
    return words.int().contiguous()


def save_packed(folder, config, settings):
    """Random codes for each projection. It gives the model with the weights that they stand for."""
    random_model(config).save_pretrained(folder / "float")
    floats = {key: x.clone() for key, x in load_file(folder / "float/model.safetensors").items()}
    tensors = dict(floats)
    for key in [key for key in floats if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        (outputs, inputs), layer = tensors.pop(key).shape, key.removesuffix(".weight")
        codes, zeros = torch.randint(16, (inputs, outputs)), torch.randint(5, 11, (inputs // 32, outputs))
        scales = (torch.rand(zeros.shape) / 50).half()
        groups = (torch.randperm(inputs) if settings.get("desc_act") else torch.arange(inputs)) // 32
        floats[key] = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
        if settings["quant_method"] == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": packed(codes, order), "qzeros": packed(zeros, order)}
        else:
            stored = zeros - int(settings.get("checkpoint_format") != "gptq_v2")
            parts = {"qweight": packed(codes.T).T.contiguous(), "qzeros": packed(stored), "g_idx": groups.int()}
        tensors |= {f"{layer}.{part}": x for part, x in (parts | {"scales": scales}).items()}
    save_file(floats, folder / "float/model.safetensors")
    save_file(tensors, folder / "model.safetensors")
    stated = json.loads((folder / "float/config.json").read_text()) | {"quantization_config": {"bits": 4} | settings}
    (folder / "config.json").write_text(json.dumps(stated))
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "float")


@pytest.mark.parametrize(
    "config,settings",
    [
        (transformers.LlamaConfig, {"quant_method": "gptq"}),
        (transformers.LlamaConfig, {"quant_method": "gptq", "desc_act": True}),
        (transformers.Qwen2Config, {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
        (transformers.Qwen2Config, {"quant_method": "awq", "version": "GEMM"}),
        (transformers.MixtralConfig, {"quant_method": "awq"}),
    ],
)
def test_gptq_and_awq_load_as_the_weights_that_they_stand_for(tmp_path, config, settings):
    assert_loads_as(tmp_path, save_packed(tmp_path, config(**SIZES), settings))


@pytest.mark.parametrize(
    "config,settings",
    [
        (transformers.LlamaConfig, {"quant_method": "gptq", "desc_act": True}),
        (transformers.MixtralConfig, {"quant_method": "awq"}),
    ],
)
@long
def test_their_codes_reach_the_file(tmp_path, config, settings):
    assert "int4" in exported(tmp_path, save_packed(tmp_path, config(**SIZES), settings))[0]


@pytest.mark.parametrize(
    "settings,name",
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "gptq in 3 bits"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "awq in the format gemv"),
    ],
)
def test_other_methods_are_refused_by_name(tmp_path, settings, name):
    transformers.LlamaConfig(**SIZES, quantization_config=settings).save_pretrained(tmp_path)
    with pytest.raises(ExportError, match=f"quantized with {name},"):
        load_causal(str(tmp_path))


GGML_TYPES = {name: number for number, name in dequant.GGML_NAME.items()}
GGUF_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "output_norm": "model.norm",
    "blk.0.attn_norm": "model.layers.0.input_layernorm",
    "blk.0.ffn_norm": "model.layers.0.post_attention_layernorm",
    "blk.0.attn_output": "model.layers.0.self_attn.o_proj",
    **{f"blk.0.attn_{x}": f"model.layers.0.self_attn.{x}_proj" for x in "qkv"},
    **{f"blk.0.ffn_{x}": f"model.layers.0.mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def gguf_value(value):
    """Its type's number, and its bytes."""
    if isinstance(value, list):
        items = list(map(gguf_value, value))
        return 9, struct.pack("<IQ", items[0][0] if items else 8, len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    return (6, struct.pack("<f", value)) if isinstance(value, float) else (4, struct.pack("<I", value))


def write_gguf(path, metadata, tensors):
    head, body = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), b""
    for key, (kind, data) in zip(metadata, map(gguf_value, metadata.values())):
        head += gguf_value(key)[1] + struct.pack("<I", kind) + data
    for name, (shape, kind, data) in tensors.items():
        head += gguf_value(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(body))
        body += data + bytes(-len(data) % 32)
    path.write_bytes(head + bytes(-len(head) % 32) + body)


def random_blocks(shape, kind):
    elements, size = dequant.GGML_BLOCK[GGML_TYPES[kind]]
    blocks = torch.randint(256, (np.prod(shape) // elements, size), dtype=torch.uint8)
    scales = torch.randn(len(blocks), 1) * {"Q4_0": 1e-2, "Q6_K": 1e-4}.get(kind, 1e-3)
    blocks[:, slice(-2, None) if kind == "Q6_K" else slice(2)] = scales.half().view(torch.uint8)
    return blocks.flatten()


def save_gguf(path, kinds, **changes):
    """A Llama 3.1 with random blocks. It gives the model with the weights that transformers decodes from them."""
    rope = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    rope |= {"rope_type": "llama3", "rope_theta": 500.0}
    model, tensors = random_model(transformers.LlamaConfig(**SIZES, rope_parameters=rope, rms_norm_eps=1e-5)), {}
    for name, layer in GGUF_LAYERS.items():
        weight = model.get_submodule(layer).weight.data
        if weight.dim() == 1:
            tensors[f"{name}.weight"] = weight.shape, 0, weight.uniform_(0.5, 1.5).numpy().tobytes()
            continue
        kind = kinds.get(name, "Q4_0")
        blocks = random_blocks(weight.shape, kind)
        tensors[f"{name}.weight"] = weight.shape, GGML_TYPES[kind], blocks.numpy().tobytes()
        rows = dequant.dequantize(blocks, GGML_TYPES[kind]).view(weight.shape)
        is_rotated = name.endswith(("attn_q", "attn_k"))
        weight.copy_(rows.unflatten(0, (-1, 8, 2)).transpose(1, 2).flatten(0, 2) if is_rotated else rows)
    divisors = 500.0 ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq
    tensors["rope_freqs.weight"] = (8,), 0, divisors.numpy().tobytes()
    sizes = {"embedding_length": 256, "feed_forward_length": 64, "block_count": 1, "context_length": 64}
    attention = {"head_count": 4, "head_count_kv": 2, "key_length": 16, "layer_norm_rms_epsilon": 1e-5}
    own = sizes | {f"attention.{key}": value for key, value in attention.items()} | {"rope.freq_base": 500.0}
    words = byte_tokenizer().convert_ids_to_tokens(range(257))
    vocabulary = {"model": "gpt2", "tokens": words, "merges": [], "token_type": [1] * 256 + [3], "eos_token_id": 256}
    metadata = {"general.architecture": "llama", "tokenizer.chat_template": "{{ messages[0].content }}>"}
    metadata |= {f"llama.{key}": x for key, x in own.items()} | {
        f"tokenizer.ggml.{k}": x for k, x in vocabulary.items()
    }
    write_gguf(path, metadata | changes, tensors)
    return model


@needs_new_transformers
def test_a_gguf_file_keeps_its_codes_and_its_tokenizer(tmp_path):
    model = save_gguf(tmp_path / "a.gguf", {"output": "Q6_K", "blk.0.attn_q": "Q8_0"})
    dtypes, text_model = exported(tmp_path / "a.gguf", model)
    assert {"int4", "int8"} <= dtypes and text_model.stop_tokens == [256] and text_model.chat_template.endswith(">")
    assert json.loads(text_model.tokenizer)["model"]["vocab"]["a"] == byte_tokenizer().encode("a")[0]


@pytest.mark.parametrize(
    "kinds,changes,message",
    [
        ({"blk.0.ffn_up": "Q4_K", "output": "Q4_1"}, {}, "weights in Q4_1, Q4_K,"),
        ({}, {"general.architecture": "rwkv7"}, "is a rwkv7"),
        ({}, {"llama.rope.scaling.type": "yarn"}, "scaled or partial position encoding"),
    ],
)
@needs_new_transformers
def test_other_gguf_files_are_refused_by_name(tmp_path, kinds, changes, message):
    save_gguf(tmp_path / "a.gguf", kinds, **changes)
    with pytest.raises(ExportError, match=message):
        load_causal(str(tmp_path / "a.gguf"))


@pytest.mark.parametrize("kept,message", [(100, "cannot read"), (-100, "cut short")])
@needs_new_transformers
def test_a_gguf_file_that_is_cut_short_is_refused(tmp_path, kept, message):
    save_gguf(path := tmp_path / "a.gguf", {})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ExportError, match=message):
        load_causal(str(path))
