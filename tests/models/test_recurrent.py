"""Decoders with state besides keys and values."""

import pytest
import torch
import transformers

from language_support import SMALL, byte_tokenizer, check_spans, finished, greedy, needs_new_transformers, random_model
from support import device_target, invoke, minimum_target
from vkdelegate.runtime import InputError, generate, load

MAMBA = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 1, "state_size": 8, "initializer_range": 0.2}
MIXER = {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
BOTH = ["linear_attention", "full_attention"]
CONFIGS = {
    "lfm2": lambda: transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"], block_multiple_of=16),
    "mamba2": lambda: transformers.Mamba2Config(**MAMBA, num_heads=4, head_dim=16, n_groups=2, chunk_size=8),
    "mamba": lambda: transformers.MambaConfig(**MAMBA),
    "falcon_mamba": lambda: transformers.FalconMambaConfig(**MAMBA),
    "falcon_h1": lambda: transformers.FalconH1Config(**SMALL, **MIXER, mamba_d_ssm=96),
    "bamba": lambda: transformers.BambaConfig(**SMALL, **MIXER, attn_layer_indices=[1]),
    "granite": lambda: transformers.GraniteMoeHybridConfig(**SMALL, **MIXER, layer_types=BOTH, num_local_experts=0),
    "jamba": lambda: transformers.JambaConfig(**SMALL, attn_layer_period=2, attn_layer_offset=1, num_experts=1),
    "qwen3_5": lambda: transformers.Qwen3_5TextConfig(**SMALL, **DELTA, layer_types=BOTH),
}
long, pytestmark = pytest.mark.long, needs_new_transformers


@pytest.mark.parametrize(
    "name,precision",
    [
        *((name, "fp32") for name in CONFIGS),
        *((name, "fp16") for name in ("lfm2", "mamba2", "mamba", "qwen3_5")),
    ],
)
@long
def test_runs_of_any_length_match_transformers(name, precision):
    spans = [(0, 1), (1, 32), (32, 37), (37, 38), (38, 39), (0, 2), (2, 3)]
    targets = (device_target(), minimum_target())[: 1 + (name == "lfm2")]
    check_spans(random_model(CONFIGS[name]()), precision, 40, spans, targets)


@pytest.mark.parametrize("name", [pytest.param("lfm2", marks=long), "mamba2"])
def test_greedy_text_equals_that_of_transformers_over_the_whole_context(name, tmp_path):
    torch.manual_seed(0)
    model = random_model(CONFIGS[name]())
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    invoke("export", tmp_path, "--task", "text-generation", "--length", 160, "-o", tmp_path / "lm.pte")
    with load(tmp_path / "lm.pte") as program:
        first = finished(generate(program, "a prompt " * 8, max_new_tokens=8))
        second = finished(generate(program, [*first.prompt_tokens, *first.tokens, 7, 8]))
        shorter = finished(generate(program, [*first.prompt_tokens, 9], max_new_tokens=8))
        with pytest.raises(InputError, match="start at 0 or where the last one ended"):
            program.run([[1]], [3])
    assert [answer.cached_tokens for answer in (second, shorter)] == [79, 0] and second.finish_reason == "context"
    for answer in (first, second, shorter):
        assert answer.tokens == greedy(model, answer.prompt_tokens, len(answer.tokens))
