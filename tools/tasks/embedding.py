"""Exports `sentence-embedding`, with the steps that the model's sentence-transformers files list."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from tokenizers import normalizers
from transformers.utils import cached_file

from vkdelegate.runtime.tasks.embedding import Embedder
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.task_model import EmbeddingModel
from vkdelegate.tools.checkpoints import load_checkpoint, load_config
from vkdelegate.tools.tasks.task import Captured, TaskRequest, check_match, run_of
from vkdelegate.tools.tasks.texts import BATCH_FIX, capture_on_tokens, describe_tokenizer, load_tokenizer, trial_texts

_log = logging.getLogger("vkdelegate")


def _weighted_mean(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (states * weights).sum(1) / weights.sum(1)


def _ranks(mask: torch.Tensor) -> torch.Tensor:
    return torch.arange(1, mask.shape[1] + 1)[:, None] * mask


# From states [batch, token, width] and a mask [batch, token, 1]. Padding is on the right.
_POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, _ranks(mask)),
    "lasttoken": lambda states, mask: _weighted_mean(states, mask * (_ranks(mask) == mask.sum(1, keepdim=True))),
}
# Older files have a flag for each.
_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "weightedmean": "weightedmean_tokens"}


class _UnitLength(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors)


class _SentenceEncoder(torch.nn.Module):
    def __init__(self, model: Any, poolings: list[str], steps: list[torch.nn.Module], width: int | None) -> None:
        super().__init__()
        self.model, self.steps = model, torch.nn.Sequential(*steps)
        self._poolings, self._width = poolings, width

    def forward(self, **tokens: torch.Tensor) -> Any:
        states = self.model(**tokens, return_dict=True).last_hidden_state
        mask = tokens["attention_mask"][..., None].to(states.dtype)
        pooled = torch.cat([_POOLINGS[name](states, mask) for name in self._poolings], 1)
        return {"embeddings": self.steps(pooled)[:, : self._width]}


def _find(name: str, *parts: str) -> str | None:
    path: str | None = cached_file(name, "/".join(filter(None, parts)), _raise_exceptions_for_missing_entries=False)
    return path


def _read(name: str, *parts: str) -> Any:
    """A JSON file of the model's, which is empty if there is none."""
    path = _find(name, *parts)
    try:
        return json.loads(Path(path).read_bytes()) if path else {}
    except ValueError as error:
        raise ExportError(f"{path} is not JSON: {error}") from error


def _poolings(name: str, config: dict[str, Any], has_prompts: bool) -> list[str]:
    flagged = [mode for mode in _POOLINGS if config.get(f"pooling_mode_{_FLAGS.get(mode, mode)}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if not config or not set(modes) <= set(_POOLINGS):
        raise ExportError(f"the pooling of {name} is missing, or is none of {', '.join(_POOLINGS)}")
    if has_prompts and not config.get("include_prompt", True):
        raise ExportError(f"{name} leaves its prompt out of the pooling, which is not supported")
    return modes


def _dense(name: str, folder: str) -> torch.nn.Module:
    config, weights = _read(name, folder, "config.json"), _find(name, folder, "model.safetensors")
    function = config.get("activation_function", "torch.nn.Tanh")
    activation = getattr(torch.nn, function.rpartition(".")[2], None) if function.startswith("torch.nn.") else None
    is_plain = not config.get("use_residual") and config.get("module_input_name") in (None, "sentence_embedding")
    if not weights or not activation or not is_plain:
        raise ExportError(f"{folder} of {name} is not a plain linear layer with weights in model.safetensors")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    torch.nn.ModuleDict({"linear": linear}).load_state_dict(safetensors.torch.load_file(weights))
    return torch.nn.Sequential(linear, activation())


def _encoder(name: str, model: Any, settings: dict[str, Any]) -> _SentenceEncoder:
    modules = [(item["type"].rpartition(".")[2], item["path"]) for item in _read(name, "modules.json")]
    if not modules:
        is_causal = (model.config.architectures or [""])[0].endswith("ForCausalLM")
        pooling = "lasttoken" if is_causal else "mean"
        _log.warning("%s has no modules.json, so it gets sentence-transformers' default: %s pooling", name, pooling)
        return _SentenceEncoder(model, [pooling], [], None)
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise ExportError(
            f"{name} has the modules {', '.join(kinds)}. Export takes Transformer, Pooling, Dense and Normalize"
        )
    has_prompts = any(settings.get("prompts", {}).values())
    poolings = _poolings(name, _read(name, modules[1][1], "config.json"), has_prompts)
    steps = [_dense(name, folder) if kind == "Dense" else _UnitLength() for kind, folder in modules[2:]]
    return _SentenceEncoder(model, poolings, steps, settings.get("truncate_dim"))


def _tokenizer(name: str) -> Any:
    tokenizer, config = load_tokenizer(name), _read(name, "sentence_bert_config.json")
    tokenizer.model_max_length = config.get("max_seq_length") or tokenizer.model_max_length
    if config.get("do_lower_case"):
        backend = tokenizer.backend_tokenizer
        others = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    return tokenizer


def capture_embedder(request: TaskRequest) -> Captured:
    name = request.name
    has_decoder = type(load_config(name)).is_encoder_decoder
    checkpoint = load_checkpoint(name, transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel)
    model, tokenizer = checkpoint.model, _tokenizer(name)
    model.config.use_cache = False
    if hasattr(model, "pooler"):  # its result looks like the embedding, and is not
        model.pooler = None
    settings = _read(name, "config_sentence_transformers.json")
    encoder, tokenization = _encoder(name, model, settings).eval(), describe_tokenizer(request, model, tokenizer)
    methods = {"forward": capture_on_tokens(encoder, tokenizer, tokenization)}
    checkpoint.check_use(methods, model)

    width = methods["forward"].graph.output_node().all_input_nodes[0].meta["val"].shape[1]
    texts = trial_texts(tokenizer, tokenization.longest)
    check_match(
        name,
        "vectors",
        lambda: list(Embedder(EmbeddingModel(tokenization, width, {}, None), run_of(methods))(texts)),
        lambda: [encoder(**tokenizer(text, return_tensors="pt"))["embeddings"][0].numpy() for text in texts],
        BATCH_FIX,
    )
    prompts = {key: prompt or "" for key, prompt in settings.get("prompts", {}).items()}
    return Captured(
        methods, EmbeddingModel(tokenization, width, prompts, settings.get("default_prompt_name")).as_appendix()
    )
