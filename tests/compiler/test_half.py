"""What `precision="fp16"` must keep in single to be as accurate as PyTorch's half and autocast."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import TOLERANCE, Traced, check, relative_error


class WithTable(nn.Module):
    def __init__(self, table, use):
        super().__init__()
        self.register_buffer("table", table)
        self.layer, self.use = nn.Linear(8, 8), use

    def forward(self, x):
        return self.use(self.table, self.layer, x)


def angles():
    return torch.outer(torch.arange(2048.0), torch.logspace(0, -3, 8))


TABLE_USES = {
    "a row": lambda table, layer, x: table[2047].cos() * layer(x),
    "an embedding": lambda table, layer, x: layer(F.embedding((x[:, 0] * 0 + 2047).long(), table).sin()),
    "an index": lambda table, layer, x: layer(x) * (table[(x[:, 0] * 0 + 2001).long()] * 0.5).cos(),
    "an offset": lambda table, layer, x: layer(table[2040:2043] - (x + table[2047])),
}


@pytest.mark.parametrize("use", TABLE_USES)
def test_a_table_that_is_no_layers_weight_is_not_rounded(use):
    traced = Traced(WithTable(angles(), TABLE_USES[use]), torch.randn(3, 8), precision="fp16")
    assert all(value.data.dtype == "float16" for value in traced.graph.values if value.shape == (8, 8) and value.data)
    traced.check()


def test_what_a_layer_writes_to_single_state_is_not_rounded():
    def remembering(state, layer, x):
        earlier, hidden = state.clone(), layer(x)
        state.copy_(torch.cat([earlier[1:], hidden[:1]]))
        return earlier, layer(hidden)

    traced = Traced(WithTable(torch.zeros(3, 8), remembering), torch.randn(3, 8), precision="fp16")
    _, (remembered, _) = traced.run(traced.inputs, traced.inputs)
    assert (remembered != remembered.astype("float16")).any()


def test_a_flow_is_added_to_its_grid_in_single():
    convolution, x = nn.Conv2d(8, 2, 1), torch.randn(1, 8, 3, 1920)

    def model(x, grid):
        return F.grid_sample(x, grid + convolution(x).permute(0, 2, 3, 1) / 1920, align_corners=False)

    check(model, x, torch.rand(1, 3, 1920, 2) * 2 - 1, precision="fp16")


def test_boxes_far_from_the_origin_keep_their_size():
    def boxes(anchors, layer, x):
        centres = anchors[2040:2043] + layer(x)
        return centres - centres.flip(0), centres.roll(1, 0) - centres

    check(WithTable(angles(), boxes), torch.randn(3, 8), precision="fp16")


def test_a_residual_connection_does_not_round_a_large_input():
    layer, head = nn.Linear(16, 16), nn.Linear(16, 4)

    def model(x, y):
        stream = x + layer(y)
        return head(F.layer_norm(stream, [16])), head(F.layer_norm(stream + layer(-y), [16]))

    check(model, torch.randn(5, 16) + 1000, torch.randn(5, 16), precision="fp16")


def test_running_sums_and_products_of_positions_stay_single():
    frequencies = torch.logspace(0, -2, 8)[None]

    def model(steps):
        times = steps.cumsum(0)
        angles = times @ frequencies
        return times - times.flip(0), angles.cos() + angles.flip(0).sin()

    check(model, torch.rand(300, 1) * 4, precision="fp16", tolerance=2e-4)


@pytest.mark.parametrize("mean", [10, 100])
def test_attention_with_large_heads_keeps_its_logits_in_single(mean):
    q, k, v = ((torch.randn(1, 2, 24, 256) + shift).half().float() for shift in (mean, mean, 0))
    ((ours,),) = Traced(F.scaled_dot_product_attention, q, k, v, precision="fp16").run()
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    theirs = F.scaled_dot_product_attention(q.half(), k.half(), v.half())
    assert relative_error(ours, exact) <= max(2 * relative_error(theirs, exact), TOLERANCE["fp16"])
