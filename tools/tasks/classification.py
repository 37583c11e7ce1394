"""Exports `text-classification` and `image-classification`."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from vkdelegate.backend.exporter import capture
from vkdelegate.runtime.tasks.classification import ImageClassifier, TextClassifier
from vkdelegate.runtime.tasks.photos import framed
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.task_model import ImageClassModel, TextClassModel
from vkdelegate.tools.checkpoints import load_checkpoint
from vkdelegate.tools.tasks.photos import Normalization, find_framing, load_image_processor, trial_photo
from vkdelegate.tools.tasks.task import Captured, TaskRequest, check_match, labels_of, run_of
from vkdelegate.tools.tasks.texts import BATCH_FIX, capture_on_tokens, describe_tokenizer, load_tokenizer, trial_texts

_SHORTEST_SHIFTED = 3  # the fewest tokens for which torch traces shifting them into a decoder's input


class _Scored(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        config, logits = self.model.config, self.model(**inputs, return_dict=True).logits
        if config.problem_type == "regression":
            return {"scores": logits.clone(), "logits": logits}
        are_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        return {"scores": logits.sigmoid() if are_independent else logits.softmax(1), "logits": logits}


class _ScoredPhoto(torch.nn.Module):
    def __init__(self, model: Any, normalization: Normalization) -> None:
        super().__init__()
        self.scored, self.normalization = _Scored(model), normalization

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.scored(pixel_values=self.normalization(pixels))


def _by_label(ranked: list[dict[str, Any]]) -> list[tuple[str, float]]:
    """Labels with nearly equal scores may change places."""
    return sorted((item["label"], item["score"]) for item in ranked)


def capture_text_classifier(request: TaskRequest) -> Captured:
    checkpoint = load_checkpoint(request.name, transformers.AutoModelForSequenceClassification)
    model, tokenizer = checkpoint.model, load_tokenizer(request.name)
    model.config.use_cache = False
    # Neither kind can find the end of each text in a batch.
    if getattr(model.config, "pad_token_id", None) is None or model.config.is_encoder_decoder:
        request = replace(request, batch=request.batch or 1)
    shortest = _SHORTEST_SHIFTED if model.config.is_encoder_decoder else 1
    tokenization = replace(describe_tokenizer(request, model, tokenizer), shortest=shortest)
    described = TextClassModel(tokenization, labels_of(model.config))
    methods = {"forward": capture_on_tokens(_Scored(model), tokenizer, described.tokenization)}
    checkpoint.check_use(methods, model)

    longest = described.tokenization.longest
    texts: list[Any] = trial_texts(tokenizer, longest)
    if len(tokenizer(texts[0], texts[-1]).input_ids) <= longest:
        texts.append({"text": texts[0], "text_pair": texts[-1]})
    if 0 < len(tokenizer("").input_ids) < shortest:
        texts.append("")
    ours = TextClassifier(described, run_of(methods))
    theirs = transformers.TextClassificationPipeline(model=model, tokenizer=tokenizer, device="cpu")
    check_match(
        request.name,
        "scores",
        lambda: list(map(_by_label, ours(texts, top_k=None))),
        lambda: list(map(_by_label, theirs(texts, top_k=None))),
        BATCH_FIX,
    )
    return Captured(methods, described.as_appendix())


def capture_image_classifier(request: TaskRequest) -> Captured:
    request.refuse_batch()
    if request.length:
        raise ExportError("the model's image processor sets the size of a photo. Leave out --length")
    checkpoint = load_checkpoint(request.name, transformers.AutoModelForImageClassification)
    model, processor = checkpoint.model, load_image_processor(request.name)
    normalization = Normalization(processor)
    described = ImageClassModel(find_framing(request.name, processor, normalization), labels_of(model.config))
    if described.framing.long_side:
        raise ExportError(f"{request.name} takes photos of many shapes, which only object-detection supports")
    photo = trial_photo(300, 400)
    pixels = torch.from_numpy(framed(photo, described.framing))
    methods = {"forward": capture(_ScoredPhoto(model, normalization), (pixels,), None, None)}
    checkpoint.check_use(methods, model)

    # `find_framing` has compared the pixels, so both sides get the same.
    theirs = transformers.ImageClassificationPipeline(model=model, image_processor=processor, device="cpu")
    check_match(
        request.name,
        "scores",
        lambda: _by_label(ImageClassifier(described, run_of(methods))(photo, top_k=None)),
        lambda: _by_label(theirs.postprocess(model(normalization(pixels)), top_k=len(described.labels))),
    )
    return Captured(methods, described.as_appendix())
