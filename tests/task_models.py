"""Small random models, saved as the hub has them, and their export as whole tasks."""

import string

import pytest
import transformers
from torch.utils._pytree import tree_flatten

from vkdelegate.backend.settings import Settings
from vkdelegate.tools.exporting import Request, export_source

WORDS = ["the", "cat", "sat", "on", "mat", "hello", "rain", *string.ascii_lowercase, *".,?'7"]
BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
BART = {
    "d_model": 16,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
}


def word_tokenizer(**options):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *(f"##{x}" for x in string.ascii_lowercase)]
    return transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}, **options)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def exported(folder, task, *, batch=None, length=None, precision="fp32"):
    """Without stored plans, which would take most of the time."""
    path, settings = folder / "model.pte", Settings(precision, stores_plans=False)
    export_source(Request(str(folder), task, batch, length, None), path, settings, lambda *_: None)
    return path


def assert_same(ours, theirs, tolerance=1e-4):
    (values, structure), (expected, expected_structure) = tree_flatten(ours), tree_flatten(theirs)
    assert structure == expected_structure
    assert values == pytest.approx(expected, abs=tolerance)
