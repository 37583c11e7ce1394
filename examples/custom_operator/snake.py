"""Snake, the activation of neural vocoders, as a custom operator: x + sin(alpha * x) ** 2 / alpha for each channel.

vkdelegate ops snake --plugin examples/custom_operator/snake.py    # test and time it
python examples/custom_operator/snake.py                           # export a model that uses it, and run that
"""

import tempfile
from pathlib import Path

import torch

from vkdelegate.backend import export, register_operator
from vkdelegate.runtime import load


@torch.library.custom_op("vocoder::snake", mutates_args=())
def snake(x: torch.Tensor, alpha: torch.Tensor, floor: float) -> torch.Tensor:
    return x + torch.sin(alpha[:, None] * x) ** 2 / (alpha[:, None] + floor)


@snake.register_fake
def _(x: torch.Tensor, alpha: torch.Tensor, floor: float) -> torch.Tensor:
    return torch.empty_like(x)


register_operator(snake, Path(__file__).with_name("snake.glsl"))


class Block(torch.nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = torch.nn.Conv1d(channels, channels, 3, padding=1)
        self.alpha = torch.nn.Parameter(torch.rand(channels) + 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + snake(self.convolution(x), self.alpha, 1e-9)


def cases(large: bool):
    x, alpha = torch.randn((4, 256, 4096) if large else (2, 5, 131)), torch.rand(256 if large else 5) + 0.5
    yield "snake", lambda x, alpha: snake(x, alpha, 1e-9), [x, alpha]


if __name__ == "__main__":
    model, x = Block(8).eval(), torch.randn(1, 8, 100)
    with tempfile.TemporaryDirectory() as folder:
        export(model, (x,), Path(folder, "block.pte"), dynamic_shapes=({2: torch.export.Dim("time", max=500)},))
        with load(Path(folder, "block.pte")) as program:
            (result,) = program.run(x.numpy())
    torch.testing.assert_close(torch.from_numpy(result), model(x))
    print(f"The block matches PyTorch on {program.device_name}")
