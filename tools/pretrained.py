"""Loads a Hugging Face model, and works out inputs to trace it with."""

import inspect
import logging
from typing import Any

import torch
import transformers
from torch.export import Dim, ExportedProgram

from vkdelegate.backend.exporter import capture
from vkdelegate.serialization.errors import ExportError
from vkdelegate.tools.checkpoints import load_checkpoint, load_config

_log = logging.getLogger("vkdelegate")
_DEFAULT_LONGEST_TEXT = 512
_DEFAULT_SAMPLES = 16000


class NamedInputs(torch.nn.Module):
    """Takes by position what `model` takes by name. Of transformers' outputs, it returns those that are tensors."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        # torch.export names a program's inputs after the parameters of `forward`.
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        signature = inspect.Signature(parameters)

        def forward(*args: Any, **kwargs: Any) -> Any:
            inputs = signature.bind(*args, **kwargs).arguments
            if not isinstance(self.model, transformers.PreTrainedModel):
                return self.model(**inputs)
            outputs = self.model(**inputs, return_dict=True)
            return {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward


def _architecture(config: Any) -> Any:
    """The class with the head that the checkpoint was saved with. timm's configurations name none."""
    if config.model_type == "timm_wrapper" and config.num_labels:
        return transformers.AutoModelForImageClassification
    return getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)


def _exported_part(name: str, model: Any) -> Any:
    model.config.use_cache = False
    if model.config.is_encoder_decoder and model.main_input_name != "pixel_values":
        _log.warning("%s has an encoder and a decoder; exporting the encoder", name)
        return model.get_encoder()
    return model


def _text_inputs(name: str, model: Any, batch: int, length: int | None) -> tuple[dict[str, torch.Tensor], int]:
    limit = getattr(model.config, "max_position_embeddings", None) or length or _DEFAULT_LONGEST_TEXT
    if length and length > limit:
        raise ExportError(f"{name} takes at most {limit} tokens. Give a smaller --length")
    longest = length or min(limit, _DEFAULT_LONGEST_TEXT)
    names = ["input_ids", "attention_mask"]
    if getattr(model.config, "type_vocab_size", 1) > 1:
        names.append("token_type_ids")
    return {key: torch.ones(batch, min(longest, 11), dtype=torch.int64) for key in names}, longest


def _signal_shape(name: str, model: Any, length: int | None) -> tuple[int, ...]:
    config = model.config
    if model.main_input_name == "pixel_values":
        if timm_size := (getattr(config, "pretrained_cfg", None) or {}).get("input_size"):
            return (timm_size[0], *((length, length) if length else timm_size[1:]))
        size = length or getattr(config, "image_size", 224)
        return (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        return (config.num_mel_bins, length or 2 * config.max_source_positions)
    if model.main_input_name == "input_values":
        return (length or _DEFAULT_SAMPLES,)
    raise ExportError(f"cannot guess the inputs of {name}. Call vkdelegate.backend.export with example inputs")


def capture_pretrained(name: str, batch: int, length: int | None) -> ExportedProgram:
    """Any batch up to `batch` runs, and so does any text up to `length` tokens."""
    checkpoint = load_checkpoint(name, _architecture(load_config(name)))
    model = _exported_part(name, checkpoint.model)
    dynamic = {0: Dim("batch", min=1, max=batch)} if batch > 1 else {}
    if model.main_input_name == "input_ids":
        inputs, longest = _text_inputs(name, model, min(batch, 2), length)
        dynamic |= {1: Dim("length", min=1, max=longest)} if longest > 1 else {}
    else:
        inputs = {model.main_input_name: torch.zeros(min(batch, 2), *_signal_shape(name, model, length))}
    program = capture(NamedInputs(model, list(inputs)), inputs.values(), None, [dynamic] * len(inputs))
    checkpoint.check_use(program, model)
    return program
