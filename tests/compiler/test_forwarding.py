"""Attention of one query takes the newest row from its source, and the cache is written afterwards."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Traced, assert_matches, device_target
from vkdelegate.compiler.ir.primitives import Attention, Scatter
from vkdelegate.shaders.variants import supported_variants

ROWS = 1101  # enough to be split between workgroups, with a ragged end


class Cached(nn.Module):
    """The last row starts as NaN, which must not outlive its replacement."""

    def __init__(self, axis=2, same_row=True, returns_cache=False):
        super().__init__()
        self.axis, self.same_row, self.returns_cache = axis, same_row, returns_cache
        for name in ("keys", "values"):
            rows = torch.randn(2, 2, ROWS, 24).index_fill(2, torch.tensor(ROWS - 1), torch.nan)
            self.register_buffer(name, rows.transpose(2, axis).contiguous())

    def forward(self, query, key, value, row):
        self.keys.index_copy_(self.axis, row, (2 * key).transpose(2, self.axis))
        self.values.index_copy_(self.axis, row if self.same_row else row.clamp(min=9), value.transpose(2, self.axis))
        keys, values = (cache.transpose(2, self.axis) for cache in (self.keys, self.values))
        result = F.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
        return (result, keys.sum(2)) if self.returns_cache else result


def step(row):
    query, value = torch.randn(2, 4, 1, 24), torch.randn(2, 2, 1, 24)
    return query, query[:, ::2] / 2, value, torch.tensor([row])  # a key like its query has a large weight


def check_steps(model, traced, **options):
    steps, eager = [step(row) for row in (ROWS - 1, 0, 517, 517, ROWS - 2)], copy.deepcopy(model)
    for inputs, results in zip(steps, traced.run(*steps, **options)):
        assert_matches(results, eager(*inputs))


def waits_for_the_cache(traced):
    roots = [type(kernel.root.tensor) for wave in traced.planner().waves for kernel in wave]
    return roots.index(Scatter) < roots.index(Attention)


@pytest.mark.parametrize(
    "options,waits", [({}, False), ({"axis": 1}, False), ({"same_row": False}, True), ({"returns_cache": True}, True)]
)
def test_only_a_plain_write_of_one_row_is_forwarded(options, waits):
    model = Cached(**options)
    traced = Traced(copy.deepcopy(model), *step(0))
    assert waits_for_the_cache(traced) == (waits or device_target().max_bindings < 9)
    check_steps(model, traced)


@pytest.mark.long
def test_each_variant_takes_the_newest_row():
    model = Cached()
    traced = Traced(copy.deepcopy(model), *step(0))
    for variant in supported_variants("attention_vector", device_target()):
        check_steps(model, traced, choose=lambda _, offered, v=variant: v if v in offered else offered[0])
