"""Sizes that depend on data."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from support import Traced, as_limit, assert_matches, check, check_export, eager, exported_bytes, quick
from vkdelegate.runtime import load
from vkdelegate.serialization.errors import ExportError, InputError, UnsupportedError

WEIGHT = torch.randn(5, 8)


def positive_rows(x):
    return x[x[:, 0] > 0]


def at_most(rows, x):
    torch._check(x.shape[0] <= rows)
    return x


SELECTIONS = {
    "mask": lambda x: (x[x > 0], x[:, x[0] > 0], x.masked_select(x[:, :1] > 0)),
    "nonzero": lambda x: (x.relu().nonzero(), torch.where(x[0] > 0), torch.nonzero_static(x > 0, size=9)),
    "mask beside an index": lambda x: x.view(-1, 2, 4)[x[:, 0] > 0, 1],
    "layers": lambda x: F.layer_norm(F.linear(positive_rows(x), WEIGHT), (5,)).softmax(0),
    "sums over it": lambda x: [(y.sum(0), y.mean(), y.T @ y, y.shape[0]) for y in [positive_rows(x)]],
    "sort and scan": lambda x: x[x > 0].sort().values.cumsum(0).flip(0),
    "twice, and joined": lambda x: torch.cat([positive_rows(positive_rows(x).flip(1)), x[:1], positive_rows(-x)]),
    "put back": lambda x: x.index_put((x[:, 0] > 0,), positive_rows(x) * 2),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], positive_rows(x)[None], positive_rows(x)[None]),
    "unique": lambda x: torch.unique((x * 2).long(), return_inverse=True, return_counts=True),
    "unique rows": lambda x: torch.unique((x[:, :3] > 0).int(), dim=0, return_inverse=True, return_counts=True),
    "unique neighbours": lambda x: torch.unique_consecutive(x.flatten() > 0, return_counts=True),
    "unique of a selection": lambda x: x[x > 0].round().unique(),
    "limits of slices": lambda x: [(x[:n], x[:, n::2], x[x > 0][n:]) for n in [as_limit((x[:, 0] > 0).sum() * 3 - 8)]],
    "repeats": lambda x: at_most(99, x.repeat_interleave((x[:, 0] * 2).clamp(0, 3).long(), 0)),
}


def some_all_and_none(rows):
    x = torch.randn(rows, 8)
    return [(x,), (x.abs(),), (-x.abs(),)]


@pytest.mark.parametrize("name", SELECTIONS)
def test_some_all_or_nothing_is_kept(name):
    first, *others = some_all_and_none(7)
    check(SELECTIONS[name], *first, also=others)


@pytest.mark.parametrize("name", quick(SELECTIONS, "mask", "nonzero", "unique", "sums over it", "limits of slices"))
def test_export_with_a_dynamic_input(name):
    also = [*some_all_and_none(2), *some_all_and_none(30)]
    check_export(SELECTIONS[name], torch.randn(7, 8), dynamic=[{0: Dim("rows", min=2, max=30)}], also=also)


def test_a_selection_from_many_elements():
    check(lambda x: x[x > 1], torch.randn(50_000))


@pytest.mark.parametrize("reader", [lambda y: y[0], lambda y: y.max(), lambda y: y.argmin()])
def test_what_torch_refuses_for_no_elements_fails_the_run(reader):
    traced = Traced(lambda x: reader(x[x > 0]), torch.tensor([-1.0, 2, 3]))
    traced.check()
    with pytest.raises(InputError):
        traced.run((-torch.ones(3),))


def test_two_selections_must_agree_where_the_model_pairs_them():
    traced = Traced(lambda x, y: x[x > 0] + y[y > 0], torch.tensor([1.0, -1, 2]), torch.tensor([3.0, 4, -1, -1]))
    traced.check()
    with pytest.raises(InputError, match=r"size that depends on data|requires"):
        traced.run((torch.ones(3), torch.tensor([3.0, 4, -1, -1])))


def doubled_if_any_is_positive(x):
    kept = x[x > 0]
    torch._check(kept.shape[0] > 0)
    return x * 2 if kept.shape[0] > 0 else x + 1


def summed_in_a_branch(x):
    kept = x[x > 0]
    torch._check(kept.shape[0] > 0)
    total = kept.sum()
    return torch.cond(x[0] < -5, lambda: total * 2, lambda: x.sum())


def checked_in_a_branch(x):
    return torch.cond(x[0] > -5, doubled_if_any_is_positive, torch.neg, (x,))


@pytest.mark.parametrize(
    "function,passing",
    [(doubled_if_any_is_positive, [-1.0, 2]), (summed_in_a_branch, [-9.0, 2]), (checked_in_a_branch, [-9.0, -2])],
)
def test_a_check_is_made_though_no_result_needs_its_selection(function, passing):
    passing = torch.tensor(passing)
    with load(exported_bytes(function, torch.ones(2))) as program:
        assert_matches(program.run(passing), eager(function, [passing]))
        with pytest.raises(InputError, match="size that depends on data"):
            program.run(-torch.ones(2))


def test_a_recurrent_layer_and_a_branch_over_a_selection():
    class Model(nn.GRU):
        def forward(self, x):
            kept = torch.cat([x[:1], positive_rows(x)])
            outputs, last = super().forward(kept[:, None])
            return outputs, torch.cond(kept.shape[0] > 2, lambda: last * 2, lambda: last - 1)

    first, *others = some_all_and_none(6)
    check(Model(8, 4), *first, also=others)


def test_repeats_that_are_negative_or_too_many_fail_the_run():
    x = torch.randn(3, 2)
    traced = Traced(lambda x, times: at_most(9, x.repeat_interleave(times, 0)), x, torch.tensor([4, 0, 5]))
    traced.check()
    for times in ([4, 1, 5], [1 << 32, 0, 1], [2, -1, 2]):
        with pytest.raises(InputError, match=r"negative|\(0 to 9\)"):
            traced.run((x, torch.tensor(times)))


def test_what_data_decides_is_refused_with_the_rewrite():
    with pytest.raises(UnsupportedError, match=r"torch._check\(result.shape"):
        exported_bytes(lambda x, times: x.repeat_interleave(times) * 2, torch.randn(3), torch.arange(3))
    with pytest.raises(ExportError, match=r"Write that with torch\.cond"):
        exported_bytes(lambda x: x * 2 if len(x[x > 0]) > 1 else x, torch.randn(3))
