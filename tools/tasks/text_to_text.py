"""Exports `text2text-generation`."""

from dataclasses import replace

import torch
import transformers
from torch.export import Dim

from vkdelegate.runtime.tasks.text_to_text import TextToText
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.task_model import TextToTextModel
from vkdelegate.tools.checkpoints import load_checkpoint, load_config
from vkdelegate.tools.tasks.buckets import tabulate_buckets
from vkdelegate.tools.tasks.encoder_decoders import (
    CachedModel,
    capture_methods,
    check_decoder,
    describe_decoding,
    eager_run,
)
from vkdelegate.tools.tasks.task import Captured, TaskRequest, check_match
from vkdelegate.tools.tasks.texts import TRIAL_TEXTS, describe_tokenizer, load_tokenizer, tidies_spaces, trial_texts

_TRIAL_TOKENS = 8


class _Encode(torch.nn.Module):
    def __init__(self, cached: CachedModel) -> None:
        super().__init__()
        self.cached = cached

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.cached.encode(input_ids)


def capture_text_to_text(request: TaskRequest) -> Captured:
    request.refuse_batch()
    name = request.name
    if not load_config(name).is_encoder_decoder:
        raise ExportError(f"{name} is not an encoder-decoder. For a causal model, give --task text-generation")
    checkpoint = load_checkpoint(name, transformers.AutoModelForSeq2SeqLM)
    model, tokenizer = checkpoint.model, load_tokenizer(name)
    tokenization = describe_tokenizer(replace(request, batch=1), model, tokenizer, ["input_ids"])
    longest = tokenization.longest
    decoding = describe_decoding(name, model.generation_config, context=longest)
    described = TextToTextModel(tokenization, decoding, tidies_spaces(tokenizer))

    tabulate_buckets(model, longest)
    cached = CachedModel(model, longest, decoding.context)
    encode = _Encode(cached)
    run = eager_run(cached, {"encode": encode})
    source = tokenizer(TRIAL_TEXTS[1], truncation=True, max_length=longest, return_tensors="pt").input_ids
    check_decoder(name, model, run, decoding, [source.numpy()], source)

    text, most = trial_texts(tokenizer, longest)[-1], min(_TRIAL_TOKENS, longest - 1)

    def theirs() -> list[dict[str, str]]:
        tokens = tokenizer(text, truncation=True, max_length=longest, return_tensors="pt").input_ids
        (answer,) = model.generate(tokens, num_beams=1, do_sample=False, max_new_tokens=most)
        return [{"generated_text": tokenizer.decode(answer, skip_special_tokens=True)}]

    check_match(name, "text", lambda: TextToText(described, run)(text, max_new_tokens=most), theirs)
    length = {1: Dim("length", min=1, max=longest)}
    methods = capture_methods(cached, encode, [source.numpy()], [length], request.precision)
    checkpoint.check_use(methods, model)
    return Captured(methods, described.as_appendix())
