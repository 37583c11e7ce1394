"""Ranks sentences against a query with all-MiniLM-L6-v2 on Vulkan.

python examples/rank_sentences.py ["QUERY" ["SENTENCE" ...]]
"""

import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

from vkdelegate.runtime import VkDelegateError, load

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How do I make my model run faster?"
SENTENCES = [
    "The bakery opens at seven on weekdays.",
    "Running inference on the GPU cuts latency.",
    "A marathon is a little over 42 kilometres long.",
    "Half precision speeds up most neural networks.",
    "She planted tomatoes along the south wall.",
]
LONGEST = 256


class Embedder(torch.nn.Module):
    """The mean of the unpadded tokens' states, at unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(MODEL)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((states * attention_mask[..., None]).sum(1))


def main(query: str = QUERY, *given: str) -> None:
    # torch and its libraries warn, on import too, of things that do not concern this example.
    warnings.simplefilter("ignore")
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    from vkdelegate.backend import export

    sentences = list(given) or SENTENCES
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), Embedder().eval()
    tokens = tokenizer([query, *sentences], padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
    inputs = (tokens["input_ids"], tokens["attention_mask"])
    arrays = [tensor.numpy() for tensor in inputs]

    with tempfile.TemporaryDirectory() as folder:
        print(f"Exporting {MODEL}...", flush=True)
        path, shape = Path(folder, "minilm.pte"), {1: Dim("length", max=LONGEST)}
        export(model, inputs, path, dynamic_shapes=(shape, shape))
        print("Compiling for the device...", flush=True)
        with load(path) as program:
            program.run(*arrays)
            start = time.perf_counter()
            (embeddings,) = program.run(*arrays)
            milliseconds = (time.perf_counter() - start) * 1e3

    with torch.no_grad():
        expected = model(*inputs).numpy()
    print(f"\nQuery: {query}")
    for score, sentence in sorted(zip(embeddings[1:] @ embeddings[0], sentences), reverse=True):
        print(f"  {score:6.3f}  {sentence}")
    print(f"\nDevice: {program.device_name}")
    print(f"Time: {milliseconds:.2f} ms for {len(embeddings)} sentences")
    print(
        f"Distance from PyTorch: {np.linalg.norm(embeddings - expected) / np.linalg.norm(expected):.1e} (relative L2)"
    )


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except VkDelegateError as error:
        sys.exit(f"error: {error}")
