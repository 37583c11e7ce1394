"""Finding the dynamic sizes from a run's inputs."""

import numpy as np
import pytest

from vkdelegate.runtime import InputError
from vkdelegate.runtime.execution.arguments import solve_sizes
from vkdelegate.serialization.plan import Parameter
from vkdelegate.serialization.symbolic import Symbol


def test_a_size_that_is_not_linear_is_solved_in_the_widest_range():
    symbol = Symbol("n", -(1 << 30), 1 << 30)
    ports = [Parameter("count", "int64", (), symbol.expr // 3 * 2)]
    assert solve_sizes(ports, [np.array(400_000_000)]) == {symbol: 600_000_000}
    with pytest.raises(InputError, match="input 'count' must be"):
        solve_sizes(ports, [np.array(7)])
