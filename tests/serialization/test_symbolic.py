import random

import pytest

from vkdelegate.compiler.ir.positions import Index
from vkdelegate.serialization import postfix
from vkdelegate.serialization.symbolic import Symbol, at_least, bounds, evaluate, maximum, minimum

S, T = Symbol("s0", 1, 12), Symbol("s1", 3, 7)
s, t = S.expr, T.expr


def random_pair(generator, leaves, depth):
    """An expression, and a function that computes it with plain integers."""
    if not depth or generator.random() < 0.15:
        leaf = generator.choice([*leaves, generator.randint(-3, 9)])
        return (leaf, lambda _: leaf) if isinstance(leaf, int) else (leaf.expr, lambda values: values[leaf])
    (a, f), (b, g) = (random_pair(generator, leaves, depth - 1) for _ in range(2))
    d = generator.choice([2, 3, 4, 8, 16, s, t, s * t, 4 * s, s + 1, 2 * t + 2, (s + 1) // 2, (s + 3) // 2 * t])
    return generator.choice(
        [
            lambda: (a + b, lambda v: f(v) + g(v)),
            lambda: (a - b, lambda v: f(v) - g(v)),
            lambda: (a * d + b, lambda v: f(v) * evaluate(d, v) + g(v)),
            lambda: (a // d, lambda v: f(v) // evaluate(d, v)),
            lambda: (a % d, lambda v: f(v) % evaluate(d, v)),
            lambda: (a // d, lambda v: f(v) // evaluate(d, v)),
            lambda: (minimum(a, b), lambda v: min(f(v), g(v))),
            lambda: (maximum(a, d), lambda v: max(f(v), evaluate(d, v))),
        ]
    )()


@pytest.mark.parametrize("seed", range(4))
def test_simplification_bounds_and_proofs_hold_for_all_values(seed):
    generator = random.Random(seed)
    indices = [Index("i", s), Index("j", 8), Index("k", s * t), Index("l", (s + 1) // 2)]
    for _ in range(300):
        expression, compute = random_pair(generator, [S, T, *indices], 3)
        low, high = bounds(expression)
        proven = [limit for limit in (s - 1, t, s * t, (s + 1) // 2 - 1) if at_least(limit, expression)]
        for _ in range(8):
            values = {symbol: generator.randint(symbol.low, symbol.high) for symbol in (S, T)}
            values |= {index: generator.randrange(evaluate(index.size, values)) for index in indices}
            actual = compute(values)
            assert evaluate(expression, values) == actual and low <= actual <= high, expression
            assert all(actual <= evaluate(limit, values) for limit in proven), expression


def test_splitting_and_joining_an_index_cancels():
    flat, i, j = Index("flat", s * 64).expr, Index("i", t).expr, Index("j", s).expr
    assert (flat // 64) * 64 + flat // 8 % 8 * 8 + flat % 8 == flat
    assert ((i * s + j) // s, (i * s + j) % s) == (i, j)


def test_sizes_survive_a_file():
    sizes = (7, s, 2 * s * t - 1, (s + 1) // 2, minimum(s, t), maximum(s - 4, 0))
    assert postfix.decode_sizes(postfix.encode_sizes(sizes, (S, T)), (S, T)) == sizes
