"""Language models, from `vkdelegate export --task text-generation` to their text."""

import json

import pytest
import torch
import transformers

from language_support import SMALL, check_spans, greedy, random_model
from support import (
    Traced,
    check,
    command,
    device_target,
    minimum_target,
)
from vkdelegate.backend import ExportError
from vkdelegate.backend.decoder import cached_attention, capture_decoder
from vkdelegate.backend.direct import decompose, direct_graph
from vkdelegate.backend.settings import Settings
from vkdelegate.compiler.cases import cases_of
from vkdelegate.compiler.planner import Planner
from vkdelegate.runtime import generate, load
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools.language_models import capture_language_model

long = pytest.mark.long
CONFIGS = {
    "qwen3": lambda: transformers.Qwen3Config(**SMALL),
    "gemma2": lambda: transformers.Gemma2Config(**SMALL, sliding_window=9, attn_logit_softcapping=2.0),
    "gemma3": lambda: transformers.Gemma3TextConfig(**SMALL | {"head_dim": 256}, sliding_window=9),
    "gemma": lambda: transformers.GemmaConfig(**SMALL),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=260, n_embd=48, n_layer=2, n_head=4, n_positions=2048),
    "phi3": lambda: transformers.Phi3Config(**SMALL | {"head_dim": 12}, eos_token_id=1),
    "mistral": lambda: transformers.MistralConfig(**SMALL, sliding_window=9),
    "gpt_oss": lambda: transformers.GptOssConfig(**SMALL, sliding_window=9, num_local_experts=4, num_experts_per_tok=2),
    "llama4": lambda: transformers.Llama4TextConfig(
        **SMALL,
        intermediate_size_mlp=80,
        num_local_experts=4,
        attention_chunk_size=16,
        no_rope_layers=[1, 0],
        floor_scale=8,
    ),
}


@pytest.mark.parametrize(
    "name,precision,context",
    [
        pytest.param("qwen3", "fp32", 64, marks=long),
        ("gemma2", "fp16", 1100),
        ("gpt_oss", "fp32", 1100),
        *(pytest.param(name, "fp32", 1100, marks=long) for name in CONFIGS if name != "gpt_oss"),
        *(pytest.param(name, "fp16", 64, marks=long) for name in ("gpt_oss", "llama4")),
    ],
)
def test_prefill_in_chunks_and_decode_match_transformers(name, precision, context):
    spans = [(0, 1), (1, 38), (38, 43), (43, 44), (44, 45), (45, 46), (2, 3)]
    targets = (device_target(), minimum_target())[: 1 + (precision == "fp32" and name != "gpt_oss")]
    check_spans(random_model(CONFIGS[name]()), precision, context, spans, targets)


ONE_LAYER = SMALL | {"num_hidden_layers": 1}
LATER_IN_THE_CONTEXT = {
    "a window that the model ignores": lambda: transformers.LlamaConfig(**ONE_LAYER, sliding_window=16),
    "chunks, experts and a temperature": CONFIGS["llama4"],
    "dynamic rope": lambda: transformers.LlamaConfig(
        **ONE_LAYER, max_position_embeddings=40, rope_parameters={"rope_type": "dynamic", "factor": 2.0}
    ),
}


@pytest.mark.parametrize("name", LATER_IN_THE_CONTEXT)
def test_masks_and_positions_are_the_models_own(name):
    spans = [(0, 8), (8, 31), (31, 32), (32, 33), (33, 40)]
    check_spans(random_model(LATER_IN_THE_CONTEXT[name]()), "fp32", 40, spans, [device_target()])


def test_longrope_is_refused_with_the_length_that_is_safe(tmp_path, caplog):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    model = random_model(
        transformers.Phi3Config(**ONE_LAYER | {"head_dim": 12}, **lengths, rope_parameters=rope, eos_token_id=1)
    )
    with pytest.raises(ExportError, match=r"position encoding changes with the length.*--length 16$"):
        capture_decoder(model, 40, 40, "fp32")
    check_spans(model, "fp32", 16, [(0, 15), (15, 16)], [device_target()])
    model.save_pretrained(tmp_path)
    assert capture_language_model(str(tmp_path), None, "fp32")[1].context == 16 and "context is 16" in caplog.text


def test_a_mask_that_the_kernels_cannot_make_is_refused(monkeypatch):
    def with_a_blind_spot(batch, head, query, key):
        return (key <= query) & ((query < 20) | (key != 3))

    monkeypatch.setattr(transformers.masking_utils, "causal_mask_function", with_a_blind_spot)
    with pytest.raises(ExportError, match=r"mask is neither causal.*--length 20$"):
        capture_decoder(random_model(transformers.LlamaConfig(**ONE_LAYER)), 40, 8, "fp32")


@pytest.mark.parametrize("size", [16, 264])
@pytest.mark.parametrize("queries", [1, 21])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_attention_with_chunks_and_sinks(size, queries, precision):
    def model(query, keys, values, start, sinks):
        return cached_attention(query, keys, values, start, None, 0, 0.0, 20, sinks)

    inputs = torch.randn(1, 4, queries, size), *torch.randn(2, 1, 2, 70, size), torch.tensor([37])
    check(model, *inputs, torch.tensor([-90.0, 0, 3, 200]), precision=precision)


def test_a_start_for_each_row_is_refused():
    def model(query, start):
        return cached_attention(query, query, query, start, None, 0, 0.0)

    with pytest.raises(ExportError, match="share one start"):
        Traced(model, torch.randn(2, 1, 4, 8), torch.tensor([0, 1]))


def test_a_decoder_layer_is_five_waves_and_touches_one_slot_of_its_cache():
    def step(layers):
        model = random_model(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": layers}))
        graph = direct_graph(decompose(capture_decoder(model, 1000, 8, "fp32")), Settings()).graph
        return Planner(cases_of(graph, device_target())[0], device_target())

    two, three = step(2), step(3)
    assert len(three.waves) - len(two.waves) == 5
    writes = [kernel for wave in two.waves for kernel in wave if kernel.root.tensor.shape == (1, 2, 1000, 16)]
    assert [kernel.root.walked for kernel in writes] == [(1, 2, 1, 16)] * 4


def test_a_model_with_other_state_is_refused():
    with pytest.raises(ExportError, match="key-value cache"):
        capture_decoder(random_model(transformers.BloomConfig(vocab_size=99, hidden_size=16, n_head=2)), 32, 8, "fp32")


PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, in a village by the sea, there lived"]


@long
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_pretrained_greedy_tokens_equal_those_of_transformers(name, tmp_path):
    exported = command("export", name, "--task", "text-generation", "-o", tmp_path / "lm.pte", "--json")
    assert exported.returncode == 0, exported.stderr
    (method,) = json.loads(exported.stdout)["methods"]
    assert len(method["partitions"]) == 1 and not ProgramFile(tmp_path / "lm.pte").methods["forward"].foreign
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with load(tmp_path / "lm.pte") as program:
        for prompt in PROMPTS:
            answer = generate(program, prompt, max_new_tokens=32)
            text, expected = "".join(answer), greedy(model, tokenizer(prompt).input_ids, 32)
            print(f"{answer.tokens_per_second:.1f} tokens a second: {prompt}{text}")
            assert answer.tokens == expected and text == tokenizer.decode(expected, skip_special_tokens=True)
