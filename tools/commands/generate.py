"""`generate` and `chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from vkdelegate.runtime.options import DEFAULT_TIMEOUT, Options
from vkdelegate.runtime.tasks.generation import DEFAULT_NEW_TOKENS, Generation, language_of, make_sampler
from vkdelegate.runtime.tasks.prompts import Language
from vkdelegate.runtime.tasks.stops import StopStrings
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools import console
from vkdelegate.tools.commands import common

_CONTEXT_SHARE_FOR_AN_ANSWER = 0.25

Stop = Annotated[list[str] | None, typer.Option(help="End the answer before this text.")]
Temperature = Annotated[float | None, typer.Option(help="Sample, instead of taking the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the likeliest tokens with this share.")]
MinP = Annotated[float | None, typer.Option(help="Sample from tokens with at least this share of the best's chance.")]
Penalty = Annotated[float | None, typer.Option(help="Above 1, makes tokens that have occurred less likely.")]
ModelSampling = Annotated[bool, typer.Option("--model-sampling", help="Use the model's own sampling settings.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Conversation = list[dict[str, str]]


def generate(
    model: common.Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or with --chat to answer.")],
    max_new_tokens: Annotated[int, typer.Option(min=0)] = DEFAULT_NEW_TOKENS,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    stop: Stop = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    model_sampling: ModelSampling = False,
    seed: Seed = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
    as_json: common.Json = False,
) -> None:
    """Stream text from a model that was exported with --task text-generation or text2text-generation."""
    file, stops = ProgramFile(model), StopStrings(stop)
    sampler = make_sampler(file, model_sampling, temperature, top_k, top_p, min_p, repetition_penalty, seed)
    tokens = language_of(file).checked_tokens(prompt, chat)
    with common.load_with_progress(file, Options(device, profile, compiler, None, timeout)) as program:
        answer = Generation(program, tokens, max_new_tokens, sampler, stops)
        if as_json:
            text = "".join(answer)
            rates = {"prefill_seconds": answer.prefill_seconds, "tokens_per_second": answer.tokens_per_second}
            counts = {"prompt_tokens": tokens, "tokens": answer.tokens, "finish_reason": answer.finish_reason}
            console.print_json({"device": program.device_name, "text": text, **counts, **rates})
            return
        _show(answer)
    console.tell(
        f"{len(tokens)} prompt tokens in {answer.prefill_seconds:.3f} s, then {len(answer.tokens)} new ones at "
        f"{answer.tokens_per_second:.1f} tokens a second, on {program.device_name}"
    )


def chat(
    model: common.Model,
    system: Annotated[str | None, typer.Option(help="A system message, which always stays in the context.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The most for each answer.")] = None,
    stop: Stop = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    model_sampling: ModelSampling = False,
    seed: Seed = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Talk with a language model, a line for each message. When its context fills, it forgets the oldest turns."""
    file = ProgramFile(model)
    sampler = make_sampler(file, model_sampling, temperature, top_k, top_p, min_p, repetition_penalty, seed)
    language, turns = language_of(file), Conversation()
    opening = [] if system is None else [{"role": "system", "content": system}]
    language.checked_tokens([*opening, {"role": "user", "content": ""}])  # fails before anyone has typed
    most = max_new_tokens or language.model.context
    with common.load_with_progress(file, Options(device, profile, compiler, None, timeout)) as program:
        console.tell(f"On {program.device_name}. /clear starts again, and /exit or Ctrl-D ends.")
        for line in _typed_lines():
            if line == "/clear":
                turns = []
                continue
            try:
                turns, tokens = _fitted(language, opening, [*turns, {"role": "user", "content": line}], most)
            except InputError as error:
                console.tell(f"That message was left out: {error}")
                continue
            answer = Generation(program, tokens, most, sampler, StopStrings(stop))
            turns.append({"role": "assistant", "content": _show(answer)})


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            console.messages.print("> ", end="")
        line = sys.stdin.readline()
        if not line or line.strip() == "/exit":
            return
        if line.strip():
            yield line.strip()


def _fitted(
    language: Language, opening: Conversation, turns: Conversation, most: int
) -> tuple[Conversation, list[int]]:
    """The latest turns that leave room for an answer, and the prompt that they make."""
    context, kept = language.model.context, turns
    longest = context - min(most, int(context * _CONTEXT_SHARE_FOR_AN_ANSWER))
    while len(kept) > 1 and len(language.tokens(opening + kept)) > longest:
        kept = kept[2:]
    tokens = language.checked_tokens(opening + kept)
    if forgotten := len(turns) - len(kept):
        console.tell(f"The context of {context:,} tokens is full, so the oldest {forgotten} messages are forgotten.")
    return kept, tokens


def _show(answer: Generation) -> str:
    text = ""
    for piece in answer:
        print(console.printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        text += piece
    print(flush=True)
    return text
