"""A language model's perplexity under each quantization recipe, beside that of the same weights in PyTorch.

python benchmarks/perplexity.py [--model NAME] [--text FILE] [--calibrate FILE]
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from models import FirstOutput

from vkdelegate.backend.calibration import samples_of
from vkdelegate.backend.exporter import capture, write_program
from vkdelegate.backend.quantizer import quantize_program
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import load

WINDOW = 256
RECIPES = ("fp32", "int8", "int4", "int4-mixed", "8da4w")


def perplexity(logits: list[torch.Tensor], windows: torch.Tensor) -> float:
    predicted = torch.cat(logits)[:, :-1].flatten(0, 1)
    return float(torch.nn.functional.cross_entropy(predicted, windows[:, 1:].flatten()).exp())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, 'Execution model' from Python's own documentation")
    parser.add_argument("--windows", type=int, default=6, help=f"how many runs of {WINDOW} tokens")
    parser.add_argument("--calibrate", type=Path, help="add int4 that is calibrated on this text")
    parser.add_argument("--recipes", nargs="*", choices=RECIPES, default=RECIPES)
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else topics["execmodel"]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model).encode(text))
    windows = tokens.unfold(0, WINDOW, WINDOW)[: options.windows]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    model = FirstOutput(model).eval()
    cases = [(recipe, None) for recipe in options.recipes] + [("int4", options.calibrate)] * bool(options.calibrate)
    for recipe, calibration in cases:
        traced = capture(model, (windows[:1].clone(),), None, None)
        if recipe != "fp32":
            quantize_program(traced, recipe, samples_of(calibration, traced, model) if calibration else ())
        theirs = traced.module()  # before writing uses the program up
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.pte")
            write_program(traced, path, VulkanPartitioner(targets=None))
            with load(path) as program:
                ours = [torch.from_numpy(program.run(window[None].numpy())[0]) for window in windows]
            print(
                f"{recipe}{', calibrated' if calibration else ''}: {path.stat().st_size / 1e6:.0f} MB, "
                f"{perplexity(ours, windows):.3f} on {program.device_name}, "
                f"{perplexity([theirs(window[None]) for window in windows], windows):.3f} in PyTorch, "
                f"over {windows.numel()} tokens",
                flush=True,
            )


if __name__ == "__main__":
    main()
