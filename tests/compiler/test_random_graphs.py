"""Seeded random graphs of views, pointwise operators, reductions and matmuls, at ragged and dynamic sizes."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support import Traced, check, quick

SEEDS = quick(range(40), *range(6))


def random_step(generator, values):
    x = generator.choice(values[-3:])
    a, b = generator.sample(range(3), 2)
    steps = [
        lambda: x.transpose(a, b),
        lambda: x.flip(a),
        lambda: F.pad(x, (2, 1))[..., ::2],
        lambda: F.pad(x.transpose(a, 2), (0, 2), value=0.5)[..., 1:],
        lambda: torch.cat([x, x.cos()], a),
        lambda: x.transpose(a, b).flatten(0, 1)[None],
        lambda: x.reshape(x.shape[a], x.shape[b], -1),
        lambda: x.tanh() + x.flip(b),
        lambda: torch.where(x > x.mean(a, True) + 10, x, x * 0.5),
        lambda: x - x.amax(b, True),
        lambda: x.sum(a, True).expand_as(x) * 0.1 + x,
        lambda: x.softmax(a) + x.cumsum(b) * 0.1,
        lambda: (x @ x.transpose(1, 2) * 0.1).sin(),
        lambda: (x.transpose(1, 2) @ x).relu() * 0.1,
    ]
    # Products square the sizes, so only every third step may be one.
    return generator.choice(steps[:-2] if len(values) % 3 else steps)()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_matches_eager(seed):
    def model(x):
        generator, values = random.Random(seed), [x]
        for _ in range(9):
            values.append(random_step(generator, values))
        return values[-3:]

    sizes = [random.Random(seed * 3 + axis).choice([2, 3, 4, 5, 8, 9]) for axis in range(3)]
    if seed % 2:
        check(model, torch.randn(sizes), tolerance=1e-4)
        return
    traced = Traced(model, torch.randn(sizes[0], 7, sizes[2]), dynamic=({1: Dim.DYNAMIC(min=3, max=12)},))
    (length,) = traced.graph.symbols  # torch.export raises the lower bound where a reshape guards against it
    assert (length.low, length.high) == (4 if seed == 30 else 3, 12)
    traced.check(*((torch.randn(sizes[0], n, sizes[2]),) for n in (length.low, length.high)), tolerance=1e-4)
