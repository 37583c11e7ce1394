import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Traced, check, minimum_target
from vkdelegate.compiler.ir.expressions import walk
from vkdelegate.serialization.dtypes import DTYPES
from vkdelegate.serialization.plan import Role
from vkdelegate.serialization.symbolic import Expr


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out, self.up, self.down = (nn.Linear(32, 32) for _ in range(6))
        self.first, self.second = nn.LayerNorm(32), nn.LayerNorm(32)

    def forward(self, x):
        q, k, v = (layer(self.first(x)).view(2, 9, 2, 16).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)) for _ in range(2))

    def forward(self, x):
        return (x + self.second(F.silu(self.first(x)))).relu()


def families(traced):
    return [name.partition("_")[0].replace("matvec", "matmul") for name in traced.kernels()]


def test_a_transformer_block_is_nine_dispatches_with_q_k_and_v_side_by_side():
    traced = Traced(Block(), torch.randn(2, 9, 32))
    assert families(traced) == ["norm", *["matmul"] * 3, "attention", "matmul", "norm", "matmul", "matmul"]
    assert [dispatch.barrier for dispatch in traced.plan().dispatches] == [False, True, False, False, *[True] * 5]
    traced.check()


def test_matmuls_side_by_side_choose_tiles_for_their_share_of_the_device():
    shares = []

    def choose(job, candidates):
        shares.append(job.share)
        return candidates[0]

    Traced(Block(), torch.randn(2, 9, 32)).plan(choose=choose)
    assert [share for share in shares if share != 1] == [1 / 3] * 3


def test_a_residual_block_is_its_convolutions_and_one_change_of_layout():
    traced = Traced(Residual(), torch.randn(2, 16, 6, 7))
    assert families(traced) == ["pointwise", "matmul", "matmul"]
    traced.check()


def test_a_fused_value_can_have_other_readers_and_be_an_output():
    def model(x, w):
        hidden = F.linear(x, w)
        active = hidden.relu()
        return hidden, active.t(), active + hidden, active @ w, hidden[:, :1] * active, active + active.flip(0)

    check(model, torch.randn(8, 8), torch.randn(8, 8))


def test_activations_reuse_memory():
    plan = Traced(nn.Sequential(*(nn.Linear(64, 64) for _ in range(10))), torch.randn(16, 64)).plan()
    assert [buffer.size for buffer in plan.buffers if buffer.role == Role.ARENA] == [2 * 16 * 64 * 4]


def test_wide_graphs_fit_eight_bindings():
    traced = Traced(lambda *xs: (torch.cat(xs), sum(xs)), *(torch.randn(3) for _ in range(40)))
    assert max(len(shader.bindings) for shader in traced.plan(minimum_target()).shaders) <= 8
    traced.check(target=minimum_target())


def test_a_deep_graph_with_heavy_fan_out():
    def model(x):
        for _ in range(60):
            x = (x.sin() + x.flip(0)) * 0.5
        return x

    check(model, torch.randn(7))


def test_casts_between_all_dtypes_and_cat_of_each():
    dtypes = [getattr(torch, name) for name in DTYPES]

    def model(*xs):
        return [x.to(dtype) for x, dtype in itertools.product(xs, dtypes)], [torch.cat([x, x]) for x in xs]

    check(model, *(torch.tensor([0, 1, 2.75, 100, 7]).to(dtype) for dtype in dtypes), tolerance=1e-12)


def test_half_keeps_arithmetic_on_inputs_in_single():
    def model(time, mask):
        angles, shifted = time[:, None] * torch.arange(1, 9), mask * 2
        return angles.sin() + angles.flip(0).cos(), shifted * 0 + shifted.flip(0)

    check(model, torch.rand(5) * 999, torch.tensor([0, -1e9, 0]), precision="fp16")


def test_half_does_not_overflow_on_sums_masks_or_positions():
    table = torch.randn(30522, 8)

    def model(x, keep, ids):
        mask = (1 - keep) * -1e5
        angles = torch.arange(4000.0)[:, None] @ torch.tensor([[1.0, 0.1]])
        return x * (x * x).mean(1, True).rsqrt(), (x[:, None] + mask) * keep, F.embedding(ids, table), angles.cos()

    check(model, torch.randn(3, 64) + 300, torch.rand(5, 64).round(), torch.tensor([30521, 2049]), precision="fp16")


@pytest.mark.parametrize("shape,steps", [((500, 768), 3), ((6, 10), 16), ((2003, 2999), 2)])
def test_a_chain_of_views_is_stored_before_its_indices_outgrow_their_limits(shape, steps):
    def model(x):
        for _ in range(steps):
            x = x.t().reshape(shape)
        return x

    traced = Traced(model, torch.arange(shape[0] * shape[1], dtype=torch.int32).view(shape))
    kernels = [kernel for wave in traced.planner().waves for kernel in wave]
    indices = [dim for kernel in kernels for node in walk(*(w.value for w in kernel.writes)) for dim in node.dims]
    assert max(dim.length for dim in indices if isinstance(dim, Expr)) < 500
    traced.check()
