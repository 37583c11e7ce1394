"""Times llama.cpp's Vulkan backend on a decoder's shape. It needs `llama-bench`, `llama-quantize` and `gguf`."""

import importlib.util
import json
import math
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

KINDS = {"": "F16", "int8": "Q8_0", "int4": "Q4_0"}  # by our recipe
_REPETITIONS = 5  # of which the first compiles shaders, so the median counts
_DECODED_TOKENS = 32
_NO_MATRIX_UNITS = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


def is_installed() -> bool:
    return all((shutil.which("llama-bench"), shutil.which("llama-quantize"), importlib.util.find_spec("gguf")))


def write_model(config: Any, recipe: str, path: Path) -> None:
    """Random weights in the shape of a transformers LlamaConfig, with the embedding as its output layer."""
    import gguf

    half = path.with_suffix(".half")
    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    shared = width // heads * config.num_key_value_heads
    writer = gguf.GGUFWriter(half, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    pattern = np.random.default_rng(0).normal(0, config.initializer_range, 1 << 20).astype(np.float16)
    attention = {"q": (width, width), "k": (shared, width), "v": (shared, width), "output": (width, width)}
    feed_forward = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    writer.add_tensor("token_embd.weight", np.resize(pattern, (config.vocab_size, width)))
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for block, matrices in (("attn", attention), ("ffn", feed_forward)):
        weights = {name: np.resize(pattern, shape) for name, shape in matrices.items()}
        for name, weight in (weights | {"norm": np.ones(width, np.float32)}).items():
            for layer in range(config.num_hidden_layers):
                writer.add_tensor(f"blk.{layer}.{block}_{name}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if recipe:
        subprocess.run(["llama-quantize", "--pure", half, path, KINDS[recipe]], check=True, capture_output=True)
        half.unlink()
    else:
        half.rename(path)


def milliseconds(
    path: Path, counts: Sequence[int], positions: Sequence[int], has_matrix_units: bool
) -> dict[tuple[int, int], float]:
    """For one run of each count of tokens at each position. Its first tests may be slow, so those are repeated."""

    def listed(numbers: Iterable[int]) -> str:
        return ",".join(map(str, numbers))

    prompts = listed(count for count in counts if count > 1)
    command = ["llama-bench", "-m", path, "-fa", "1", "-o", "json", "-r", str(_REPETITIONS)]
    command += ["-p", prompts, "-n", str(_DECODED_TOKENS), "-d", listed([*positions, positions[0]])]
    environment = os.environ | ({} if has_matrix_units else _NO_MATRIX_UNITS)
    tests = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    if not all(test["gpu_info"] for test in tests):
        raise RuntimeError("llama.cpp found no GPU, and ran on the CPU")
    best: dict[tuple[int, int], float] = {}
    for test in tests:
        cell, time = (test["n_prompt"] or 1, test["n_depth"]), statistics.median(test["samples_ns"]) / 1e6
        best[cell] = min(best.get(cell, math.inf), time / (test["n_gen"] or 1))
    return best
