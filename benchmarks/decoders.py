"""Times decode and prefill of language models beside PyTorch's CUDA graphs, and checks the logits.

python benchmarks/decoders.py [CASE ...]
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from compare import SPAWN
from measuring import measure
from rich.console import Console
from rich.table import Table

from vkdelegate.backend.decoder import capture_decoder
from vkdelegate.backend.exporter import write_program
from vkdelegate.backend.quantizer import quantize_program
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import load
from vkdelegate.runtime.vulkan.adapter import pick_adapter

CONTEXT, POSITION = 512, 256
SHAPES = {
    "smollm2_135m": (49152, 576, 1536, 30, 9, 3),
    "llama_1b": (128256, 2048, 8192, 16, 32, 8),
}
CASES = ("smollm2_135m", "llama_1b", "llama_1b:int4")


def build(shape: str, **changes: int) -> torch.nn.Module:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    config = transformers.LlamaConfig(**dict(zip(names.split(), SHAPES[shape])) | changes, tie_word_embeddings=True)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def prepare(case: str, folder: Path) -> None:
    """Write the case's file, and the logits of PyTorch's run of the same program in single."""
    shape, _, recipe = case.partition(":")
    model, tokens = build(shape)
    exported = capture_decoder(model, CONTEXT, CONTEXT, "fp16")
    if recipe:
        quantize_program(exported, recipe)
    with torch.no_grad():
        module = exported.module()
        prefill, decode = module(tokens, torch.tensor([0])), module(tokens[:, [POSITION]], torch.tensor([POSITION]))
    np.savez(folder / f"{case}.npz", tokens=tokens, prefill=prefill, decode=decode)
    write_program(exported, folder / f"{case}.pte", VulkanPartitioner(precision="fp16", targets=None))
    load(folder / f"{case}.pte").close()  # fills the cache


def time_ours(case: str, folder: Path, seconds: float) -> dict[str, dict]:
    saved = np.load(folder / f"{case}.npz")
    prompt, step = (saved["tokens"], np.array([0])), (saved["tokens"][:, [POSITION]], np.array([POSITION]))
    with load(folder / f"{case}.pte") as program:
        return {
            "vkdelegate prefill": measure(lambda: program.run(*prompt)[0], saved["prefill"], seconds),
            "vkdelegate decode": measure(lambda: program.run(*step)[0], saved["decode"], seconds),
        }


def graphed(forward: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> Callable[[], np.ndarray]:
    on_device, graph = tokens.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            forward(on_device)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        logits = forward(on_device)

    def run() -> np.ndarray:
        on_device.copy_(tokens)
        graph.replay()
        return logits.cpu().numpy()

    return run


@torch.no_grad()
def time_pytorch(shape: str, folder: Path, options: argparse.Namespace) -> dict[str, dict]:
    """With transformers' own static cache."""
    saved, (model, tokens) = np.load(folder / f"{shape}.npz"), build(shape)
    for parameter in model.parameters():  # `half()` would round the rotary frequencies too
        parameter.data = parameter.data.half()
    model, cache = model.cuda(), transformers.StaticCache(model.config, CONTEXT)
    model(tokens[:, :POSITION].cuda(), past_key_values=cache)
    position = torch.tensor([[POSITION]], device="cuda")
    lengths = [
        layer.cumulative_length for layer in cache.layers if torch.is_tensor(getattr(layer, "cumulative_length", 0))
    ]

    def prefill(ids: torch.Tensor) -> torch.Tensor:
        return model(ids, use_cache=False, logits_to_keep=1).logits.float()

    def decode(ids: torch.Tensor) -> torch.Tensor:
        logits = model(ids, past_key_values=cache, position_ids=position, cache_position=position[0]).logits.float()
        if lengths:
            torch._foreach_sub_(lengths, 1)  # so that every step is at the same position
        return logits

    row = {
        "CUDA graph prefill": measure(graphed(prefill, tokens), saved["prefill"], options.seconds),
        "CUDA graph decode": measure(graphed(decode, tokens[:, [POSITION]]), saved["decode"], options.seconds),
    }
    if options.compile:
        compiled = graphed(torch.compile(decode), tokens[:, [POSITION]])
        row["compiled graph decode"] = measure(compiled, saved["decode"], options.seconds)
    return row


def show(rows: dict[str, dict]) -> None:
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    title = f"Prefill in ms, decode in tokens a second (relative error), on {pick_adapter(None).name}"
    table = Table("Model", *columns, title=title)

    def cell(name: str, result: dict) -> str:
        figure = f"{1e3 / result['ms']:.0f}" if "decode" in name else f"{result['ms']:.2f}"
        return f"{figure if result['error'] < 0.02 else 'wrong'} ({result['error']:.1e})"

    for case, row in rows.items():
        table.add_row(case, *(cell(name, row[name]) if name in row else "" for name in columns))
    Console(width=140).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="a shape, and after a colon a quantization recipe")
    parser.add_argument("--compile", action="store_true", help="add torch.compile with a CUDA graph (slow)")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to time each cell")
    parser.add_argument("--folder", type=Path, help="keep the exported files here, and reuse those that exist")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        with ProcessPoolExecutor(max((os.cpu_count() or 1) // 4, 1), SPAWN) as pool:
            missing = [case for case in options.cases if not (folder / f"{case}.pte").exists()]
            list(pool.map(prepare, missing, [folder] * len(missing)))
        rows = {case: time_ours(case, folder, options.seconds) for case in options.cases}
        for case in (case for case in rows if case in SHAPES and torch.cuda.is_available()):
            print(f"{json.dumps(rows)}\nTiming PyTorch on {case}", file=sys.stderr, flush=True)
            rows[case] |= time_pytorch(case, folder, options)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    show(rows)


if __name__ == "__main__":
    main()
