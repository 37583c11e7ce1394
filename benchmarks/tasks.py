"""Times whole tasks in fp16, from host to host, beside transformers on CUDA where there is one.

python benchmarks/tasks.py [speech] [embedding]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from measuring import relative_error

from vkdelegate.runtime import Pipeline, pipeline

RATE, SECONDS, TOKENS = 16_000, 30, 100
SENTENCES, LONGEST_SENTENCE = 1000, 256
TORCH_BATCHES = (32, 128, 512)  # the first is sentence-transformers' default
WORDS = "the a tower rain kitchen quickly measured graphics yesterday unbelievable river of and in was".split()  # noqa: SIM905
MOST_ERROR = 0.01

Row = tuple[str, float, str]  # the runtime, its milliseconds, and how right it is


def timed(run: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """The median, after a first run that records commands or picks kernels."""
    result, times = run(), []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3, result


def exported(source: str | Path, task: str, folder: Path) -> Pipeline:
    options = ["--task", task, "--precision", "fp16", "-o", folder / "model.pte"]
    command = [sys.executable, "-m", "vkdelegate.tools.cli", "export", source, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return pipeline(folder / "model.pte")


@torch.no_grad()
def speech(options: argparse.Namespace, folder: Path) -> Iterator[Row]:
    """The model may neither stop nor write a timestamp, so each run detects the language and makes as many tokens."""
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(options.whisper)
    processor, settings = transformers.AutoProcessor.from_pretrained(options.whisper), model.generation_config
    times = range(settings.no_timestamps_token_id, model.config.vocab_size)
    settings.update(min_new_tokens=TOKENS, max_new_tokens=TOKENS, suppress_tokens=[*settings.suppress_tokens, *times])
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    samples = np.random.default_rng(0).normal(0, 0.1, RATE * SECONDS).astype(np.float32)

    def theirs() -> str:
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", device=model.device.type).input_features
        (tokens,) = model.generate(features.to(model.device, model.dtype))
        assert len(tokens) == TOKENS
        return processor.decode(tokens, skip_special_tokens=True)

    def row(name: str, run: Callable[[], str]) -> Row:
        milliseconds, text = timed(run, options.repeats)
        return name, milliseconds, "the text of fp32" if text == expected else "another text than fp32's"

    expected = theirs()
    with exported(folder, "automatic-speech-recognition", folder) as ours:
        yield row(f"vkdelegate on {ours.program.device_name}", lambda: ours(samples)["text"])
    if torch.cuda.is_available():
        model.half().cuda()
        yield row(f"transformers on {torch.cuda.get_device_name()}", theirs)


@torch.no_grad()
def embedding(options: argparse.Namespace, folder: Path) -> Iterator[Row]:
    """Both sides tokenize, and sort by length, within their time."""
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS, 1 + int(n))) for n in generator.lognormal(2.8, 0.7, options.sentences)]
    model = transformers.AutoModel.from_pretrained(options.embedder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.embedder, model_max_length=LONGEST_SENTENCE)

    def theirs(batch: int) -> np.ndarray:
        order, vectors = np.argsort(list(map(len, texts))), []
        for start in range(0, len(texts), batch):
            chosen = [texts[number] for number in order[start : start + batch]]
            tokens = tokenizer(chosen, padding=True, truncation=True, return_tensors="pt").to(model.device)
            sums = (model(**tokens).last_hidden_state.float() * tokens.attention_mask[..., None]).sum(1)
            vectors.append(torch.nn.functional.normalize(sums))
        return torch.cat(vectors).cpu().numpy()[np.argsort(order)]

    def row(name: str, run: Callable[[], np.ndarray]) -> Row:
        milliseconds, vectors = timed(run, options.repeats)
        error = relative_error(vectors, expected)
        return name, milliseconds if error < MOST_ERROR else np.nan, f"{error:.1e} from fp32"

    expected = theirs(TORCH_BATCHES[0])
    with exported(options.embedder, "sentence-embedding", folder) as ours:
        yield row(f"vkdelegate on {ours.program.device_name}", lambda: ours(texts))
    if torch.cuda.is_available():
        model.half().cuda()
        for batch in TORCH_BATCHES:
            yield row(f"PyTorch on {torch.cuda.get_device_name()}, {batch} at once", lambda n=batch: theirs(n))


def main() -> None:
    cases = {"speech": speech, "embedding": embedding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--whisper", default="openai/whisper-tiny", help="a name or a folder")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--sentences", type=int, default=SENTENCES)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            for name, milliseconds, verdict in cases[case](options, Path(folder)):
                print(f"{case}, {name}: {milliseconds:.1f} ms, {verdict}", flush=True)


if __name__ == "__main__":
    main()
