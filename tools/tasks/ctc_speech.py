"""Exports `automatic-speech-recognition` for CTC models that read samples, as wav2vec2 does."""

from typing import Any

import torch
import transformers
from torch.export import Dim

from vkdelegate.backend.exporter import capture
from vkdelegate.runtime.tasks.ctc_speech import CtcTranscriber
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.task_model import CtcSpeechModel
from vkdelegate.tools.checkpoints import load_checkpoint
from vkdelegate.tools.tasks.task import Captured, TaskRequest, check_match, load_processor, run_of, trial_sound

_DEFAULT_SECONDS = 30
_FEWEST_FRAMES = 5
_FEWEST_FRAMES_IN_A_CHUNK = 50
_VARIANCE_OF_SILENCE = 1e-7


class _BestTokens(torch.nn.Module):
    """Gives each frame's likeliest token, and its logit."""

    def __init__(self, model: Any, normalizes: bool) -> None:
        super().__init__()
        self.model, self._normalizes = model, normalizes

    def forward(self, samples: torch.Tensor) -> dict[str, torch.Tensor]:
        if self._normalizes:
            centred = samples - samples.mean()
            samples = centred / (centred.square().mean() + _VARIANCE_OF_SILENCE).sqrt()
        logits, tokens = self.model(samples, return_dict=True).logits.max(2)
        return {"tokens": tokens, "logits": logits}


def _letters(tokenizer: Any, count: int) -> list[str]:
    special = {tokenizer.pad_token: "", tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char}
    letters = [special.get(token, token) for token in tokenizer.convert_ids_to_tokens(range(count))]
    return [letter.lower() for letter in letters] if tokenizer.do_lower_case else letters


def capture_ctc(request: TaskRequest) -> Captured:
    name = request.name
    checkpoint = load_checkpoint(name, transformers.AutoModelForCTC)
    model, tokenizer = checkpoint.model, load_processor(transformers.AutoTokenizer, name)
    extractor = load_processor(transformers.AutoFeatureExtractor, name)
    if model.main_input_name != "input_values" or not hasattr(tokenizer, "replace_word_delimiter_char"):
        raise ExportError(f"{name} does not turn plain samples into letters. Export it without --task")
    rate, hop = extractor.sampling_rate, model.config.inputs_to_logits_ratio
    longest = request.length or _DEFAULT_SECONDS * rate
    if longest < _FEWEST_FRAMES_IN_A_CHUNK * hop:
        raise ExportError(f"--length counts samples, and must be at least {_FEWEST_FRAMES_IN_A_CHUNK * hop}")
    letters = _letters(tokenizer, model.config.vocab_size)
    tidies = bool(tokenizer.clean_up_tokenization_spaces)
    described = CtcSpeechModel(rate, _FEWEST_FRAMES * hop, longest, hop, letters, tidies)

    example = torch.from_numpy(trial_sound(_FEWEST_FRAMES_IN_A_CHUNK * hop // 2))[None]
    length = {1: Dim.DYNAMIC(min=described.shortest, max=longest)}
    methods = {"forward": capture(_BestTokens(model, extractor.do_normalize), (example,), None, [length])}
    checkpoint.check_use(methods, model)

    sound, run = trial_sound(_FEWEST_FRAMES_IN_A_CHUNK * hop), run_of(methods)
    theirs = transformers.AutomaticSpeechRecognitionPipeline(model, extractor, tokenizer, device="cpu")
    values = extractor(sound, sampling_rate=rate, return_tensors="pt").input_values
    check_match(
        name,
        "logits and text",
        lambda: (run(sound[None])[1], CtcTranscriber(described, run)(sound)),
        lambda: (model(values).logits.amax(2).numpy(), theirs(sound)),
    )
    return Captured(methods, described.as_appendix())
