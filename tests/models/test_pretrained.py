"""Pretrained models on real sentences, a real photo and real speech, run by an installation without torch."""

import json
import os
import re
import subprocess
import sys
import wave

import numpy as np
import pytest
import task_models
import torch
import transformers
from sklearn.datasets import load_sample_image

from support import ROOT, command, relative_error

SPEECH = "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0870.wav"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TIMES_HALFS_ERROR = {"fp16": 2, "fp16-fast": 5}


def sentences(name):
    texts = ["The cat sat.", "Vulkan runs on almost every graphics processor made in the last ten years.", "Hello"]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))
    assert not inputs["attention_mask"].all()
    return transformers.AutoModel.from_pretrained(name), inputs


def photo(name):
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(load_sample_image("china.jpg"), return_tensors="pt")
    return transformers.AutoModelForImageClassification.from_pretrained(name), dict(inputs)


def speech(name):
    with wave.open(SPEECH) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(samples, sampling_rate=16000, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name).encoder, dict(inputs)


MODELS = {
    MINILM: sentences,
    "microsoft/resnet-50": photo,
    "google/vit-base-patch16-224": photo,
    "openai/whisper-tiny": speech,
}


def install(folder, requirement):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", "--no-compile", requirement], check=True, cwd=folder)
    assert subprocess.run([folder / "bin/python", "-c", "import torch"], capture_output=True).returncode != 0
    return folder / "bin/vkdelegate"


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """The working tree's files, committed in a repository of their own."""
    folder = tmp_path_factory.mktemp("checkout")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", f"--git-dir={folder}/.git"]
    subprocess.run(["git", "init", "-q", folder], check=True)
    names = subprocess.run(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, capture_output=True).stdout
    subprocess.run([*git, "update-index", "--add", "--remove", "-z", "--stdin"], input=names, cwd=ROOT, check=True)
    subprocess.run([*git, "commit", "-qm", "Snapshot"], cwd=ROOT, check=True)
    subprocess.run(["git", "checkout", "-q", "."], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def from_wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, checkout], check=True, capture_output=True)
    return install(folder / "env", next(folder.glob("*.whl")))


def distance_from_eager(installed, name, precision, folder, *run_options, env=None):
    """Our distance from eager in single precision, and that of PyTorch's own half run."""
    model, inputs = MODELS[name](name)
    options = ["--precision", precision, "--json", *(["--batch", 4] if name == MINILM else [])]
    exported = command("export", name, "-o", folder / "model.pte", *options)
    assert exported.returncode == 0, exported.stderr
    report = json.loads(exported.stdout)
    (method,) = report["methods"]
    assert len(method["partitions"]) == 1 and not method["cpu_operators"]
    stored = sum(tensor.numel() for tensor in model.state_dict().values()) * (4 if precision == "fp32" else 2)
    assert report["file_bytes"] < 1.03 * stored

    np.savez(folder / "in.npz", **{key: tensor.numpy() for key, tensor in inputs.items()})
    ran = subprocess.run(
        [installed, "run", "model.pte", "in.npz", "-o", "out.npz", *run_options],
        cwd=folder,
        capture_output=True,
        text=True,
        env=env,
    )
    remarks = [line for line in ran.stderr.splitlines() if not re.search(r"software|stored plan|\.\.\.$", line)]
    assert ran.returncode == 0 and not remarks, ran.stderr
    with torch.no_grad():
        expected = model(**inputs)[0]
        error = relative_error(np.load(folder / "out.npz")["output_0"], expected)
        if precision == "fp32":
            return error, None
        halves = {key: tensor.half() if tensor.is_floating_point() else tensor for key, tensor in inputs.items()}
        return error, relative_error(model.half()(**halves)[0], expected)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "fp16", "fp16-fast"])
@pytest.mark.parametrize("name", MODELS)
def test_matches_eager_from_a_wheel(name, precision, from_wheel, tmp_path):
    error, half_error = distance_from_eager(from_wheel, name, precision, tmp_path)
    print(f"{name} {precision}: {error:.2e}; PyTorch in half: {half_error}")
    assert error <= (1e-4 if precision == "fp32" else TIMES_HALFS_ERROR[precision] * half_error)


@pytest.mark.long
@pytest.mark.parametrize("name", [MINILM, "microsoft/resnet-50"])
def test_with_texture_storage(name, from_wheel, tmp_path):
    error, _ = distance_from_eager(from_wheel, name, "fp32", tmp_path, "--storage", "texture")
    print(f"{name} in textures: {error:.2e}")
    assert error <= 1e-4


@pytest.mark.long
@pytest.mark.parametrize("name", [MINILM, "microsoft/resnet-50"])
def test_on_a_minimum_device_with_no_compiler_and_no_cache(name, from_wheel, tmp_path):
    bare = os.environ | dict.fromkeys(
        ("PATH", "VULKAN_SDK", "ANDROID_NDK", "VKDELEGATE_CACHE"), str(tmp_path / "empty")
    )
    error, _ = distance_from_eager(from_wheel, name, "fp32", tmp_path, "--profile", "minimum", env=bare)
    print(f"{name} from its stored plan: {error:.2e}")
    assert error <= 1e-4


@pytest.mark.tooling
def test_the_wheel_holds_all_that_a_run_needs(from_wheel, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((1, 2), np.float32))
    model = ROOT / "tests/serialization/graph_v1.pte"
    subprocess.run([from_wheel, "run", model, "x.npy", "-o", "out.npz"], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "out.npz")["output_0"].tolist() == [13, 17]


@pytest.mark.tooling
def test_the_wheel_runs_a_whole_task_with_only_its_extra(from_wheel, tmp_path):
    tokenizer, texts = task_models.word_tokenizer(model_max_length=8), ["the cat", "", "rain " * 20]
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.3, **task_models.BERT)
    task_models.saved(tmp_path, transformers.BertForSequenceClassification(config), tokenizer)
    predict = [from_wheel, "predict", task_models.exported(tmp_path, "text-classification"), "-", "--json"]
    options = {"input": "\ufeff" + "\r\n".join(texts), "capture_output": True, "encoding": "utf-8"}
    assert "pip install tokenizers" in subprocess.run(predict, **options).stderr

    subprocess.run([from_wheel.with_name("pip"), "install", "-q", "--no-compile", "tokenizers"], check=True)
    ran = subprocess.run(predict, **options)
    assert ran.returncode == 0 and "cut to the 8" in ran.stderr, ran.stderr
    expected = transformers.pipeline("text-classification", str(tmp_path))(texts, truncation=True)
    task_models.assert_same(json.loads(ran.stdout), expected)


@pytest.mark.long
def test_matches_eager_from_a_git_url(checkout, tmp_path):
    installed = install(tmp_path / "env", f"git+{checkout.as_uri()}")
    assert distance_from_eager(installed, MINILM, "fp32", tmp_path)[0] <= 1e-4
