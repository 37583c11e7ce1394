"""Seeded random graphs of views, pointwise operators, reductions, matmuls and state, at ragged and dynamic sizes."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support import Traced, assert_matches, check, exported_bytes, load_stored, quick, to_numpy
from vkdelegate.runtime import load
from vkdelegate.serialization.symbolic import evaluate

SEEDS = quick(range(40), *range(6))


def random_step(generator, values, extra_steps=lambda x, a, b: []):
    x = generator.choice(values[-3:])
    a, b = generator.sample(range(3), 2)
    steps = [
        *extra_steps(x, a, b),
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
    margins = [condition.margin for condition in traced.graph.conditions]  # and rules out others in between
    allowed = [n for n in range(length.low, 13) if all(evaluate(margin, {length: n}) >= 0 for margin in margins)]
    traced.check(*((torch.randn(sizes[0], n, sizes[2]),) for n in (allowed[0], allowed[-1])), tolerance=1e-4)


class RandomModel(torch.nn.Module):
    """Also has long chains of views, values far from 0 and 1, two inputs and state."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("history", torch.ones(5))

    def forward(self, x, y, position):
        generator, values = random.Random(self.seed), [x, y, x - 2 * y]

        def shuffled(x, a, b):
            for _ in range(generator.randrange(3, 9)):
                x = x.transpose(a, b).reshape(x.shape)
            return x

        def extra_steps(x, a, b):
            return 2 * [
                lambda: shuffled(x, a, b),
                lambda: F.layer_norm(x * 300 + 2000, x.shape[1:], eps=1e4),
                lambda: (x + 30).softmax(a) + (x * 1e-6).sum(b, True) * 1e5,
                lambda: x + self.total.add_(x.tanh().mean()),
                lambda: x * self.history.index_copy_(0, position, x.flatten()[:1].cos()).mean(),
            ]

        for _ in range(9):
            values.append(random_step(generator, values, extra_steps))
        return *values[-2:], self.history + self.total


@pytest.mark.parametrize("seed", quick(range(30), *range(3)))
def test_random_model_with_state_matches_eager(seed):
    sizes = [random.Random(seed * 3 + axis).choice([3, 4, 5, 8, 9]) for axis in range(3)]
    model, example = RandomModel(seed), torch.randn(sizes)
    data = exported_bytes(copy.deepcopy(model), example, example, torch.tensor([0]), targets=())
    with (load_stored if seed % 2 else load)(data) as program:
        for step in range(3):
            inputs = *torch.randn(2, *sizes), torch.tensor([step * 2])
            assert_matches(program.run(*map(to_numpy, inputs)), model(*inputs), 1e-4)
