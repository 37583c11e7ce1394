"""`generate`."""

import sys
from typing import Annotated

import typer

from vkdelegate.runtime.options import DEFAULT_TIMEOUT, Options
from vkdelegate.runtime.tasks import generation
from vkdelegate.runtime.tasks.sampling import Sampler
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools import console
from vkdelegate.tools.commands import common


def generate(
    model: common.Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or with --chat to answer.")],
    max_new_tokens: Annotated[int, typer.Option(min=0)] = generation.DEFAULT_NEW_TOKENS,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    temperature: Annotated[float | None, typer.Option(help="Sample, instead of taking the likeliest token.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens with this share.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
    as_json: common.Json = False,
) -> None:
    """Stream text from a model that was exported with --task text-generation."""
    file, sampler = ProgramFile(model), Sampler(temperature, top_k, top_p, seed)
    tokens = generation.encode_prompt(file, prompt, chat)
    with common.load_with_progress(file, Options(device, profile, compiler, None, timeout)) as program:
        answer = generation.Generation(program, tokens, max_new_tokens, sampler)
        if as_json:
            text = "".join(answer)
            rates = {"prefill_seconds": answer.prefill_seconds, "tokens_per_second": answer.tokens_per_second}
            counts = {"prompt_tokens": tokens, "tokens": answer.tokens}
            console.print_json({"device": program.device_name, "text": text, **counts, **rates})
            return
        for piece in answer:
            sys.stdout.write(console.printable(piece) if sys.stdout.isatty() else piece)
            sys.stdout.flush()
    print()
    console.tell(
        f"{len(tokens)} prompt tokens in {answer.prefill_seconds:.3f} s, then {len(answer.tokens)} new ones at "
        f"{answer.tokens_per_second:.1f} tokens a second, on {program.device_name}"
    )
