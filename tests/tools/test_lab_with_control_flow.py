"""The lab and `pack`, on a model with a spectrum, a recurrent layer, a branch, a loop and a size from data."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop

from support import assert_matches, eager, invoke, load_stored, report
from vkdelegate.backend import export
from vkdelegate.runtime import InputError

pytestmark = pytest.mark.xdist_group("lab with control flow")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.table = nn.GRU(9, 8), nn.Embedding(10, 8)

    def forward(self, x, ids):
        spectrum = torch.fft.rfft(x)
        y = self.recurrent(spectrum.abs())[0]
        y = torch.cond(ids.min() >= 0, lambda y: y + self.table(ids), lambda y: y.softmax(1), (y,))
        y = while_loop(lambda y: y.abs().sum() < 500, lambda y: (y * 2,), (y,))[0]
        return y[y[:, 0] > 0].cumsum(0), spectrum


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder, model, inputs = tmp_path_factory.mktemp("mixed"), Mixed().eval(), (torch.randn(5, 16), torch.arange(5))
    with torch.no_grad():
        traced, expected = torch.export.export(model, inputs), eager(model, inputs)
    torch.export.save(traced, folder / "model.pt2")
    export(traced, folder / "model.pte", targets=None)
    return folder, [x.numpy() for x in inputs], expected


def test_verify_follows_the_branch_taken(saved):
    folder, (x, ids), _ = saved
    np.savez(folder / "other_branch.npz", x=x, ids=ids - 20)
    assert report("verify", folder / "model.pt2", folder / "other_branch.npz")["passed"]
    np.savez(folder / "out_of_range.npz", x=x, ids=ids + 20)
    with pytest.raises(InputError, match=r"PyTorch cannot run .* index out of range"):
        invoke("verify", folder / "model.pt2", folder / "out_of_range.npz")


@pytest.mark.long
def test_verify_finds_a_node(saved):
    assert report("verify", saved[0] / "model.pt2", "--precision", "fp16", "--tolerance", 1e-5, status=1)["finding"]


def test_audit_builds_the_kernels_of_loops(saved):
    assert any(kernel["name"].startswith("matvec") for kernel in report("audit", saved[0] / "model.pte")["kernels"])


@pytest.mark.long
def test_a_tuned_and_packed_file_runs(saved):
    folder, inputs, expected = saved
    assert "fourier" in invoke("profile", folder / "model.pte", "--json")
    invoke("tune", folder / "model.pte", "--quick", "-o", folder / "tuned.pte")
    invoke("pack", folder / "tuned.pte", "--target", "minimum", "-o", folder / "packed.pte")
    with load_stored(folder / "packed.pte") as program:
        assert_matches(program.run(*inputs), expected)
