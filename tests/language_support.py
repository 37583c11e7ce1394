"""Small random language models, and what transformers makes of them."""

import copy

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from support import TOLERANCE, assert_matches, relative_error, run_direct
from vkdelegate.backend.decoder import capture_decoder
from vkdelegate.backend.direct import decompose, direct_graph
from vkdelegate.backend.settings import Settings
from vkdelegate.tools.exporting import has_old_transformers

needs_new_transformers = pytest.mark.skipif(has_old_transformers(), reason="this transformers lacks what it rests on")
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


def random_model(config):
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def check_spans(model, precision, context, spans, targets):
    """fp16 may be twice as far off as PyTorch's half, since the tests' large weights magnify each rounding."""
    tokens = torch.randint(0, 260, (1, max(end for _, end in spans)))
    with torch.no_grad():
        expected = model(tokens, use_cache=False).logits
        half = copy.deepcopy(model).half()(tokens, use_cache=False).logits if precision == "fp16" else expected
    program = capture_decoder(model, context, max(end - start for start, end in spans), precision)
    direct = direct_graph(decompose(program), Settings(precision))
    runs = [(tokens[:, start:end], torch.tensor([start])) for start, end in spans]
    tolerance = max(TOLERANCE[precision], 2 * relative_error(half, expected))
    for target in targets:
        for (_, end), results in zip(spans, run_direct(direct, runs, target)):
            assert_matches(results, expected[:, end - 1], tolerance)


def greedy(model, prompt_tokens, count):
    return model.generate(torch.tensor([prompt_tokens]), max_new_tokens=count, do_sample=False)[
        0, len(prompt_tokens) :
    ].tolist()


def byte_tokenizer():
    """Its tokens are bytes, so most characters of a random model's text span several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}>"
    return tokenizer


def finished(generation):
    list(generation)
    return generation


def chances_in_transformers(logits, past, settings):
    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    processors = transformers.LogitsProcessorList(
        step(settings[name]) for name, step in steps.items() if name in settings
    )
    return processors(torch.as_tensor(past)[None], torch.tensor(logits)[None]).softmax(1)[0].numpy()


def assert_drawn_from(tokens, chances):
    """No token is impossible, and the shares, from the likeliest token on, pass Kolmogorov's test at 0.1%."""
    assert chances[tokens].all()
    shares = np.bincount(tokens, minlength=len(chances)) / len(tokens)
    assert np.abs((shares - chances)[np.argsort(-chances)].cumsum()).max() < 1.95 / len(tokens) ** 0.5
