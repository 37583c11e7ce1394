"""Language models, from `vkdelegate export --task text-generation` to their text."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from support import TOLERANCE, assert_matches, command, device_target, minimum_target, run_direct
from vkdelegate.backend import ExportError
from vkdelegate.backend.decoder import capture_decoder
from vkdelegate.backend.direct import decompose, direct_graph
from vkdelegate.backend.settings import Settings
from vkdelegate.compiler.planner import Planner
from vkdelegate.compiler.rewrites import single_step
from vkdelegate.runtime import InputError, generate, load
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools.exporting import Request, export_source

SMALL = {
    "vocab_size": 260,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
long = pytest.mark.long
CONFIGS = {
    "qwen3": lambda: transformers.Qwen3Config(**SMALL),
    "gemma2": lambda: transformers.Gemma2Config(**SMALL, sliding_window=9, attn_logit_softcapping=2.0),
    "gemma3": lambda: transformers.Gemma3TextConfig(**SMALL | {"head_dim": 256}, sliding_window=9),
    "gemma": lambda: transformers.GemmaConfig(**SMALL),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=260, n_embd=48, n_layer=2, n_head=4, n_positions=2048),
    "phi3": lambda: transformers.Phi3Config(**SMALL | {"head_dim": 12}, eos_token_id=1),
    "mistral": lambda: transformers.MistralConfig(**SMALL, sliding_window=9),
}


def random_model(config):
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(
    "name,precision,context",
    [
        pytest.param("qwen3", "fp32", 64, marks=long),
        ("gemma2", "fp16", 1100),
        *(pytest.param(name, "fp32", 1100, marks=long) for name in CONFIGS),
    ],
)
def test_prefill_in_chunks_and_decode_match_transformers(name, precision, context):
    model, tokens = random_model(CONFIGS[name]()), torch.randint(0, 260, (1, 46))
    with torch.no_grad():
        expected = model(tokens).logits
    direct = direct_graph(decompose(capture_decoder(model, context, 40, precision)), Settings(precision))
    spans = [(0, 1), (1, 38), (38, 43), (43, 44), (44, 45), (45, 46), (2, 3)]
    runs = [(tokens[:, start:end], torch.tensor([start])) for start, end in spans]
    for target in (device_target(), minimum_target())[: 1 + (context < 100 or precision == "fp32")]:
        for (_, end), results in zip(spans, run_direct(direct, runs, target)):
            assert_matches(results, expected[:, end - 1], 5 * TOLERANCE[precision])


def test_a_decoder_layer_is_five_waves_and_touches_one_slot_of_its_cache():
    def step(layers):
        model = random_model(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": layers}))
        graph = direct_graph(decompose(capture_decoder(model, 1000, 8, "fp32")), Settings()).graph
        return Planner(single_step(graph), device_target())

    two, three = step(2), step(3)
    assert len(three.waves) - len(two.waves) == 5
    writes = [kernel for wave in two.waves for kernel in wave if kernel.root.tensor.shape == (1, 2, 1000, 16)]
    assert [kernel.root.walked for kernel in writes] == [(1, 2, 1, 16)] * 4


def test_a_model_with_other_state_is_refused():
    with pytest.raises(ExportError, match="key-value cache"):
        capture_decoder(random_model(transformers.BloomConfig(vocab_size=99, hidden_size=16, n_head=2)), 32, 8, "fp32")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random model whose tokens are bytes, so that most of its characters span several."""
    folder, alphabet = tmp_path_factory.mktemp("tiny"), sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}>"
    torch.manual_seed(0)
    model = random_model(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1}, eos_token_id=256))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    request = Request(str(folder), generates_text=True, batch=None, length=64, recipe=None)
    export_source(request, folder / "lm.pte", Settings(stores_plans=False), lambda *_: None)
    return folder / "lm.pte", model, tokenizer


def greedy(model, prompt_tokens, count):
    return model.generate(torch.tensor([prompt_tokens]), max_new_tokens=count, do_sample=False)[
        0, len(prompt_tokens) :
    ].tolist()


def test_generate_streams_the_greedy_text(tiny):
    path, model, tokenizer = tiny
    expected = greedy(model, tokenizer("héllo {{ 1 }}").input_ids, 30)
    result = command("generate", path, "héllo {{ 1 }}", "--max-new-tokens", 30)
    assert "tokens a second" in result.stderr
    assert result.stdout.split() == tokenizer.decode(expected, skip_special_tokens=True).split()
    with load(path) as program:
        first, second = generate(program, "héllo {{ 1 }}", max_new_tokens=30), generate(program, "Hi", chat=True)
        list(zip(first, second)), list(first), list(second)
    assert first.tokens == expected
    assert second.prompt_tokens == tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}]).input_ids
    assert second.tokens == greedy(model, second.prompt_tokens, 65 - len(second.prompt_tokens))


def test_sampling_and_bad_prompts(tiny):
    def tokens(**options):
        answer = generate(program, "abc", max_new_tokens=12, **options)
        list(answer)
        return answer.tokens

    with load(tiny[0]) as program:
        assert tokens(temperature=2, seed=1) == tokens(temperature=2, seed=1) != tokens(temperature=2, seed=2)
        assert tokens(top_k=1) == tokens(top_p=1e-9) == tokens()
        with pytest.raises(InputError, match="has 65 tokens, and the model's context is 64"):
            generate(program, "x" * 65)
        with pytest.raises(InputError, match="empty"):
            generate(program, "")
        with pytest.raises(InputError, match="out of range"):
            program.run(np.ones((1, 5), int), np.array([60]))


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
