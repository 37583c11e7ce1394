"""LSTM, GRU and plain recurrent layers."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from support import Traced, check, check_export, exported_bytes, quick
from vkdelegate.serialization.errors import ExportError

LAYERS = {
    "lstm": lambda: nn.LSTM(6, 16),
    "deep lstm in both directions": lambda: nn.LSTM(6, 10, 2, bidirectional=True),
    "lstm with a projection": lambda: nn.LSTM(6, 12, 2, proj_size=5, bias=False),
    "gru": lambda: nn.GRU(6, 9, 2, bidirectional=True),
    "gru with no bias": lambda: nn.GRU(6, 8, bias=False),
    "tanh": lambda: nn.RNN(6, 7, bidirectional=True),
    "relu": lambda: nn.RNN(6, 8, 2, nonlinearity="relu"),
}
STEPS = Dim("steps", min=1, max=40)


@pytest.mark.parametrize("name", quick(LAYERS, "deep lstm in both directions", "lstm with a projection", "gru", "relu"))
def test_any_length(name):
    also = [(torch.randn(steps, 2, 6),) for steps in (1, 2, 37)]
    check(LAYERS[name](), torch.randn(5, 2, 6), dynamic=({0: STEPS},), also=also)


STACKS = {
    "lstm": lambda: nn.LSTM(6, 12, 2),
    "projection": lambda: nn.LSTM(6, 12, 3, proj_size=5),
    "gru": lambda: nn.GRU(6, 9, 3),
    "relu": LAYERS["relu"],
}


@pytest.mark.parametrize("name", quick(STACKS, "lstm"))
def test_layers_that_overlap_on_long_inputs(name):
    also = [(torch.randn(steps, 2, 6),) for steps in (1, 40, 41, 50, 99)]
    check(STACKS[name](), torch.randn(5, 2, 6), dynamic=({0: Dim("steps", min=1, max=99)},), also=also)


def test_layers_that_overlap_on_a_selection():
    class Model(nn.GRU):
        def forward(self, x, hidden):
            return super().forward(torch.cat([x[:1], x[x[:, 0] > 0]]), hidden)

    x, hidden = torch.randn(60, 6), torch.randn(2, 8)
    check(Model(6, 8, 2), x, hidden, also=[(x.abs(), hidden), (-x.abs(), hidden)])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_initial_states_and_a_dynamic_batch_that_comes_first(precision):
    def inputs(batch, steps):
        return torch.randn(batch, steps, 6), torch.randn(2, batch, 8), torch.randn(2, batch, 8)

    class Model(nn.LSTM):
        def forward(self, x, hidden, cell):
            return super().forward(x, (hidden, cell))

    batch = Dim("batch", min=1, max=9)
    dynamic = {0: batch, 1: STEPS}, {1: batch}, {1: batch}
    model, also = Model(6, 8, 2, batch_first=True), [inputs(1, 1), inputs(9, 4)]
    check_export(model, *inputs(3, 5), dynamic=dynamic, also=also, precision=precision)


def test_an_input_with_no_batch():
    check(nn.GRU(6, 8), torch.randn(4, 6))


def test_a_step_is_one_dispatch_and_the_plan_does_not_grow_with_the_length():
    short, medium, long = (Traced(nn.LSTM(16, 32, 2), torch.randn(steps, 1, 16)).plan() for steps in (10, 100, 1000))
    assert [(loop.end - loop.first, loop.steps) for loop in short.loops] == [(1, 10)] * 2
    assert [dispatch.barrier for dispatch in long.dispatches[long.loops[1].first : long.loops[1].end]] == [True, False]
    assert len(medium.dispatches) == len(long.dispatches)


def test_a_packed_sequence_is_refused_with_the_rewrite():
    def packed(x, lengths):
        return nn.utils.rnn.pack_padded_sequence(x, lengths).data

    with pytest.raises(ExportError, match="Pass the padded tensor"):
        exported_bytes(packed, torch.randn(3, 2, 6), torch.tensor([3, 2]))
