"""`generate` and `chat`, on a small random model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from language_support import (
    SMALL,
    assert_drawn_from,
    byte_tokenizer,
    chances_in_transformers,
    finished,
    greedy,
    random_model,
)
from support import command
from vkdelegate.backend.decoder.drawing import sampler_file
from vkdelegate.backend.exporter import write_program
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import InputError, UnsupportedError, generate, load
from vkdelegate.runtime.tasks.device_sampling import DeviceSampler
from vkdelegate.runtime.tasks.sampling import Sampler
from vkdelegate.tools.language_models import capture_language_model

OWN_SAMPLING = {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), byte_tokenizer()
    torch.manual_seed(0)
    model = random_model(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1}, eos_token_id=256))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(do_sample=True, eos_token_id=256, **OWN_SAMPLING).save_pretrained(folder)
    program, text_model = capture_language_model(str(folder), 64, "fp32")
    text_model = replace(text_model, sampler=sampler_file(260))  # as a larger vocabulary would have
    write_program(program, folder / "lm.pte", VulkanPartitioner(targets=None), text_model.as_appendix())
    return folder / "lm.pte", model, tokenizer


@pytest.fixture(scope="module")
def program(tiny):
    with load(tiny[0]) as program:
        yield program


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


def test_a_generation_outlasts_whatever_else_changes_the_cache(tiny):
    with load(tiny[0]) as program:
        answer = generate(program, "héllo", max_new_tokens=30)
        next(answer), program.reset(), next(answer), program.run([[7, 8]], [0]), list(answer)
    assert answer.tokens == greedy(tiny[1], answer.prompt_tokens, 30)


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


def test_a_second_turn_runs_only_its_new_tokens(tiny, program, monkeypatch):
    first = finished(generate(program, "one two", max_new_tokens=6))
    prompt, counts, run = [*first.prompt_tokens, *first.tokens, 5, 6, 7], [], program.run
    monkeypatch.setattr(program, "run", lambda ids, *rest, **kw: counts.append(np.size(ids)) or run(ids, *rest, **kw))
    second = finished(generate(program, prompt, max_new_tokens=3))
    assert counts == [4, 1, 1] and second.cached_tokens == 12 and second.tokens == greedy(tiny[1], prompt, 3)
    for again, cached in ((prompt, 15), (np.array([*prompt[:5], 9, 9]), 5)):
        answer = finished(generate(program, again, max_new_tokens=3))
        assert answer.cached_tokens == cached and answer.tokens == greedy(tiny[1], list(again), 3)
    program.run([[1]], [0])
    assert finished(generate(program, prompt, max_new_tokens=1)).cached_tokens == 0


def test_it_says_why_it_finished(program):
    whole = generate(program, "abc", max_new_tokens=30)
    assert whole.finish_reason is None
    text = "".join(whole)
    stopped = generate(program, "abc", max_new_tokens=30, stop=["never", text[9:12]])
    assert "".join(stopped) == text[: text.index(text[9:12])] and len(stopped.tokens) < 30
    assert "".join(generate(program, "abc", max_new_tokens=30, stop=text[-2:] + "never")) == text
    assert (whole.finish_reason, stopped.finish_reason) == ("length", "stop")
    assert finished(generate(program, "x" * 62)).finish_reason == "context"
    answers = (finished(generate(program, "abc", temperature=50, seed=seed)) for seed in range(50))
    assert next(answer for answer in answers if 256 in answer.tokens).finish_reason == "end"


def test_a_repetition_penalty_gives_the_text_of_transformers(tiny, program):
    answer = finished(generate(program, "abc", max_new_tokens=50, repetition_penalty=1.8))
    expected = tiny[1].generate(torch.tensor([answer.prompt_tokens]), max_new_tokens=50, repetition_penalty=1.8)
    assert answer.tokens == expected[0, 3:].tolist() != greedy(tiny[1], answer.prompt_tokens, 50)


def test_the_models_own_sampling_is_used_when_asked_for(program):
    def tokens(**options):
        return finished(generate(program, "abc", max_new_tokens=12, seed=3, **options)).tokens

    assert tokens(model_sampling=True) == tokens(**OWN_SAMPLING, top_k=50) != tokens()
    assert tokens(model_sampling=True, temperature=0, repetition_penalty=1) == tokens()


def run_on(draws, logits):
    draws.inputs[0][...] = logits
    draws.run()


def picked(sampler, logits, past):
    sampler.prepare(past)
    run_on(sampler.draws, logits)
    return sampler.pick()


def test_draws_that_are_queued_behind_the_model_see_its_logits(program, monkeypatch):
    def tokens():
        return finished(generate(program, "abc", max_new_tokens=30, top_p=0.3, repetition_penalty=1.2, seed=0)).tokens

    queued = tokens()
    monkeypatch.setattr(program, "_feed", lambda inputs, draws: run_on(draws, program.run(*inputs)[0]))
    assert tokens() == queued
    monkeypatch.setattr(program, "_feed", None)
    with pytest.raises(TypeError):  # so the device did sample
        tokens()


def test_generations_that_take_turns_draw_what_they_would_alone(program):
    def answers():
        settings = {"top_p": 0.3, "repetition_penalty": 1.5}, {"temperature": 2.0}
        return [generate(program, "abc", max_new_tokens=12, seed=0, **own) for own in settings]

    together = answers()
    list(zip(*together))
    assert [finished(x).tokens for x in together] == [finished(x).tokens for x in answers()]


@pytest.mark.parametrize("place", [0, 900, 1499])
def test_top_k_refuses_logits_that_are_not_finite(place):
    logits = np.arange(1500, dtype=np.float32)
    logits[place] = np.nan
    with pytest.raises(UnsupportedError, match="not finite"):
        Sampler(top_k=3).pick(logits)


@pytest.fixture(scope="module")
def draws():
    with load(sampler_file(1500)) as program:
        yield program._as_sequel()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_p": 0.8},
        {"temperature": 3.0, "top_p": 0.05},
        {"temperature": 1.5, "min_p": 0.1, "top_p": 0.9, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_the_device_samples_as_transformers_does(draws, settings):
    logits = np.random.default_rng(0).normal(0, 3, 1500).astype(np.float32)
    logits[::7] = -np.inf
    past, sampler = logits.argsort()[[-1, -3, -3, 700]], DeviceSampler(draws, Sampler(**settings, seed=0))
    tokens = [picked(sampler, logits, past) for _ in range(500)]
    assert_drawn_from(tokens, chances_in_transformers(logits, past, settings))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_device_refuses_logits_that_are_not_finite(draws, value):
    logits = np.zeros((1, 1500), np.float32)
    logits[0, 900] = value
    with pytest.raises(UnsupportedError, match="not finite"):
        picked(DeviceSampler(draws, Sampler(1.0)), logits, np.array([], int))


@pytest.mark.parametrize(
    "prompt,options,message",
    [
        ([3, 260], {}, "0 to 259, but the prompt has 260"),
        ([[3, 4]], {}, "flat list"),
        ([], {}, "empty"),
        ([3], {"chat": True}, "token ids cannot"),
        ("a", {"stop": [""]}, "not empty"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"tools": [len]}, "JSON schemas"),
    ],
)
def test_bad_arguments_are_named(program, prompt, options, message):
    with pytest.raises(InputError, match=message):
        generate(program, prompt, **options)


def test_chat_keeps_the_system_message_and_forgets_the_oldest_turns(tiny, program):
    def answer(*turns):
        roles = ("system", "user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, ("S", *turns))]
        return "".join(generate(program, messages, max_new_tokens=3))

    typed = ["a", "b", "c" * 30, "d" * 80, "/clear", "a", "/exit", "unread"]
    result = command("chat", tiny[0], "--system", "S", "--max-new-tokens", 3, input="\n".join(typed))
    expected = answer("a"), answer("a", answer("a"), "b"), answer("c" * 30), answer("a")
    assert result.returncode == 0 and result.stdout.split() == "\n".join(expected).split()
    assert "the oldest 4 messages are forgotten" in result.stderr and "left out: the prompt has 98" in result.stderr
