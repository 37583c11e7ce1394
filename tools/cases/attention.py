import torch
from torch.nn import functional

from vkdelegate.tools.cases import Cases


def cases(large: bool) -> Cases:
    def causal(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    query, key, value = torch.randn(3, 1, 12, 512, 64) if large else torch.randn(3, 1, 2, 21, 12)
    yield "attention", causal, [query, key, value]
    if large:
        yield "attention_decode", functional.scaled_dot_product_attention, [query[:, :, :1].clone(), key, value]
