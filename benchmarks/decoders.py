"""Times language models beside llama.cpp and PyTorch's CUDA graphs, where those are installed, and checks the logits.

python benchmarks/decoders.py [CASE ...]
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np
import torch
import transformers
from measuring import SPAWN, measure
from rich.console import Console
from rich.table import Table
from runners import CudaGraph, target_without_matrix_units

from vkdelegate.backend.decoder import capture_decoder
from vkdelegate.backend.exporter import write_program
from vkdelegate.backend.quantizer import quantize_program
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import load
from vkdelegate.runtime.vulkan.adapter import pick_adapter

CONTEXT = 8192
COUNTS, POSITIONS = (1, 4, 16, 512), (256, 4096)
CELLS = tuple((count, position) for position in POSITIONS for count in COUNTS)
SHAPES = {
    "smollm2_135m": (49152, 576, 1536, 30, 9, 3),
    "llama_1b": (128256, 2048, 8192, 16, 32, 8),
    "llama_3b": (128256, 3072, 8192, 28, 24, 8),
}
CASES = ("smollm2_135m", "llama_1b", "llama_1b:int8", "llama_1b:int4")
MOST_ERROR = 0.02  # of logits that get a time

Row = dict[str, dict[str, float]]  # by the name of a cell


def cell_name(count: int, position: int) -> str:
    return f"{count} at {position}"


def config_of(shape: str, **changes: int) -> transformers.LlamaConfig:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    sizes = dict(zip(names.split(), SHAPES[shape])) | changes
    return transformers.LlamaConfig(**sizes, max_position_embeddings=CONTEXT, tie_word_embeddings=True)


def build(shape: str, **changes: int) -> torch.nn.Module:
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config_of(shape, **changes)).eval()


def tokens_at(count: int, position: int) -> torch.Tensor:
    return torch.arange(position, position + count)[None] * 7 % min(vocabulary for vocabulary, *_ in SHAPES.values())


def steps() -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each cell's name and inputs, after a prompt up to the first position. The rest of the past stays zero."""
    for count, position in ((POSITIONS[0], 0), *CELLS):
        yield cell_name(count, position), tokens_at(count, position), torch.tensor([position])


def prepare(case: str, folder: Path) -> None:
    """Write the case's files, and the logits of PyTorch's run of the same program in single."""
    shape, _, recipe = case.partition(":")
    exported = capture_decoder(build(shape), CONTEXT, max(COUNTS), "fp16")
    if recipe:
        quantize_program(exported, recipe)
    module = exported.module()  # before writing uses the program up
    partitioner = VulkanPartitioner(precision="fp16", targets=None, typical_shapes=[(1, 1)])
    write_program(exported, folder / f"{case}.pte", partitioner)
    with torch.no_grad():
        np.savez(folder / f"{case}.npz", **{name: module(*inputs) for name, *inputs in steps()})


def prepare_llama_cpp(case: str, folder: Path) -> None:
    shape, _, recipe = case.partition(":")
    llama_cpp.write_model(config_of(shape), recipe, folder / f"{case}.gguf")


def time_ours(case: str, folder: Path, seconds: float, has_matrix_units: bool) -> Row:
    def logits(*inputs: np.ndarray) -> np.ndarray:
        return program.run(*inputs)[0]

    expected = np.load(folder / f"{case}.npz")
    profile = None if has_matrix_units else target_without_matrix_units(folder)
    with load(folder / f"{case}.pte", profile=profile) as program:
        runs = {name: partial(logits, tokens.numpy(), start.numpy()) for name, tokens, start in steps()}
        return {name: measure(run, expected[name], seconds) for name, run in runs.items()}


def time_llama_cpp(case: str, folder: Path, has_matrix_units: bool) -> Row:
    """It has weights of its own, so its logits are not checked."""
    times = llama_cpp.milliseconds(folder / f"{case}.gguf", COUNTS, POSITIONS, has_matrix_units)
    return {cell_name(*cell): {"ms": ms} for cell, ms in times.items()}


@torch.no_grad()
def time_pytorch(shape: str, folder: Path, seconds: float, is_compiled: bool) -> Row:
    """One token at the first position, with transformers' static cache, which is kept short since it is read whole."""
    model, position = build(shape), POSITIONS[0]
    for parameter in model.parameters():  # `half()` would round the rotary frequencies too
        parameter.data = parameter.data.half()
    model, cache = model.cuda(), transformers.StaticCache(model.config, 2 * position)
    model(tokens_at(position, 0).cuda(), past_key_values=cache)
    place = torch.tensor([[position]], device="cuda")
    lengths = [
        layer.cumulative_length for layer in cache.layers if torch.is_tensor(getattr(layer, "cumulative_length", 0))
    ]

    def decode(ids: torch.Tensor) -> torch.Tensor:
        logits = model(ids, past_key_values=cache, position_ids=place, cache_position=place[0]).logits.float()
        if lengths:
            torch._foreach_sub_(lengths, 1)  # so that every step is at the same position
        return logits

    run = CudaGraph(torch.compile(decode) if is_compiled else decode, tokens_at(1, position))
    name = cell_name(1, position)
    return {name: measure(run, np.load(folder / f"{shape}.npz")[name], seconds)}


def time_case(case: str, folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, Row]]:
    for has_matrix_units in (True, False) if options.no_matrix_units else (True,):
        suffix = "" if has_matrix_units else ", no matrix units"
        yield f"vkdelegate{suffix}", time_ours(case, folder, options.seconds, has_matrix_units)
        if llama_cpp.is_installed():
            yield f"llama.cpp{suffix}", time_llama_cpp(case, folder, has_matrix_units)
    if case in SHAPES and torch.cuda.is_available():
        yield "CUDA graph", time_pytorch(case, folder, options.seconds, is_compiled=False)
        if options.compile:
            yield "compiled graph", time_pytorch(case, folder, options.seconds, is_compiled=True)


def show(rows: dict[str, Row]) -> None:
    def rate(count: int, result: dict[str, float] | None) -> str:
        if result is None:
            return ""
        return f"{count * 1e3 / result['ms']:.0f}" if result.get("error", 0) < MOST_ERROR else "wrong"

    title = f"Tokens a second, for runs of so many tokens at a position, on {pick_adapter(None).name}"
    table = Table("Model and runtime", *(cell_name(*cell) for cell in CELLS), title=title)
    for name, row in rows.items():
        table.add_row(name, *(rate(count, row.get(cell_name(count, position))) for count, position in CELLS))
    Console(width=160).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="a shape, and after a colon a quantization recipe")
    parser.add_argument("--compile", action="store_true", help="add torch.compile with a CUDA graph (slow)")
    parser.add_argument("--no-matrix-units", action="store_true", help="add rows without cooperative matrices")
    parser.add_argument("--seconds", type=float, default=0.2, help="how long to time each cell")
    parser.add_argument("--folder", type=Path, help="keep the exported files here, and reuse those that exist")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options, rows = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        makers = {"npz": prepare} | ({"gguf": prepare_llama_cpp} if llama_cpp.is_installed() else {})
        missing = [(makers[kind], c) for kind in makers for c in options.cases if not (folder / f"{c}.{kind}").exists()]
        with ProcessPoolExecutor(max((os.cpu_count() or 1) // 4, 1), SPAWN) as pool:
            for job in [pool.submit(make, case, folder) for make, case in missing]:
                job.result()
        for case in options.cases:
            print(f"Timing {case}", file=sys.stderr, flush=True)
            for runtime, row in time_case(case, folder, options):
                rows[f"{case} {runtime}"] = row
                if options.json:
                    options.json.write_text(json.dumps(rows, indent=1))
    show(rows)


if __name__ == "__main__":
    main()
