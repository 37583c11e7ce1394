"""Exports `automatic-speech-recognition` for encoder-decoders with timestamp tokens, as Whisper has."""

import sys
from dataclasses import replace
from typing import Any

import torch
import transformers

from vkdelegate.backend.exporter import capture
from vkdelegate.runtime.tasks.sounds import Sound
from vkdelegate.runtime.tasks.windowed_speech import WindowedTranscriber, Windows
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.task_model import Spectrogram, WindowedSpeechModel
from vkdelegate.tools.checkpoints import load_checkpoint
from vkdelegate.tools.tasks.encoder_decoders import (
    CachedModel,
    capture_methods,
    check_decoder,
    describe_decoding,
    eager_run,
)
from vkdelegate.tools.tasks.task import Captured, TaskRequest, check_match, load_processor, trial_sound
from vkdelegate.tools.tasks.texts import load_tokenizer

_QUIETEST_POWER = 1e-10
_DECADES_KEPT = 8  # below the peak
_DECADES_IN_A_UNIT = 4
_TRIAL_TOKENS = 6


class LogMel(torch.nn.Module):
    """The Fourier transform is a strided convolution."""

    waves: torch.Tensor
    filters: torch.Tensor

    def __init__(self, extractor: Any, layout: Spectrogram) -> None:
        super().__init__()
        size, self._layout = extractor.n_fft, layout
        phasors = torch.fft.rfft(torch.hann_window(size, dtype=torch.float64).diag()).T
        self.register_buffer("waves", torch.cat([phasors.real, phasors.imag])[:, None].float().contiguous())
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T).float().contiguous())

    def forward(self, samples: torch.Tensor, frames: torch.Tensor, peak: torch.Tensor | None = None) -> torch.Tensor:
        """The encoder's features, or without `peak`, that of this window."""
        parts = torch.conv1d(samples[:, None], self.waves, stride=self._layout.hop)[..., : self._layout.frames]
        real, imaginary = parts.chunk(2, 1)
        decades = (self.filters @ (real * real + imaginary * imaginary)).clamp(min=_QUIETEST_POWER).log10()
        is_past_the_end = torch.arange(self._layout.frames) >= frames
        if peak is None:
            return decades.masked_fill(is_past_the_end, -torch.inf).amax((1, 2))
        return (decades.maximum(peak - _DECADES_KEPT) / _DECADES_IN_A_UNIT + 1).masked_fill(is_past_the_end, 0)


class _Peak(torch.nn.Module):
    def __init__(self, log_mel: LogMel) -> None:
        super().__init__()
        self.log_mel = log_mel

    def forward(self, samples: torch.Tensor, frames: torch.Tensor) -> Any:
        return self.log_mel(samples, frames)


class _Encode(torch.nn.Module):
    def __init__(self, log_mel: LogMel, cached: CachedModel) -> None:
        super().__init__()
        self.log_mel, self.cached = log_mel, cached

    def forward(self, samples: torch.Tensor, frames: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
        return self.cached.encode(self.log_mel(samples, frames, peak))


def _languages(config: Any, tokenizer: Any) -> dict[str, int]:
    codes = {token.strip("<|>"): number for token, number in (getattr(config, "lang_to_id", None) or {}).items()}
    names = getattr(sys.modules[type(tokenizer).__module__], "TO_LANGUAGE_CODE", {})
    return {name: codes[code] for name, code in names.items() if code in codes} | codes


def _describe(name: str, model: Any, tokenizer: Any, layout: Spectrogram) -> WindowedSpeechModel:
    config = model.generation_config
    languages, tasks = _languages(config, tokenizer), getattr(config, "task_to_id", None) or {}
    language, task = getattr(config, "language", None), getattr(config, "task", None)
    if language or task:
        opening = [languages.get(str(language).lower().strip("<|>")), tasks.get(task or "transcribe")]
    else:  # older models list their opening tokens
        forced = getattr(config, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None)
        opening = [token for _, token in forced or ()]
    decoding = describe_decoding(name, config, model.config.max_target_positions)
    if config.max_length and not config.max_new_tokens:  # here it does not count the opening
        decoding = replace(decoding, new_tokens=config.max_length)
    return WindowedSpeechModel(
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        decoding=decoding,
        spectrogram=layout,
        frames_in_a_tick=layout.frames // model.config.max_source_positions,
        no_timestamps_token=config.no_timestamps_token_id,
        latest_first_tick=getattr(config, "max_initial_timestamp_index", None),
        languages=languages,
        tasks=tasks,
        language_token=next((token for token in opening if token in languages.values()), None),
        task_token=next((token for token in opening if token in tasks.values()), None),
    )


def capture_windowed(request: TaskRequest) -> Captured:
    name = request.name
    if request.length:
        raise ExportError(f"{name} hears a sound of any length, in windows of its own size. Leave out --length")
    checkpoint = load_checkpoint(name, transformers.AutoModelForSpeechSeq2Seq)
    model, tokenizer = checkpoint.model, load_tokenizer(name)
    extractor = load_processor(transformers.AutoFeatureExtractor, name)
    if not hasattr(extractor, "nb_max_frames") or not hasattr(model.generation_config, "no_timestamps_token_id"):
        raise ExportError(
            f"{name} is not a CTC model, and lacks Whisper's log-mel windows or the no_timestamps_token_id of its "
            "generation_config.json. Export its encoder alone, without --task"
        )
    layout = Spectrogram(extractor.sampling_rate, extractor.hop_length, extractor.n_fft // 2, extractor.nb_max_frames)
    described, log_mel = _describe(name, model, tokenizer, layout), LogMel(extractor, layout)
    cached = CachedModel(model, model.config.max_source_positions, described.decoding.context)
    peak, encode = _Peak(log_mel), _Encode(log_mel, cached)
    run = eager_run(cached, {"peak": peak, "encode": encode})

    sound = trial_sound(layout.frames * layout.hop // 2)
    window = Windows(Sound(sound, layout.rate), layout).at(0)
    example = [*window, *run(*window, method="peak")]
    features = extractor(sound, sampling_rate=layout.rate, return_tensors="pt").input_features
    check_match(name, "spectrogram", lambda: log_mel(*map(torch.tensor, example)).numpy(), features.numpy)
    check_decoder(name, model, run, described.decoding, example, features)

    def theirs() -> dict[str, str]:
        (tokens,) = model.generate(features, num_beams=1, max_new_tokens=_TRIAL_TOKENS, return_timestamps=False)
        words = tokens[tokens < described.no_timestamps_token]
        return {"text": tokenizer.decode(words, skip_special_tokens=True)}

    check_match(name, "text", lambda: WindowedTranscriber(described, run)(sound, max_new_tokens=_TRIAL_TOKENS), theirs)
    methods = capture_methods(cached, encode, example, None, request.precision)
    methods["peak"] = capture(peak, list(map(torch.tensor, window)), None, None)
    checkpoint.check_use(methods, model)
    return Captured(methods, described.as_appendix(), [LogMel])
