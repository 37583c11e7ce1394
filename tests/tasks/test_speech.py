"""Speech recognition against transformers, and recordings as people have them."""

import io
import json
import string
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
import transformers
from task_models import BART, BERT, assert_same, exported, saved

from vkdelegate.runtime import InputError, pipeline
from vkdelegate.runtime.tasks.sounds import Sound
from vkdelegate.runtime.tasks.windowed_speech import Windows
from vkdelegate.serialization.task_model import Spectrogram

TASK = "automatic-speech-recognition"
RATE = 16_000
TICKS = 50  # in a window of one second


def melody(seconds, rate=RATE):
    """The same sound at any rate: a tone that glides and swells."""
    time = np.arange(int(seconds * rate)) / rate
    return (np.sin(5000 * time + 500 * np.sin(5 * time)) * 0.4 * np.sin(2 * time) ** 2).astype(np.float32)


def encoded(samples, rate, kind, subtype=None):
    soundfile.write(stream := io.BytesIO(), samples, rate, subtype, format=kind)
    return stream.getvalue()


def whisper():
    names = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "notimestamps"]
    special, times = [f"<|{name}|>" for name in names], [f"<|{tick / 50:.2f}|>" for tick in range(TICKS + 1)]
    tokenizer = transformers.WhisperTokenizer({x: n for n, x in enumerate([*string.ascii_letters, special[0]])}, [])
    tokenizer.add_special_tokens({"extra_special_tokens": special[1:]})
    tokenizer.add_tokens(times)
    end, start, english, german, translate, transcribe, _, no_times = tokenizer.convert_tokens_to_ids(special)
    tokens = {"eos_token_id": end, "pad_token_id": end, "bos_token_id": end, "decoder_start_token_id": start}
    sizes = {"vocab_size": len(tokenizer), "num_mel_bins": 8, "max_source_positions": TICKS, "max_target_positions": 24}
    config = transformers.WhisperConfig(init_std=0.7, begin_suppress_tokens=None, **sizes, **tokens, **BART)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"translate": translate, "transcribe": transcribe},
        is_multilingual=True,
        no_timestamps_token_id=no_times,
        max_initial_timestamp_index=5,
        suppress_tokens=[1, *range(start, no_times)],
        begin_suppress_tokens=[2, end],
        max_length=24,
        **tokens,
    )
    return model, tokenizer, transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)


def test_windows_give_the_text_and_times_of_transformers(tmp_path):
    model, tokenizer, extractor = whisper()
    path, seen = exported(saved(tmp_path, model, tokenizer, extractor), TASK), []

    def expected(sound, **options):
        whole = {"truncation": False, "padding": "longest"} if len(sound) > RATE else {}
        features = extractor(sound, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        (segments,) = model.generate(features, return_segments=True, **options)["segments"]
        texts = [
            tokenizer.decode([x for x in segment["tokens"].tolist() if x < tokenizer.eos_token_id])
            for segment in segments
        ]
        return texts, [float(segment["start"]) for segment in segments]

    with pipeline(path, progress=lambda *report: seen.append(report)) as ours:
        for seconds in (0.6, 3.3):
            for options in ({}, {"language": "german"}, {"language": "en", "task": "translate"}):
                texts, starts = expected(melody(seconds), return_timestamps=True, **options)
                result = ours(melody(seconds), return_timestamps=True, generate_kwargs=options)
                assert [chunk["text"] for chunk in result["chunks"]] == texts and result["text"] == "".join(texts)
                assert [chunk["timestamp"][0] for chunk in result["chunks"]] == pytest.approx(starts)
        assert len(texts) > 3 and len({done for stage, done, _ in seen if stage == "Transcribing"}) > 3
        assert ours([melody(3.3)], **options) == [{"text": result["text"]}]
        assert ours(melody(0.6), max_new_tokens=2) == {"text": "".join(expected(melody(0.6), max_new_tokens=2)[0])}

        features = extractor(melody(0.6), sampling_rate=RATE, return_tensors="pt").input_features
        language = {"<|en|>": "english", "<|de|>": "german"}[tokenizer.decode(model.detect_language(features))]
        assert ours(melody(0.6), return_language=True)["chunks"][0]["language"] == language
        with pytest.raises(InputError, match="no language 'klingon'"):
            ours(melody(0.6), language="klingon")
        with pytest.raises(InputError, match="times phrases"):
            ours(melody(0.6), return_timestamps="word")


@pytest.mark.long
@torch.no_grad()
def test_in_half_the_spectrogram_stays_single(tmp_path):
    model, tokenizer, extractor = whisper()
    window = Windows(Sound(melody(0.6), RATE), Spectrogram(RATE, 160, 200, 2 * TICKS)).at(0)
    features = extractor(melody(0.6), sampling_rate=RATE, return_tensors="np").input_features
    with pipeline(exported(saved(tmp_path, model, tokenizer, extractor), TASK, precision="fp16")) as ours:
        assert ours.program.run(*window, method="peak")[0] == pytest.approx(4 * features.max() - 4, abs=1e-5)
        assert ours(melody(0.6), return_timestamps=True)["chunks"]


@torch.no_grad()
def test_ctc_gives_the_text_and_times_of_transformers(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(["<pad>", "|", "<unk>", *"ABC"])}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json", bos_token=None, eos_token=None)
    convolutions = {"conv_dim": [8, 8], "conv_stride": [5, 8], "conv_kernel": [10, 9]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=6, initializer_range=0.5, **convolutions, **positions, **BERT)
    saved(tmp_path, transformers.Wav2Vec2ForCTC(config), tokenizer, transformers.Wav2Vec2FeatureExtractor())
    theirs = transformers.pipeline(TASK, str(tmp_path))
    with pipeline(exported(tmp_path, TASK, length=4800)) as ours:
        for times in (None, "word", "char"):
            assert_same(ours(melody(0.21), return_timestamps=times), theirs(melody(0.21), return_timestamps=times))
        result = ours(encoded(melody(1.01), RATE, "WAV", "FLOAT"), return_timestamps="word")
        assert_same(result, theirs(melody(1.01), return_timestamps="word", chunk_length_s=0.3))
        assert len(result["chunks"]) > 3
        assert isinstance(ours(np.zeros(1))["text"], str)


def heard(source):
    return np.concatenate(list(Sound(source, RATE).blocks()))


@pytest.mark.parametrize("rate", [8_000, 16_000, 22_050, 44_100, 48_000])
def test_recordings_as_people_have_them_give_the_samples_of_a_clean_one(rate):
    mono = melody(2 * np.pi, rate)
    stereo = np.stack([mono * 1.5, mono * 0.5], 1)
    for source in [
        encoded(stereo, rate, "WAV", "PCM_24"),
        encoded(mono, rate, "FLAC"),
        {"array": stereo.T, "sampling_rate": rate},
        {"raw": (stereo * 32768).astype(np.int16), "sampling_rate": rate},
    ]:
        samples, clean = heard(source), melody(2 * np.pi)
        assert abs(len(samples) - len(clean)) <= 1
        np.testing.assert_allclose(samples[: len(clean) - 1], clean[:-1], atol=1e-4)
    lossy = encoded(stereo, rate, "MP3")  # its blocks must join as if it were decoded whole
    whole = soundfile.read(io.BytesIO(lossy))[0]
    np.testing.assert_allclose(heard(lossy), heard({"raw": whole, "sampling_rate": rate}), atol=1e-5)


def test_other_inputs_get_an_error_that_names_the_cause(tmp_path):
    for source, cause in [
        (tmp_path / "none.wav", "No such file"),
        (tmp_path, "regular file"),
        (b"some text", "Give a whole WAV, FLAC, MP3 or Ogg"),
        (encoded(melody(9), RATE, "FLAC")[:9000], "Give a whole WAV"),
        (encoded(np.zeros(0), RATE, "WAV"), "no samples"),
        (np.array([0, np.nan]), "NaN"),
        (np.zeros((80, 3000)), "up to 8 channels"),
        ({"raw": melody(1)}, "sampling_rate"),
        ({"raw": melody(1), "sampling_rate": 0}, "rate of 0"),
        (0.5, "but got float"),
    ]:
        with pytest.raises(InputError, match=cause):
            heard(source)


def test_a_long_recording_takes_no_more_memory_than_a_short_one(tmp_path):
    def peak_bytes(minutes):
        soundfile.write(tmp_path / "sound.wav", np.zeros(minutes * 60 * 8000, np.int16), 8000)
        tracemalloc.start()
        windows = Windows(Sound(tmp_path / "sound.wav", RATE), Spectrogram(RATE, 160, 200, 3000))
        assert sum(int(windows.at(frame)[1][0]) for frame in range(0, windows.frames, 3000)) == minutes * 6000
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(60) < 1.2 * peak_bytes(1)
