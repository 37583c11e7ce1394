"""A checkpoint's weights are all exported, or the user is told."""

import pytest
import transformers

from vkdelegate.backend import ExportError
from vkdelegate.tools.language_models import capture_language_model
from vkdelegate.tools.pretrained import _architecture, capture_pretrained

SMALL = {"vocab_size": 30, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def saved_as(architecture, model, folder):
    model.save_pretrained(folder)
    model.config.architectures = [architecture]
    model.config.save_pretrained(folder)
    return str(folder)


def test_missing_weights_are_refused(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    with pytest.raises(ExportError, match=r"would be random: classifier\.bias, classifier\.weight"):
        capture_pretrained(saved_as("BertForSequenceClassification", model, tmp_path), 1, 8)


def test_unused_weights_are_named(tmp_path, caplog):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL))
    capture_pretrained(saved_as("BertForSequenceClassification", model, tmp_path), 1, 8)
    assert "does not use" not in caplog.text
    capture_pretrained(saved_as("BertModel", model, tmp_path), 1, 8)
    assert f"does not use these weights of {tmp_path}: classifier.bias, classifier.weight" in caplog.text


@pytest.mark.parametrize("labels,kind", [(1000, "AutoModelForImageClassification"), (0, "AutoModel")])
def test_a_timm_checkpoint_keeps_its_classifier(labels, kind):
    assert _architecture(transformers.TimmWrapperConfig(num_labels=labels)).__name__ == kind


def test_the_decoder_of_a_speech_model_is_no_language_model(tmp_path):
    transformers.WhisperConfig().save_pretrained(tmp_path)
    with pytest.raises(ExportError, match="has an encoder"):
        capture_language_model(str(tmp_path), None, "fp32")
