"""A recurrent layer and a log-mel front end against PyTorch's CUDA graphs, from host to host.

python benchmarks/speech.py
"""

import tempfile
from pathlib import Path

import torch
from measuring import measure
from runners import cuda_graph, export_ours, ours
from torch import nn

_SECONDS = 2.0
_SAMPLE_RATE = 16_000


class Recurrent(nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[0]


class LogMel(nn.Module):
    """Whisper's, with random filters."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("filters", torch.rand(80, 201) / 100)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        power = torch.stft(samples, 400, 160, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def main() -> None:
    cases = {
        "LSTM, 2 layers of 512, 100 steps": (Recurrent(512, 512, 2).eval(), torch.randn(100, 1, 512)),
        "log-mel of 30 s": (LogMel(), torch.randn(30 * _SAMPLE_RATE) / 10),
    }
    for name, (model, example) in cases.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            path, reference = Path(folder, "model.pte"), model(example).numpy()
            export_ours(model, example, "fp32", path)
            with ours(path, example) as run:
                results = {"vkdelegate": measure(run, reference, _SECONDS)}
        if torch.cuda.is_available():
            results["CUDA graph"] = measure(cuda_graph(model, example, "fp32", compiles=False), reference, _SECONDS)
        for runtime, result in results.items():
            print(f"{name}, {runtime}: {result['ms']:.3f} ms, error {result['error']:.1e}")


if __name__ == "__main__":
    main()
