"""Keeps a model's weights as its checkpoint has them, in 16 bits or as codes, while the model computes in single.

Each weight is expanded where it is used, so that only one is at its full size at a time.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torchao.quantization  # noqa: F401  (registers dequantize_affine)
from torch import fx
from torch.export import ExportedProgram
from torch.nn.utils import parametrize

from vkdelegate.backend.translator import operator_name

_CASTS = ("aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default")
_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Codes:
    """A quantized weight, `(codes - zeros) * scales`, with one scale and zero point for each group along a row."""

    codes: torch.Tensor  # int8
    scales: torch.Tensor
    zeros: torch.Tensor  # int8
    bits: int

    def arguments(self, codes: object, scales: object, zeros: object) -> tuple[object, ...]:
        """Those of torchao's `dequantize_affine`, with stand-ins for the three tensors."""
        block = [size // groups for size, groups in zip(self.codes.shape, self.scales.shape)]
        limit = 1 << self.bits - 1
        return codes, block, scales, zeros, torch.int8, -limit, limit - 1, self.scales.dtype

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, rows: torch.Tensor) -> "Codes":
        return Codes(self.codes[rows], self.scales[rows], self.zeros[rows], self.bits)

    def dequantized(self) -> torch.Tensor:
        weight: torch.Tensor = torch.ops.torchao.dequantize_affine(*self.arguments(self.codes, self.scales, self.zeros))
        return weight


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


class _Dequantize(torch.nn.Module):
    def __init__(self, weight: Codes) -> None:
        super().__init__()
        self.scales, self.zeros, self._bits = _frozen(weight.scales), _frozen(weight.zeros), weight.bits

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        return Codes(codes, self.scales, self.zeros, self._bits).dequantized()


def _frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


def hold_compactly(weight: torch.Tensor | Codes, places: Iterable[tuple[torch.nn.Module, str]]) -> None:
    """Make `weight` the parameter of this name in each of these modules. They read it in single."""
    parameter = _frozen(weight.codes if isinstance(weight, Codes) else weight)
    expander = _Dequantize(weight) if isinstance(weight, Codes) else _Widen()
    for module, name in places:
        kind = type(module)
        setattr(module, name, parameter)
        parametrize.register_parametrization(module, name, expander, unsafe=True)
        # That has made a subclass, and `fp32_modules` may mean the class by its name.
        type(module).__module__, type(module).__qualname__ = kind.__module__, kind.__qualname__


def widened_weight(node: fx.Node) -> fx.Node:
    """The input in 16 bits that `node` widens, or else `node`."""
    is_cast = node.target is torch.ops.aten.to.dtype and node.meta["val"].dtype == torch.float32
    source = node.all_input_nodes[0] if is_cast else node
    return source if source.op == "placeholder" and source.meta["val"].dtype in _SIXTEEN_BITS else node


def drop_idle_expansions(program: ExportedProgram) -> None:
    """A trace expands a weight even to read its dtype, and checks the dtype of each that it widens."""
    for node in reversed(program.graph.nodes):
        is_on_held = node.op == "call_function" and any(map(_is_held, node.all_input_nodes))
        if is_on_held and not node.users:
            program.graph.erase_node(node)
    program.graph_module.recompile()


def _is_held(node: fx.Node) -> bool:
    """By its name, which is all that survives ExecuTorch's further traces."""
    return node.op == "placeholder" and "_parametrizations_" in node.name and node.name.endswith("_original")


def is_widened(node: fx.Node) -> bool:
    """Whether it is held in 16 bits and only ever widened, and so is stored as if it had been single all along."""
    is_narrow = _is_held(node) and node.meta["val"].dtype in _SIXTEEN_BITS
    return is_narrow and all(operator_name(x) in _CASTS and x.meta["val"].dtype == torch.float32 for x in node.users)
