import numpy as np
import pytest

from vkdelegate.runtime import InputError
from vkdelegate.runtime.chat import render_chat
from vkdelegate.runtime.sampling import Sampler
from vkdelegate.serialization.text_model import TextModel


@pytest.mark.parametrize(
    "options,shares",
    [
        ((1, None, None), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, None, None), np.array([1, 16, 4, 9]) / 30),
        ((None, 2, None), [0, 4 / 7, 0, 3 / 7]),
        ((None, None, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_tokens_are_drawn_in_proportion(options, shares):
    sampler, logits = Sampler(*options, seed=0), np.log([0.1, 0.4, 0.2, 0.3])
    counts = np.bincount([sampler.pick(logits) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, shares, atol=0.025)


def test_a_chat_template_cannot_leave_the_sandbox():
    model = TextModel(8, [], None, "{{ messages.__class__.__mro__[1].__subclasses__() }}", {})
    with pytest.raises(InputError, match="unsafe"):
        render_chat(model, [])
