"""Embeddings, classification and text to text, against transformers."""

import itertools
import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from task_models import BART, BERT, assert_same, exported, saved, word_tokenizer

from language_support import needs_new_transformers
from support import ROOT, invoke, quick, report
from vkdelegate.backend import ExportError
from vkdelegate.runtime import InputError, generate, pipeline

TEXTS = ["the cat sat on the mat", "", "Hello", "rain, rain? on the 7 cats.", "a b", "the mat", "héllo \U0001f600"]
LONG = "the cat sat " * 20
LONGEST = 24


def bert_config(**options):
    vocabulary = len(word_tokenizer())
    return transformers.BertConfig(
        vocab_size=vocabulary, max_position_embeddings=32, initializer_range=0.3, **BERT, **options
    )


def write_json(path, contents):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(contents))


def embedding_folder(folder, pooling, *more):
    model = transformers.BertModel(bert_config()).eval()
    saved(folder, model, word_tokenizer(do_lower_case=False))
    kinds = ["Transformer", "Pooling", *more]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kind * (kind != kinds[0])} for kind in kinds]
    write_json(folder / "modules.json", modules)
    write_json(folder / "Pooling/config.json", pooling)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": LONGEST, "do_lower_case": True})
    return model


@torch.no_grad()
def test_embeddings_follow_the_sentence_transformers_files(tmp_path, caplog):
    modes = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    model = embedding_folder(tmp_path, {f"pooling_mode_{mode}": True for mode in modes}, "Dense", "Normalize")
    dense = torch.nn.ModuleDict({"linear": torch.nn.Linear(96, 12)})
    write_json(tmp_path / "Dense/config.json", {"in_features": 96, "out_features": 12})
    safetensors.torch.save_file(dense.state_dict(), tmp_path / "Dense/model.safetensors")
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"query": "rain "}})

    def expected(text):
        tokens = word_tokenizer(do_lower_case=False)(
            text.lower(), truncation=True, max_length=LONGEST, return_tensors="pt"
        )
        states = model(**tokens).last_hidden_state[0]
        ranks = torch.arange(1.0, len(states) + 1)
        means = states.mean(0), states.sum(0) / len(states) ** 0.5, ranks @ states / ranks.sum()
        vector = dense["linear"](torch.cat([states[0], states.amax(0), *means, states[-1]])).tanh()
        return (vector / vector.norm()).numpy()

    with pipeline(exported(tmp_path, "sentence-embedding", batch=3)) as embed:
        np.testing.assert_allclose(embed(np.array(TEXTS)), list(map(expected, TEXTS)), atol=1e-5)
        np.testing.assert_allclose(embed("cat", prompt_name="query"), expected("rain cat"), atol=1e-5)
        assert embed([]).shape == (0, 12) and "cut" not in caplog.text
        np.testing.assert_allclose(embed(["a", LONG]), [expected("a"), expected(LONG)], atol=1e-5)
        assert f"A text of 62 tokens is cut to the {LONGEST}" in caplog.text
        for inputs, options, cause in [
            ([None], {}, "takes text, but got NoneType"),
            (b"cat", {}, "takes text, but got bytes"),
            ("cat", {"prompt_name": "other"}, "Its prompts are: query"),
            ("cat", {"top_k": 2}, "no option 'top_k'"),
        ]:
            with pytest.raises(InputError, match=cause):
                embed(inputs, **options)


@pytest.mark.parametrize("kind", quick(["single_label_classification", "reranker", "regression"], "reranker"))
def test_texts_and_pairs_get_the_labels_of_transformers(kind, tmp_path):
    config = bert_config(num_labels=1) if kind == "reranker" else bert_config(num_labels=3, problem_type=kind)
    saved(tmp_path, transformers.BertForSequenceClassification(config), word_tokenizer(model_max_length=LONGEST))
    theirs = transformers.pipeline("text-classification", str(tmp_path), truncation=True)
    pairs = [{"text": "the cat", "text_pair": text} for text in (*TEXTS, LONG)]
    path = exported(tmp_path, "text-classification", batch=4)
    assert_same(report("predict", path, "--query", "the cat", *TEXTS), theirs(pairs[:-1]))
    assert theirs(TEXTS[0])[0]["label"] in invoke("predict", path, TEXTS[0])
    with pipeline(path) as ours:
        for inputs in (TEXTS[0], "", TEXTS, pairs[0], pairs):
            for options in ({}, {"top_k": None}, {"top_k": 2, "function_to_apply": "none"}):
                assert_same(ours(inputs, **options), theirs(inputs, **options))
        for function in ("sigmoid", "softmax"):
            assert_same(ours(TEXTS, function_to_apply=function), theirs(TEXTS, function_to_apply=function))
        assert ours([("the cat", TEXTS[0])]) == ours(pairs[:1])
        with pytest.raises(InputError, match="top_k must be at least 1"):
            ours("cat", top_k=0)


@pytest.mark.long
def test_a_classifier_that_reads_its_decoder_at_the_end_of_the_text(tmp_path):
    tokenizer = word_tokenizer(model_max_length=LONGEST, model_input_names=["input_ids", "attention_mask"])
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 3}
    config = transformers.BartConfig(max_position_embeddings=LONGEST, init_std=0.5, **tokens, **BART)
    saved(tmp_path, transformers.BartForSequenceClassification(config), tokenizer)
    texts = [*TEXTS, {"text": "the cat", "text_pair": "sat"}]
    with pipeline(exported(tmp_path, "text-classification")) as ours:
        assert_same(ours(texts), transformers.pipeline("text-classification", str(tmp_path))(texts))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(word_tokenizer()), eos_token_id=3, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    for name, weight in model.named_parameters():
        if "Attention" in name:
            weight.data.normal_(0, 0.5)
    model.generation_config.update(repetition_penalty=1.5, bad_words_ids=[[0]], max_length=20)
    return model


def bart():
    config = transformers.BartConfig(
        vocab_size=len(word_tokenizer()), max_position_embeddings=LONGEST, init_std=0.5, **BART
    )
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.update(forced_bos_token_id=7, no_repeat_ngram_size=2, min_length=6, max_length=20)
    return model


@pytest.mark.parametrize("make", [pytest.param(t5, marks=needs_new_transformers), bart])
def test_text_to_text_is_the_greedy_text_of_transformers(make, tmp_path):
    model, tokenizer = make().eval(), word_tokenizer(model_max_length=LONGEST, clean_up_tokenization_spaces=True)
    path = exported(saved(tmp_path, model, tokenizer), "text2text-generation")

    def expected(text, **options):
        (tokens,) = model.generate(tokenizer(text, truncation=True, return_tensors="pt").input_ids, **options)
        return {"generated_text": tokenizer.decode(tokens, skip_special_tokens=True)}

    texts = [LONG, *TEXTS[:4]]  # shorter ones must not see what is left of the longer
    with pipeline(path) as ours:
        answers = ours(texts)
        assert answers == list(map(expected, texts))
        assert len({answer["generated_text"] for answer in answers}) > 2
        assert ours(TEXTS[0], generate_kwargs={"max_new_tokens": 4}) == [expected(TEXTS[0], max_new_tokens=4)]
        streams = [generate(ours.program, text, max_new_tokens=19) for text in texts[:2]]
        in_turns = itertools.zip_longest(*streams, fillvalue="")  # each displaces the other's cache
        assert [{"generated_text": "".join(pieces)} for pieces in zip(*in_turns)] == answers[:2]
        with pytest.raises(InputError, match="num_beams"):
            ours("cat", num_beams=4)


def test_what_cannot_match_is_refused(tmp_path):
    embedding_folder(tmp_path / "lstm", {"pooling_mode": "mean"}, "LSTM")
    with pytest.raises(ExportError, match="Transformer, Pooling, LSTM"):
        exported(tmp_path / "lstm", "sentence-embedding")
    with pytest.raises(ExportError, match=r"lacks weights .* classifier"):
        exported(tmp_path / "lstm", "text-classification")
    with pytest.raises(ExportError, match="not an encoder-decoder"):
        exported(tmp_path / "lstm", "text2text-generation")
    with pytest.raises(ExportError, match="--length from 5 to 32"):
        exported(tmp_path / "lstm", "text-classification", length=33)

    model = bart()
    with pytest.raises(ExportError, match="has no tokenizer"):
        exported(saved(tmp_path / "bart", model), "text2text-generation")
    model.generation_config.encoder_no_repeat_ngram_size = 3
    with pytest.raises(ExportError, match="encoder_no_repeat_ngram_size"):
        exported(saved(tmp_path / "bart", model, word_tokenizer()), "text2text-generation")


def test_a_model_that_padding_changes_is_refused_in_batches(tmp_path):
    config = transformers.NystromformerConfig(vocab_size=len(word_tokenizer()), initializer_range=0.5, **BERT)
    saved(tmp_path, transformers.NystromformerModel(config), word_tokenizer())
    with pytest.raises(ExportError, match=r"would differ .* --batch 1"):
        exported(tmp_path, "sentence-embedding")


def test_an_old_transformers_is_named_in_a_refusal(tmp_path, monkeypatch):
    saved(tmp_path, bart())
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.3.0")
    with pytest.raises(ExportError, match=r"(?s)has no tokenizer.*Upgrading transformers to 5"):
        exported(tmp_path, "text2text-generation")


def test_a_file_without_a_task_says_how_to_get_one():
    with pytest.raises(InputError, match="Export it with --task"):
        pipeline(ROOT / "tests/serialization/graph_v1.pte")
