import pytest
import torch

from support import TOLERANCE, assert_matches


def test_one_wrong_element_among_many_is_noticed():
    expected = torch.randn(131, 136)
    result = expected.numpy().copy()
    result[7, 9] += 0.25
    with pytest.raises(AssertionError, match="one element"):
        assert_matches([result], expected, TOLERANCE["fp16"])
