"""Branches and loops, on the device."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as each
from torch._higher_order_ops import scan as traced_scan
from torch._higher_order_ops import while_loop
from torch.export import Dim
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from support import Traced, as_limit, assert_matches, check, check_export, eager, exported_bytes, to_numpy
from vkdelegate.runtime import load
from vkdelegate.serialization.errors import DeviceError, InputError

ROWS = [{0: Dim("rows", min=1, max=12)}]


def scan(step, carry, rows, reverse=False):
    """Outside a trace, torch's own fails on several carried values."""
    if torch.compiler.is_compiling():
        return traced_scan(step, carry, rows, reverse=reverse)
    results = []
    for row in rows.flip(0) if reverse else rows:
        carry, result = step(carry, row)
        results.append(result)
    return carry, tree_map(lambda *parts: torch.stack(parts[::-1] if reverse else parts), *results)


def both_signs(*shape):
    x = torch.rand(*shape) + 0.1
    return (x,), (-x,)


def check_both_ways(model, *shape, **options):
    positive, negative = both_signs(*shape)
    check(model, *positive, also=[negative, positive], **options)


class Layers(nn.Module):
    """A model whose `forward` is `function(layers, *inputs)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)


def test_cond_gives_each_result_of_the_branch_taken():
    def model(layers, x):
        return torch.cond(x.sum() > 0, lambda x: (layers.a(x).relu(), x.sum()), lambda x: (x.softmax(1), x.max()), (x,))

    check_both_ways(Layers(model, a=nn.Linear(16, 16)), 5, 16)


def test_only_the_branch_taken_does_work():
    """An index out of range fails a run, if it is ever looked up."""

    def model(layers, ids):
        return torch.cond(ids.max() < 10, lambda: layers.a(layers.table(ids).softmax(1)), lambda: torch.zeros(3, 8))

    layers = {"table": nn.Embedding(10, 8), "a": nn.Linear(8, 8)}
    check(Layers(model, **layers), torch.tensor([1, 2, 9]), also=[(torch.tensor([1, 99, 2]),)])


def test_nested_conds_on_data_and_on_a_dynamic_size():
    def model(x):
        def inner(x):
            return torch.cond(x.shape[0] > 4, lambda x: x.cumsum(0), lambda x: x * x.mean(), (x,))

        return torch.cond(x.sum() > 0, inner, lambda x: x - x.amax(0), (x,))

    check(model, torch.rand(6, 4), dynamic=ROWS, also=[*both_signs(3, 4), *both_signs(1, 4), *both_signs(12, 4)])


def test_branches_may_differ_in_size():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2].clone(), lambda x: torch.cat([x, x]), (x,)).cumsum(0)

    check_both_ways(model, 3, 4)


def test_a_check_in_a_branch_counts_only_there():
    def checked(x):
        torch._assert_async(x.abs().max() < 5, "small")
        return x + 1

    traced = Traced(lambda x: torch.cond(x.sum() > 0, checked, lambda x: x * 2, (x,)), torch.ones(3))
    traced.check((torch.full((3,), -9.0),))
    with pytest.raises(InputError, match="small"):
        traced.run((torch.full((3,), 9.0),))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_whole_layers_export_inside_and_before_a_branch(precision):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, F.rms_norm(x, (8,)))

    def model(layers, x):
        return torch.cond(x.sum() > 0, attend, layers.convolution, (attend(x),))

    positive, negative = both_signs(1, 2, 5, 8)
    layers = Layers(model, convolution=nn.Conv2d(2, 2, 3, padding=1))
    check_export(layers, *positive, also=[negative], precision=precision)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positives", torch.zeros(3))
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        def count(x):
            self.positives.add_(x)
            return x + self.positives

        y = torch.cond(x.sum() > 0, count, lambda x: x - self.positives, (x,))
        total, sums = scan(lambda total, row: (total + row, total * 2), self.total.clone(), torch.stack([x, y]))
        self.total.copy_(total)
        return sums


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this torch cannot trace a change in place in a branch")
def test_state_changes_in_a_branch_and_through_a_loop():
    positive, negative = both_signs(3)
    reference = Counting()
    with load(exported_bytes(Counting(), *positive)) as program, torch.no_grad():
        for (x,) in (positive, negative, positive, positive, negative):
            assert_matches(program.run(to_numpy(x)), eager(reference, [x]))


def test_scan_of_a_dynamic_length():
    def model(layers, x):
        def step(carry, row):
            state, count = carry
            return (layers.a(state + row).tanh(), count + 1), (state.sum(), row > 0)

        return scan(step, (torch.zeros(8), torch.zeros((), dtype=torch.int64)), x, reverse=True)

    also = [(torch.randn(rows, 8),) for rows in (1, 2, 7, 12)]
    check_export(Layers(model, a=nn.Linear(8, 8)), torch.randn(5, 8), dynamic=(tuple(ROWS),), also=also)


def test_carried_values_may_trade_places():
    def model(x):
        return scan(lambda pair, row: ((pair[1] + row.sum(), pair[0].cumsum(0)), pair[0] * 2), (x[0] * 1, x[1] * 1), x)

    check(model, torch.randn(5, 3))


def test_map_in_a_scan_with_a_branch():
    def model(x, scale):
        def cell(row):
            return torch.cond(row.sum() > 0, lambda: row.softmax(0) * scale, lambda: -row)

        def step(total, plane):
            cells = each(cell, plane + total)
            return cells.mean(0), cells.amax(1)

        return scan(step, torch.zeros(4), x)

    check(model, torch.randn(3, 5, 4), torch.randn(4))


def halve_until_small(x):
    return while_loop(lambda count, x: x.abs().max() > 1, lambda count, x: (count + 1, x / 2), (torch.tensor(0), x))


def test_while_loop_takes_any_number_of_steps():
    runs = [(torch.tensor([0.3, -0.9, 0.1]) * 2**steps,) for steps in (0, 1, 3, 4, 5, 8, 21)]
    check_export(halve_until_small, *runs[2], also=runs)


def test_while_loop_with_an_integer_that_indexes():
    def model(x, limit):
        def step(at, total):
            return at + 1, total + x[at]

        count, total = while_loop(lambda at, total: limit > at, step, (0, torch.zeros(4)))
        return total / (count + 1)

    x = torch.rand(6, 4)
    check_export(model, x, torch.tensor(3), also=[(x, torch.tensor(0)), (x, torch.tensor(6))])


def test_a_number_that_began_as_a_literal_is_read_after_a_loop_or_a_branch():
    def model(x):
        def step(at, total):
            return at + 1, total + x.abs().sum()

        count, _ = while_loop(lambda at, total: total < 9, step, (torch.tensor(0), torch.tensor(0.0)))
        chosen = torch.cond(x.sum() > 0, lambda n: n + 1, lambda n: n * 2, (torch.tensor(2),))
        return x[: as_limit(count)] * 2, x[: as_limit(chosen)] * 2

    check_export(model, torch.full((6,), 0.4), also=[(-torch.ones(6),)])


def test_while_loops_in_a_scan_a_branch_and_each_other():
    def model(x):
        def grow(count, y):
            return count + 1 + halve_until_small(y * 1)[0], y * 3

        def step(total, row):
            counts = while_loop(lambda count, y: y.abs().sum() < 50, grow, (torch.tensor(0), row * 1))[0]
            return total + counts, torch.cond(row[0] > 0, lambda: halve_until_small(row * 99)[1], lambda: row * 1)

        return scan(step, torch.tensor(0), x)

    check(model, torch.tensor([[0.5, 2.0], [-1.0, 70.0], [-0.01, 0.02]]))


def test_a_loop_that_never_ends_is_stopped():
    data = exported_bytes(halve_until_small, torch.ones(3))
    with load(data, timeout=1) as program, pytest.raises(DeviceError, match="loop in the model had not ended"):
        program.run(to_numpy(torch.full((3,), torch.inf)))
