"""A row for each group of operators: a function, and its inputs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from support import Traced, check, to_numpy

SPECIAL = torch.tensor([0.0, -0.0, 1e-8, 1e-3, 0.3, 0.5, 0.999, 1, 1.5, 2.5, 7, 13.24, 20, 80, 1e4, math.inf, math.nan])
SPECIAL = torch.cat([SPECIAL, -SPECIAL])
UNARY = (
    "abs neg ceil floor trunc round sqrt rsqrt exp expm1 log log2 log10 log1p erf sin cos tan asin acos atan sinh "
    "cosh tanh asinh acosh atanh sigmoid reciprocal sign relu"
)


def assert_elementwise_close(function, *inputs, absolute=1e-37):
    traced = Traced(function, *inputs)
    for number, (result, expected) in enumerate(zip(traced.run()[0], function(*inputs), strict=True)):
        torch.testing.assert_close(
            torch.from_numpy(result), expected, rtol=1e-5, atol=absolute, equal_nan=True, msg=f"output {number}"
        )


def test_unary_functions_on_special_values():
    assert_elementwise_close(lambda x: [getattr(torch, name)(x) for name in UNARY.split()], SPECIAL)


def test_exponential_and_logarithm_in_double_precision():
    def functions(x):
        return x.exp(), x.log(), x.log2(), x[-1000:-990].log_softmax(0)

    edges = torch.tensor([709.78, 709.79, -708, -800, 1e-310, 1e-300, 1e308, 1 + 1e-12, 1 - 1e-12], dtype=torch.float64)
    x = torch.cat([SPECIAL, edges, randn(2000).double() * torch.logspace(-3, 2, 2000)])
    for result, expected in zip(Traced(functions, x).run()[0], functions(x), strict=True):
        torch.testing.assert_close(torch.from_numpy(result), expected, rtol=1e-15, atol=0, equal_nan=True)


def test_activations_on_special_values():
    def activations(x):
        return F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.elu(x), F.leaky_relu(x), F.hardswish(x)

    assert_elementwise_close(activations, SPECIAL[SPECIAL.isfinite()], absolute=1e-6)


def test_binary_functions_on_special_values():
    def binary(a, b):
        quotients = (torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc"))
        return (
            a**b,
            torch.maximum(a, b),
            torch.minimum(a, b),
            a.fmod(b),
            a % b,
            torch.atan2(a, b),
            a < b,
            a != b,
            *quotients,
        )

    values = torch.tensor([0.0, 1, -1, 2, -2, 3, -7, 0.5, 6, math.inf, -math.inf, math.nan])
    assert_elementwise_close(binary, values[:, None], values[None, :])


def test_a_choice_written_by_hand_keeps_nan():
    assert_elementwise_close(lambda x: (torch.where(x < 0, 0, x), x * 0, x - x), SPECIAL)


def test_sine_and_cosine_far_from_zero():
    assert_elementwise_close(lambda x: (x.sin(), x.cos()), torch.linspace(-2e5, 2e5, 999), absolute=1e-6)


ROWS = {
    "integer division": (
        lambda a, b: (a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc"), a / b, a ** b.abs()),
        lambda: (torch.tensor([[-7], [7], [0], [6]]), torch.tensor([3, -3, 1, 2])),
    ),
    "bits": (
        lambda a, b: (a & b, a | b, a ^ b, ~a, a << 3, a >> 2, a + b, a * b, -a),
        lambda: (randint(-128, 127, (19,), dtype=torch.int8), randint(-128, 127, (19,), dtype=torch.int8)),
    ),
    "promotion": (
        lambda i, f, b: (i + f, i * 2.5, b + b, b * i, i > 0.5, torch.where(b, i, f), i.float().sum(), b.sum()),
        lambda: (randint(-5, 5, (7,), dtype=torch.int32), randn(7), randn(7) > 0),
    ),
    "int32": (
        lambda i: (i.abs(), torch.full_like(i, 3), i > 0, torch.remainder(i, 3)),
        lambda: (torch.tensor([-7, 0, 5], dtype=torch.int32),),
    ),
    "64 bits": (
        lambda i, d: (i + 1, i * 3, (d + 1e-12 - 1) * 1e12, d.sum(), d @ d),
        lambda: (torch.tensor([2**40, -(2**50)]), torch.ones(3, dtype=torch.float64)),
    ),
    "integer steps between fractional ends": (
        lambda end: (torch.linspace(4.3, -2.7, 50, dtype=torch.int64), torch.linspace(0.9, end, 9, dtype=torch.int32)),
        lambda: (torch.tensor(7.8),),
    ),
    "widened integers against constants": (
        lambda i, x: (i.long() < 2, i.long() >= 0, i.long().clamp(-1, 2), i.long().abs() % 3, x[torch.arange(5)]),
        lambda: (torch.tensor([-3, 0, 1, 2, 70], dtype=torch.int32), randn(5, 8)),
    ),
    "views": (
        lambda x: (
            x.permute(2, 0, 1).reshape(6, 20),
            x[1:, ::2, -4:],
            x[:, -1].flip(0, 1),
            x.unsqueeze(1).expand(4, 3, 5, 6) + 1,
            x.repeat(2, 1, 2, 1),
            x.diagonal(1, 0, 2),
            *x.split([1, 4], 1),
        ),
        lambda: (randn(4, 5, 6),),
    ),
    "padding": (
        lambda x: (
            [F.pad(x, (2, 1, 1, 3), mode) for mode in ("reflect", "replicate", "circular")]
            + [F.pad(x, (1, -2), value=7)]
        ),
        lambda: (randn(1, 2, 5, 6),),
    ),
    "concatenation": (
        lambda a, b: (
            torch.cat([a, b, a * 2], 1),
            torch.cat([a > 0, b > 0], 1),
            torch.stack([a + n for n in range(11)]),
        ),
        lambda: (randn(3, 8), randn(3, 5)),
    ),
    "creation": (
        lambda x: (
            x + torch.arange(5),
            torch.full((2, 3), 7),
            torch.arange(1, 3, 0.5) * x[:4],
            x.masked_fill(x > 0, -math.inf),
        ),
        lambda: (randn(5),),
    ),
    "gathers": (
        lambda x, i: (F.embedding(i, x[0]), x.index_select(1, i[0]), x[:, i - 4], x[i % 3, :, i], x[0].gather(0, i)),
        lambda: (randn(3, 4, 8), randint(0, 4, (2, 5))),
    ),
    "reductions": (
        lambda x: (
            x.sum((0, 2)),
            x.mean(1, True),
            x.amax(0),
            *x.min(2),
            x.argmax(),
            x.var(1),
            x.prod(0),
            (x > 2).any(1),
        ),
        lambda: (randn(3, 40, 12),),
    ),
    "pooling": (
        lambda x: (
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(x, 2, ceil_mode=True),
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.max_pool3d(x, 2),
        ),
        lambda: (randn(2, 8, 10, 7),),
    ),
    "group and instance norm": (
        lambda x, w: (F.group_norm(x, 2, w, w), F.instance_norm(x, weight=w)),
        lambda: (randn(2, 6, 5, 4) + 1, randn(6)),
    ),
    "short sorts": (
        lambda x, i: (*x.sort(1), *i.sort(dim=0, descending=True, stable=True), *x.topk(3, largest=False)),
        lambda: (randn(3, 40).index_fill(1, torch.tensor([7]), math.nan), randint(0, 5, (33, 2))),
    ),
    "long sort": (lambda i: i.sort(stable=True), lambda: (randint(0, 900, (5, 1001), dtype=torch.int32),)),
    "scatters": (
        lambda x, i, v: (
            x.scatter(1, i, v),
            x.scatter(0, i[:2] % 3, 7),
            x.scatter_add(1, i, v),
            *(x.scatter_reduce(1, i, v, how, include_self=False) for how in ("mean", "amax", "prod")),
            x.index_put((i[0] % 3, -i[1]), v[0], accumulate=True),
            x.index_put((x > 0,), v[0, 0]),
            x.masked_scatter(x > 0, v.repeat(2, 1)),
        ),
        lambda: (randn(3, 6), randint(0, 6, (3, 5)), randn(3, 5)),
    ),
    "masks beside other indices": (
        lambda x, m, i: (
            x.index_put((m, i), x[0, :2]),
            x.index_put((m, i[:1]), torch.tensor(7.0), accumulate=True),
            x.index_put((m, x[0, :, 0] == x[0, :, 0].max()), x[1, 1]),
            x.index_put((m & ~m, i[0]), x[0, 0]),
        ),
        lambda: (randn(4, 5, 3), torch.tensor([False, True, False, True]), torch.tensor([4, -2])),
    ),
    "long scatter": (
        lambda x, i, v: x.index_add(0, i, v),
        lambda: (randn(9000, 4), randint(0, 9000, (600,)) // 50 * 50, randn(600, 4)),
    ),
    "resizing": (
        lambda x: (
            F.interpolate(x[0], 11, mode="linear"),
            F.interpolate(x[None], (2, 4, 7), mode="trilinear", align_corners=True),
            F.interpolate(x, scale_factor=(1.5, 0.7), mode="bicubic"),
            F.interpolate(x, (7, 4), mode="nearest-exact"),
            F.interpolate(x, (4, 20), mode="bicubic", antialias=True),
            F.interpolate(x, scale_factor=0.4, mode="bilinear", antialias=True),
        ),
        lambda: (randn(2, 3, 13, 11),),
    ),
    "running extremes, ranks and counts": (
        lambda x, y: (*x.cummax(1), *x.cummin(0), *y.kthvalue(3), x.nan_to_num().histc(4, -2, 2), y.histc(5)),
        lambda: (randn(4, 9).round().index_fill(1, torch.tensor([4, 7]), torch.nan), randn(3, 8)),
    ),
    "log gamma": (
        lambda x, special: (x.lgamma(), (x.abs() / 20 + 1).lgamma(), (x * 1e4).abs().lgamma(), special.lgamma()),
        lambda: (randn(500) * 6, torch.tensor([0, -3, 1, 2, 1e-30, torch.inf, -torch.inf, torch.nan])),
    ),
    "running log of a sum": (
        lambda x: (x.logcumsumexp(1), (x * 100).logcumsumexp(0)),
        lambda: (randn(5, 300).index_fill(1, torch.tensor([0, 1, 7]), -torch.inf),),
    ),
    "constants in float64, and windows": (
        lambda x: (x + (1e4 ** -(torch.arange(6, dtype=torch.float64) / 6)).sin().float(), x * torch.kaiser_window(6)),
        lambda: (randn(3, 6),),
    ),
    "complex arithmetic": (
        lambda x, a: (
            torch.view_as_real(torch.view_as_complex(x) * torch.polar(a.abs(), a)[None].conj() * (1 - 2j)),
            (torch.complex(a, a[:1]) + torch.view_as_complex(x)).sum(0).abs(),
            torch.cat([torch.complex(a, x[0, ..., 0]) * a] * 2).imag,
        ),
        lambda: (randn(2, 3, 4, 2), randn(3, 4)),
    ),
    "resampling": (
        lambda x, grid: (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (7, 4)),
            F.interpolate(x, (9, 4), mode="bilinear"),
            F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
            F.grid_sample(x, grid, align_corners=False),
            F.grid_sample(x, grid, "nearest", "border", True),
            F.grid_sample(x, grid, "bicubic", "reflection", False),
            F.fold(F.unfold(x, 2, padding=1), (5, 6), 2, padding=1),
        ),
        lambda: (randn(2, 3, 5, 6), randn(2, 4, 3, 2)),
    ),
    "distances and bags": (
        lambda x, i: (torch.cdist(x, x[:3], 3), F.pdist(x), *(F.embedding_bag(i, x, mode=m) for m in ("mean", "max"))),
        lambda: (randn(6, 4), randint(0, 6, (3, 2))),
    ),
    "outside Core ATen": (
        lambda x: (
            *x.median(1),
            *torch.var_mean(x, 0),
            *F.adaptive_max_pool2d(x[None], (2, 3), return_indices=True),
            x.unfold(1, 3, 2),
            torch.hypot(x, x[0]).copysign(x[1]).fmax(x.exp2()),
            torch.bucketize(x, torch.arange(-1, 1, 0.3)),
            x.diagonal_scatter(x[0, :4], 3),
            torch.addmv(x[:, 0], x, x[1]),
        ),
        lambda: (randn(5, 7),),
    ),
    "the gradient of max pooling": (
        lambda x: torch.ops.aten.max_pool2d_with_indices_backward(
            x[..., :3, :3], x, [3, 3], [2, 2], [1, 1], [1, 1], False, F.max_pool2d(x, 3, 2, 1, return_indices=True)[1]
        ),
        lambda: (randn(2, 3, 5, 6),),
    ),
    "bags whose last offset is not the end": (
        lambda table, ids, offsets: [
            F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True) for mode in ("sum", "mean", "max")
        ],
        lambda: (randn(9, 4), randint(9, (7,)), torch.tensor([0, 2, 5])),
    ),
    "bilinear": (
        lambda x, y, w, b: (F.bilinear(x, y, w, b), F.bilinear(x[0, 0], y[0, 0], w), F.bilinear(x[0], y[0], w[:1])),
        lambda: (randn(2, 3, 5), randn(2, 3, 7), randn(6, 5, 7), randn(6)),
    ),
    "rank 0 and rank 9": (
        lambda s, x: (s * 2, s.softmax(0), (x + s).transpose(0, 8).sum(3)),
        lambda: (torch.tensor(3.0), randn(2, 1, 2, 3, 1, 2, 1, 2, 3)),
    ),
    "empty tensors": (
        lambda e, x: (e + 1, e.sum(0), e.t() @ e, torch.cat([e, x]), e @ x.t()),
        lambda: (randn(0, 3), randn(2, 3)),
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_operators_match_eager(name):
    function, inputs = ROWS[name]
    check(function, *inputs())


@pytest.mark.parametrize("ends", [[0, 3, 3, 5], [70, 70, 71, 205]])
def test_each_group_of_rows_is_multiplied_by_its_own_matrix(ends):
    x, ends = randn(ends[-1], 16).bfloat16(), torch.tensor(ends, dtype=torch.int32)
    check(lambda x, w, ends: F.grouped_mm(x, w.mT, offs=ends), x, randn(4, 24, 16).bfloat16(), ends, tolerance=1e-3)


def test_batch_norm_uses_its_statistics():
    layer = nn.BatchNorm2d(6)
    for vector in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        vector.data.uniform_(0.5, 2)
    check(layer, randn(2, 6, 3, 3))


def test_half_rounds_to_nearest_even():
    x = torch.cat([randn(4096) * 10 ** torch.linspace(-9, 5, 4096), torch.tensor([2049.0, 2051, 65519, 65520, 1e9])])
    for result, dtype in zip(Traced(lambda x: (x.half(), x.bfloat16()), x).run()[0], (torch.half, torch.bfloat16)):
        assert result.tobytes() == to_numpy(x.to(dtype)).tobytes()
