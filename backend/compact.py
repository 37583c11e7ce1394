"""Keeps a model's weights as its checkpoint has them, in 16 bits or as codes, while the model computes in single.

Each weight is expanded where it is used, so that only one is at its full size at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torchao.quantization  # noqa: F401  (registers dequantize_affine)
from torch import fx
from torch.export import ExportedProgram
from torch.nn.utils import parametrize

_WIDENED = "vkdelegate_widened"
_SIXTEEN_BITS = (torch.float16, torch.bfloat16)
_LARGE_ELEMENTS = 1 << 16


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

    def dequantized(self) -> torch.Tensor:
        weight: torch.Tensor = torch.ops.torchao.dequantize_affine(*self.arguments(self.codes, self.scales, self.zeros))
        return weight


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def expand_on_use(module: torch.nn.Module, name: str, expander: torch.nn.Module) -> None:
    """The module's class keeps its name, by which `fp32_modules` may mean it."""
    kind = type(module)
    parametrize.register_parametrization(module, name, expander, unsafe=True)
    type(module).__module__, type(module).__qualname__ = kind.__module__, kind.__qualname__


def _own_parameters(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, torch.nn.Parameter]]:
    for module in list(model.modules()):
        yield from ((module, name, weight) for name, weight in list(module.named_parameters(recurse=False)))


def compute_in_single(model: torch.nn.Module) -> None:
    """As `model.float()`, but large weights stay as they are, which may be mapped from their file."""
    for module, name, weight in _own_parameters(model):
        if weight.dtype in _SIXTEEN_BITS and weight.numel() >= _LARGE_ELEMENTS:
            expand_on_use(module, name, _Widen())
        elif weight.is_floating_point():
            weight.data = weight.data.float()
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.float()


def widened_weight(node: fx.Node) -> fx.Node:
    """The input in 16 bits that `node` widens, or else `node`."""
    is_cast = node.target is torch.ops.aten.to.dtype and node.meta["val"].dtype == torch.float32
    source = node.all_input_nodes[0] if is_cast else node
    return source if source.op == "placeholder" and source.meta["val"].dtype in _SIXTEEN_BITS else node


def mark_widened(program: ExportedProgram) -> None:
    """Have the weights that are only ever widened stored as if they had been in single all along."""
    for node in program.graph.nodes:
        if node.target is torch.ops.aten._assert_tensor_metadata.default and node.args[0].op == "placeholder":
            program.graph.erase_node(node)
    for node in program.graph.nodes:
        if node.name in program.graph_signature.inputs_to_parameters:
            for cast in [user for user in node.users if not user.users and widened_weight(user) is node]:
                program.graph.erase_node(cast)
            if node.users and all(widened_weight(user) is node for user in node.users):
                node.meta["custom"] = {**node.meta.get("custom", {}), _WIDENED: True}
    program.graph_module.recompile()


def is_widened(node: fx.Node) -> bool:
    return _WIDENED in (node.meta.get("custom") or {})
