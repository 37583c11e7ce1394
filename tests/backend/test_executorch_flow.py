"""Branches, loops, spectra and sizes from data in a program that the user has traced, under ExecuTorch's own checks."""

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch._higher_order_ops import while_loop

from support import assert_matches, eager
from vkdelegate.backend import ExportError
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import load


class Model(nn.Module):
    """Its argument hides a builtin, as that of `nn.Sequential` does, so a copy of its graph would rename it."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, input):
        return self.function(input)


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: (x * 2).tanh(), lambda x: x + 1, (x,))


def loop(x):
    return while_loop(lambda x: x.sum() > 1, lambda x: (x.tanh() / 2,), (x,))[0]


def check_lowered(function, **options):
    """Gives the operators that stayed on the CPU."""
    model, x = Model(function).eval(), torch.rand(6, 16)
    partitioner = VulkanPartitioner(targets=None, **options)
    lowered = to_edge_transform_and_lower(torch.export.export(model, (x,)), partitioner=[partitioner])
    with load(lowered.to_executorch().buffer) as program:
        for given in (x, -x):
            assert_matches(program.run(given.numpy()), eager(model, [given]))
    return [node.op for node in partitioner.cpu_nodes]


@pytest.mark.parametrize(
    "function",
    [lambda x: loop(branch(x)), nn.LSTM(16, 8, 2), lambda x: torch.fft.rfft(x[x[:, 0] > -0.5]).abs()],
    ids=["control flow", "recurrent", "spectrum of a selection"],
)
def test_all_is_delegated(function):
    assert check_lowered(function) == []


@pytest.mark.tooling
def test_a_branch_with_a_cpu_operator_is_left_to_executorch(caplog):
    assert check_lowered(branch, operator_blocklist=["aten.tanh"]) == ["cond"]
    assert "aten.tanh.default in a cond stays on the CPU" in caplog.text


@pytest.mark.tooling
def test_cpu_operators_around_a_loop():
    assert check_lowered(lambda x: loop(x.sin()).sin() + 1, operator_blocklist=["aten.sin"]) == ["aten.sin.default"] * 2


def test_a_cpu_operator_in_a_while_loop_is_refused():
    with pytest.raises(ExportError, match=r"tanh.* Move it out of the loop"):
        check_lowered(loop, operator_blocklist=["aten.tanh"])
