"""What surrounds a language model's kernels: the peak memory of its export, and `generate` beside bare runs.

python benchmarks/generation.py [--shape NAME] [--quantize RECIPE] [--tokens COUNT]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from decoders import SHAPES, config_of
from safetensors.torch import save_file

from vkdelegate.runtime import Program, generate, load

PROMPT = list(range(256))
SAMPLERS = {
    "greedy": {},
    "a temperature and top_p": {"temperature": 0.8, "top_p": 0.9},
    "top_k as well": {"temperature": 0.8, "top_p": 0.9, "top_k": 50},
}


def save_checkpoint(shape: str, folder: Path) -> int:
    """Random weights in bfloat16, a file for each, and a tokenizer with a word for each token. It gives their bytes."""
    config, files = config_of(shape), {}
    config.eos_token_id = None
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        mean, files[name] = float(weight.dim() == 1), f"{name}.safetensors"
        save_file({name: torch.empty(weight.shape, dtype=torch.bfloat16).normal_(mean, 0.02)}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    words = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġw{token}": token for token in range(config.vocab_size)}, []))
    words.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return 2 * model.num_parameters()


def peak_bytes_of_export(folder: Path, recipe: str | None) -> int:
    """Resident memory, with the mapped checkpoint, as Linux counts it."""
    options = ["--task", "text-generation", "--precision", "fp16", *(["--quantize", recipe] if recipe else [])]
    command = [sys.executable, "-m", "vkdelegate.tools.cli", "export", folder, "-o", folder / "lm.pte", *options]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


def bare_rate(program: Program, count: int) -> float:
    token, started = np.array([[1]]), time.perf_counter()
    for position in range(len(PROMPT), len(PROMPT) + count):
        program.run(token, np.array([position]))
    return count / (time.perf_counter() - started)


def generation_rate(program: Program, count: int, settings: dict[str, float]) -> float:
    answer = generate(program, PROMPT, max_new_tokens=count + 1, seed=0, **settings)
    next(answer)
    before, started = len(answer.tokens), time.perf_counter()
    "".join(answer)
    return (len(answer.tokens) - before) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama_1b")
    parser.add_argument("--quantize")
    parser.add_argument("--tokens", type=int, default=256, help="how many to time; with 0, only the export is measured")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        size, peak = (
            save_checkpoint(options.shape, Path(scratch)),
            peak_bytes_of_export(Path(scratch), options.quantize),
        )
        print(f"Exporting a checkpoint of {size / 1e9:.2f} GB peaks at {peak / 1e9:.2f} GB", flush=True)
        if not options.tokens:
            return
        with load(Path(scratch, "lm.pte")) as program:
            # Each is timed twice, since the first time also loads plans.
            bare = max(bare_rate(program, options.tokens) for _ in range(2))
            print(f"Bare runs: {bare:.1f} tokens a second, on {program.device_name}")
            for name, settings in SAMPLERS.items():
                rate = max(generation_rate(program, options.tokens, settings) for _ in range(2))
                print(f"generate, {name}: {rate:.1f}, which is {rate / bare:.0%}")


if __name__ == "__main__":
    main()
