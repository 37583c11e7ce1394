"""`topk` by selection. Its ties go to the lower position, as in a stable sort."""

import pytest
import torch
from torch.export import Dim

from support import Traced, assert_matches, check


def test_a_vocabulary_takes_few_dispatches():
    traced = Traced(lambda x: x.topk(50), torch.randn(1, 128_256))
    traced.check()
    assert len(traced.kernels()) <= 7


@pytest.mark.parametrize("largest", [True, False])
def test_ties_infinities_and_nans(largest):
    x = torch.randint(0, 5, (4, 1003)).float()
    x[0, ::2], x[1, :900], x[1, 900:], x[2], x[3, 1:] = torch.nan, torch.nan, torch.inf, -torch.inf, torch.nan
    expected = [part[:, :7] for part in x.sort(descending=largest, stable=True)]
    assert_matches(Traced(lambda x: x.topk(7, largest=largest), x).run()[0], expected)


def test_integers_along_a_dynamic_first_axis():
    def shuffled(length):
        return (torch.randperm(length * 3).view(length, 3),)

    dynamic = [{0: Dim("length", min=6, max=700)}]
    check(lambda x: x.topk(5, 0), *shuffled(300), dynamic=dynamic, also=[shuffled(6), shuffled(31), shuffled(700)])
