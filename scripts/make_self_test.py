"""Writes tools/self_test.pte, the model that `vkdelegate doctor` runs."""

from pathlib import Path

import torch

from vkdelegate.backend import export


class SelfTest(torch.nn.Module):
    def forward(self, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return (table[ids] @ table.T / 24).softmax(1)


if __name__ == "__main__":
    example = torch.zeros(40, 24), torch.zeros(19, dtype=torch.int64)
    export(SelfTest(), example, Path(__file__).parent.parent / "tools/self_test.pte")
