"""A language model's perplexity under each quantization recipe, beside that of torchao's own run in PyTorch.

python benchmarks/perplexity.py [--model NAME] [--text FILE]
"""

import argparse
import copy
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from models import FirstOutput
from torchao import quantization as ao

from vkdelegate.backend import export
from vkdelegate.runtime import load

WINDOW = 256
INT4 = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
INT8 = ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0))
# For linear layers, and for embeddings.
RECIPES = {
    None: (),
    "int8": (INT8, INT8),
    "int4": (INT4, INT4),
    "8da4w": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), INT4),
}


def perplexity(logits: list[torch.Tensor], windows: torch.Tensor) -> float:
    predicted = torch.cat(logits)[:, :-1].flatten(0, 1)
    return float(torch.nn.functional.cross_entropy(predicted, windows[:, 1:].flatten()).exp())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, 'Execution model' from Python's own documentation")
    parser.add_argument("--windows", type=int, default=6, help=f"how many runs of {WINDOW} tokens")
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else topics["execmodel"]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model).encode(text))
    windows = tokens.unfold(0, WINDOW, WINDOW)[: options.windows]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    model = FirstOutput(model).eval()
    for recipe, configs in RECIPES.items():
        theirs = copy.deepcopy(model)
        for config, kind in zip(configs, (torch.nn.Linear, torch.nn.Embedding)):
            ao.quantize_(theirs, config, lambda module, _, kind=kind: isinstance(module, kind))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.pte")
            export(model, (windows[:1].clone(),), path, quantize=recipe, targets=None)
            with load(path) as program:
                ours = [torch.from_numpy(program.run(window[None].numpy())[0]) for window in windows]
            print(
                f"{recipe or 'fp32'}: {path.stat().st_size / 1e6:.0f} MB, {perplexity(ours, windows):.3f} on "
                f"{program.device_name}, {perplexity([theirs(window[None]) for window in windows], windows):.3f} in "
                f"PyTorch, over {windows.numel()} tokens",
                flush=True,
            )


if __name__ == "__main__":
    main()
