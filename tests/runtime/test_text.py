import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from language_support import assert_drawn_from, chances_in_transformers
from vkdelegate.runtime import InputError
from vkdelegate.runtime.tasks.chat import render_chat
from vkdelegate.runtime.tasks.detokenizer import Detokenizer
from vkdelegate.runtime.tasks.sampling import Sampler
from vkdelegate.runtime.tasks.stops import StopStrings
from vkdelegate.serialization.text_model import TextModel


@pytest.mark.parametrize(
    "options,shares",
    [
        ((1, None, None), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, None, None), np.array([1, 16, 4, 9]) / 30),
        ((None, 2, None), [0, 4 / 7, 0, 3 / 7]),
        ((None, None, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_tokens_are_drawn_in_proportion(options, shares):
    sampler, logits = Sampler(*options, seed=0), np.log([0.1, 0.4, 0.2, 0.3])
    counts = np.bincount([sampler.pick(logits) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, shares, atol=0.025)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_p": 0.8},
        {"temperature": 3.0, "top_p": 0.05},
        {"top_k": 20, "top_p": 0.7},
        {"temperature": 1.5, "min_p": 0.1, "top_p": 0.9},
        {"top_k": 8, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(settings):
    logits = np.random.default_rng(0).normal(0, 3, 1500).astype(np.float32)
    past, sampler = logits.argsort()[[-1, -3, -3, 0]], Sampler(**settings, seed=0)
    assert_drawn_from(
        [sampler.pick(logits, past) for _ in range(3000)], chances_in_transformers(logits, past, settings)
    )


@pytest.mark.parametrize("size", [1, 2, 3, 20])
@pytest.mark.parametrize(
    "stops,expected",
    [(["abc"], "xab a"), (["cd", " aa"], "xab"), (["d!"], "xab aabcd"), ("x", "")],
)
def test_a_stop_string_is_found_across_pieces(size, stops, expected):
    text, finder, shown = "xab aabcd", StopStrings(stops), ""
    for start in range(0, len(text), size):
        shown += "" if finder.is_found else finder.add(text[start : start + size])
    assert shown + finder.held == expected


def test_tools_and_parts_of_text_reach_the_template(caplog):
    model = TextModel(8, [], None, "{{ messages[0].content }}", {}, "{{ tools[0].name }}: {{ messages[0].content }}")
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert render_chat(model, parts) == "ab" and render_chat(model, parts, [{"name": "add"}]) == "add: ab"
    assert render_chat(TextModel(8, [], None, "-", {}), parts, [{}]) == "-" and "no place for tools" in caplog.text
    with pytest.raises(InputError, match="type 'image'"):
        render_chat(model, [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}])


def test_a_chat_template_cannot_leave_the_sandbox():
    model = TextModel(8, [], None, "{{ messages.__class__.__mro__[1].__subclasses__() }}", {})
    with pytest.raises(InputError, match="unsafe"):
        render_chat(model, [])


def test_a_chat_template_gets_no_tools_as_none():
    template = "{{ tools is none }} {{ documents is none }} {{ messages | tojson(indent=None) }}"
    assert render_chat(TextModel(8, [], None, template, {}), [{"a": "<é>"}]) == 'True True [{"a": "<é>"}]'


@pytest.fixture(scope="module")
def byte_fallback():
    """As in Llama 2 and Gemma, a character that has no token is spelled in bytes."""
    words = ["▁", "▁hi", "▁ok", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), *((word, -1) for word in words)], 0, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def streamed(tokenizer, prompt, tokens):
    text = Detokenizer(tokenizer.decode, tokenizer.encode(prompt).ids)
    return "".join([*map(text.add, tokens), text.rest()])


@pytest.mark.parametrize("prompt", [" hi 😀\n", " hi 😀😀", "é\n\n\n", " hi"])
@pytest.mark.parametrize("answer", ["\n😀 ok", " ok é😀", "  \ufffd ok"])
def test_streamed_text_is_whole(byte_fallback, prompt, answer):
    assert streamed(byte_fallback, prompt, byte_fallback.encode(answer).ids) == answer


def test_a_character_that_is_cut_short_spoils_only_itself(byte_fallback):
    assert streamed(byte_fallback, " hi", byte_fallback.encode("é😀").ids[:-3]) == "é\ufffd"
