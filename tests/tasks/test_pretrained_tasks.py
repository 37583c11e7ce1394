"""Pretrained models on real speech, photos and sentences, against transformers."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from task_models import assert_same

from support import invoke
from vkdelegate.runtime import pipeline

pytestmark = pytest.mark.long

RECORDINGS = sorted(Path("/usr/share/pocketsphinx/test/data").glob("*/*.wav"))  # Debian's pocketsphinx-testdata
STORY = (
    "The tower is 324 metres tall, about the same height as an 81-storey building, and the tallest structure in Paris. "
    "During its construction it surpassed the Washington Monument, and it held the record for 41 years. "
)
TEXTS = ["I loved it.", "", "Ça ne marche pas 😞", STORY]
SLOW_DEVICE_SECONDS = 3600


@pytest.fixture
def opened(tmp_path):
    def export_and_open(name, task, *options):
        invoke("export", name, "--task", task, "-o", tmp_path / "model.pte", *options)
        return pipeline(tmp_path / "model.pte", timeout=SLOW_DEVICE_SECONDS)

    yield export_and_open
    (tmp_path / "model.pte").unlink(missing_ok=True)


def photos():
    return [Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")]


def speech():
    return [soundfile.read(path, dtype="float32")[0] for path in RECORDINGS]


def test_whisper(opened):
    name, task = "openai/whisper-tiny", "automatic-speech-recognition"
    theirs, long = transformers.pipeline(task, name, num_beams=1), np.concatenate(speech())
    assert len(long) > 30 * 16_000
    with opened(name, task) as ours:
        assert ours(RECORDINGS[6], return_language=True) == theirs(speech()[6], return_language=True)
        assert ours(long, return_timestamps=True) == theirs(long, return_timestamps=True)


def test_wav2vec2(opened):
    name, task = "facebook/wav2vec2-base-960h", "automatic-speech-recognition"
    expected = transformers.pipeline(task, name)(speech()[6], return_timestamps="word")
    with opened(name, task) as ours:
        assert_same(ours(RECORDINGS[6], return_timestamps="word"), expected)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/bart-large-cnn"])
def test_text_to_text(name, opened):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(name), f"summarize: {STORY}"
    (tokens,) = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).generate(
        **tokenizer(text, return_tensors="pt"), num_beams=1, max_new_tokens=24
    )
    with opened(name, "text2text-generation") as ours:
        assert ours(text, max_new_tokens=24) == [{"generated_text": tokenizer.decode(tokens, skip_special_tokens=True)}]


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
@torch.no_grad()
def test_embeddings(name, opened):
    name = f"sentence-transformers/{name}"
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    means = torch.cat([model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in TEXTS])
    with opened(name, "sentence-embedding") as ours:
        np.testing.assert_allclose(ours(TEXTS), torch.nn.functional.normalize(means), atol=1e-5)


@pytest.mark.parametrize(
    "name", ["distilbert/distilbert-base-uncased-finetuned-sst-2-english", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
def test_text_classification(name, opened):
    inputs = [*TEXTS[:3], {"text": "How tall is the tower?", "text_pair": STORY}]
    with opened(name, "text-classification") as ours:
        assert_same(ours(inputs, top_k=None), transformers.pipeline("text-classification", name)(inputs, top_k=None))


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k"])
def test_image_classification(name, opened):
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    with opened(name, "image-classification") as ours:
        assert_same(
            ours(photos()), transformers.pipeline("image-classification", name, image_processor=processor)(photos())
        )


def test_detr(opened):
    name, size = "facebook/detr-resnet-50", {"shortest_edge": 240, "longest_edge": 399}
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", size=size)
    expected = transformers.pipeline("object-detection", name, image_processor=processor)(photos(), threshold=0.1)
    assert any(expected)
    with opened(name, "object-detection", "--length", 240) as ours:
        assert_same(ours(photos(), threshold=0.1), expected)
