"""Attention that a model spells out becomes one kernel, and no mask grows to the size of the scores."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support import Traced, check_export, check_templates, minimum_target
from vkdelegate.compiler.ir.expressions import loads
from vkdelegate.compiler.ir.primitives import Attention

BATCH, HEADS, QUERIES, KEYS, SIZE = 4, 3, 9, 13, 8


def operands(queries=QUERIES, keys=KEYS):
    return [torch.randn(BATCH, HEADS, rows, SIZE) for rows in (queries, keys, keys)]


def padding(keys=KEYS):
    """The first text is all padding."""
    return (torch.arange(keys) < torch.tensor([0, 1, 5, keys])[:, None])[:, None, None]


def attentions(traced):
    kernels = (kernel.primitive for wave in traced.planner().waves for kernel in wave)
    return [kernel for kernel in kernels if isinstance(kernel, Attention)]


def spelled(score):
    return lambda q, k, v, *others: score(q @ k.mT, *others).softmax(-1) @ v


def windowed(scores, bias, mask):
    """As in Swin, where each of an image's two windows has a mask."""
    return ((scores + bias).view(-1, 2, HEADS, QUERIES, KEYS) + mask).view(scores.shape)


FUSED = {
    "plain": (lambda s: s,),
    "scaled": (lambda s: 0.5 * s / 3,),
    "bias first": (lambda s, bias: (bias + s) / 4, torch.randn(HEADS, QUERIES, KEYS)),
    "integer bias": (lambda s, bias: s + bias, torch.arange(KEYS) // 5),
    "windows": (windowed, torch.randn(HEADS, QUERIES, KEYS), torch.randn(2, 1, QUERIES, KEYS)),
    "a hidden row is NaN": (lambda s, mask: s.masked_fill(~mask, -math.inf), padding()),
    "a filled row is even": (lambda s, mask: torch.where(mask, s, -1e4), padding()),
    "bias and fill": (lambda s, bias, mask: (s + bias).masked_fill(~mask, -3e38), torch.randn(KEYS), padding()),
}
APART = {
    "not linear": (torch.tanh,),
    "scaled by a tensor": (lambda s, scale: s * scale, torch.rand(HEADS, 1, 1)),
    "scaled after the fill": (lambda s, mask: s.masked_fill(~mask, -9.0) / 4, padding()),
    "a bias like the fill": (lambda s, bias: (s + bias).masked_fill(bias < -9, -2.0), torch.full((KEYS,), -2.0)),
    "broadcast": (lambda s, bias: s + bias, torch.randn(2, 1, 1, 1, KEYS)),
    "read twice": (lambda s: s + s,),
    "too many biases": (lambda s, a, b, c: s + a + b + c, *torch.randn(3, KEYS)),
}


@pytest.mark.parametrize("name", [*FUSED, *APART])
def test_spelled_attention(name):
    score, *others = (FUSED | APART)[name]
    traced = Traced(spelled(score), *operands(), *others)
    assert len(attentions(traced)) == (name in FUSED)
    traced.check(target=minimum_target())


def test_a_softmax_along_the_queries_or_weights_that_are_returned_stay_apart():
    def with_weights(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    for model in (lambda q, k, v: (q @ k.mT).softmax(2) @ v, with_weights):
        traced = Traced(model, *operands())
        assert not attentions(traced)
        traced.check()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_kernel_replaces_a_hidden_score(precision):
    q, k, v = operands()
    k[:3, :, -1] = math.nan
    check_templates(spelled(FUSED["a hidden row is NaN"][0]), q / 4, k, v, padding(), precision=precision)


def test_split_keys_that_are_all_hidden_give_nan():
    Traced(spelled(FUSED["a hidden row is NaN"][0]), *operands(1, 1100), padding(1100)).check()


def test_packed_and_scaled_queries_are_read_in_place_at_any_length():
    def model(packed, mask):
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        return ((q * SIZE**-0.5) @ k.mT + mask).softmax(-1) @ v

    def inputs(length):
        return torch.randn(2, length, 3, HEADS, SIZE), torch.randn(2, 1, 1, length)

    length = Dim("length", max=40)
    dynamic = [{1: length}, {3: length}]
    assert attentions(Traced(model, *inputs(9), dynamic=dynamic))[0].queries.body.tensor.shape[2:] == (3, HEADS, SIZE)
    check_export(model, *inputs(9), dynamic=dynamic, also=[inputs(1), inputs(40)])


def test_a_mask_that_layers_share_is_read_at_its_own_size():
    def model(q, k, v, mask):
        shared = (torch.arange(QUERIES)[:, None] >= 0) & mask
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v, shared), k, v, shared)

    traced = Traced(model, *operands(), padding())
    assert [load.tensor.shape[:3] for x in attentions(traced) for load in loads(x.bias.body)] == [(BATCH, 1, 1)] * 2
    traced.check()


@pytest.mark.parametrize("first,is_masked", [(0, False), (-1, True)])
def test_a_mask_that_hides_nothing_is_dropped(first, is_masked):
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, (torch.arange(KEYS) + first).expand(QUERIES, -1) >= 0)

    traced = Traced(model, *operands())
    assert [attention.bias is not None for attention in attentions(traced)] == [is_masked]
    traced.check()
