"""Turns numbers that are known only in a run into tensors of rank 0, so that the GPU can compute and use them.

They are the results of `item()`, and floats that are made from dynamic sizes. One that sets a shape, or that the
model returns, is left to ExecuTorch.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend.editing import Inserter
from vkdelegate.backend.translator import aten_overload

_aten = torch.ops.aten
_READS = (_aten.item.default, _aten._local_scalar_dense.default)
_ARITHMETIC: dict[Any, Any] = {
    operator.add: _aten.add.Tensor,
    operator.sub: _aten.sub.Tensor,
    operator.mul: _aten.mul.Tensor,
    operator.truediv: _aten.div.Tensor,
    operator.floordiv: _aten.floor_divide.default,
    operator.mod: _aten.remainder.Tensor,
    operator.pow: _aten.pow.Tensor_Tensor,
    operator.neg: _aten.neg.default,
    operator.abs: _aten.abs.default,
    torch.sym_max: _aten.maximum.default,
    torch.sym_min: _aten.minimum.default,
    torch.sym_float: _aten.clone.default,
    **{getattr(torch, f"_sym_{name}"): getattr(_aten, name).default for name in ("sqrt", "sin", "cos", "tanh", "log2")},
}
_COMPARISONS, _CLAMPS = ("eq", "ne", "lt", "le", "gt", "ge"), ("clamp", "clamp_min", "clamp_max")
# The overload that takes a tensor wherever another of the same name takes a number.
_TENSOR_FORMS: dict[Any, Any] = {
    **{
        getattr(_aten, name): getattr(_aten, name).Tensor
        for name in (*_COMPARISONS, *_CLAMPS, "add", "sub", "rsub", "mul", "div", "remainder", "fmod", "masked_fill")
    },
    _aten.pow: _aten.pow.Tensor_Tensor,
    _aten.where: _aten.where.self,
}
_FILLS = {_aten.scalar_tensor: 0, _aten.full: 1, _aten.full_like: 1, _aten.new_full: 2}  # where each has its value


def _is_runtime_number(node: object) -> bool:
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return False
    if not isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat):
        return False
    is_float = isinstance(node.meta["val"], torch.SymFloat)
    return is_float or node.target in _READS or any(map(_is_runtime_number, node.args))


def _can_convert(node: object) -> bool:
    if not isinstance(node, fx.Node) or not _is_runtime_number(node) or node.target in _READS:
        return True
    return node.target in _ARITHMETIC and all(map(_can_convert, node.args))


class _Rewriter(Inserter):
    def __init__(self, user: fx.Node) -> None:
        super().__init__(user)
        examples = [self.result, *(node.meta["val"] for node in user.all_input_nodes)]
        is_double = any(getattr(example, "dtype", None) == torch.float64 for example in examples)
        self._float = torch.float64 if is_double else torch.float32

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if node.meta["val"].dtype == dtype else self.call(_aten._to_copy.default, node, dtype=dtype)

    def tensor(self, number: Any) -> Any:
        example = number.meta["val"] if isinstance(number, fx.Node) else number
        if not isinstance(example, int | float | torch.SymInt | torch.SymFloat):
            return number
        dtype = self._float if isinstance(example, float | torch.SymFloat) else torch.int64
        if not _is_runtime_number(number):
            return self.call(_aten.scalar_tensor.default, number, dtype=dtype)
        if number.target in _READS:
            return self.cast(self.call(_aten.view.default, number.args[0], []), dtype)
        operands = (self.cast(self.tensor(operand), dtype) for operand in number.args)
        return self.call(_ARITHMETIC[number.target], *operands)

    def replacement(self, packet: Any) -> fx.Node:
        user = self.user
        if packet in _FILLS:
            value = self.cast(self.tensor(user.args[_FILLS[packet]]), self.result.dtype)
            zeros = [0 if number == _FILLS[packet] else argument for number, argument in enumerate(user.args)]
            blank = self.call(user.target, *zeros, **{**user.kwargs, "dtype": self.result.dtype})
            return self.call(_aten.copy.default, blank, value)
        operands = [self.tensor(argument) for argument in user.args]
        return self.cast(self.call(_TENSOR_FORMS[packet], *operands), self.result.dtype)


def numbers_to_tensors(program: ExportedProgram) -> ExportedProgram:
    graph, is_changed = program.graph, False
    for user in list(graph.nodes):
        overload = aten_overload(user)
        numbers = [argument for argument in user.args if _is_runtime_number(argument)]
        if overload is None or not numbers or not all(map(_can_convert, numbers)):
            continue
        packet = overload.overloadpacket
        if packet in _FILLS:
            can_rewrite = numbers == [user.args[_FILLS[packet]]]
        else:
            can_rewrite = packet in _TENSOR_FORMS and not user.kwargs
        if can_rewrite:
            replacement = _Rewriter(user).replacement(packet)
            program.graph_signature.replace_all_uses(user.name, replacement.name)
            user.replace_all_uses_with(replacement)
            graph.erase_node(user)
            is_changed = True
    if is_changed:
        for node in reversed(graph.nodes):
            if not node.users and (_is_runtime_number(node) or node.target in _ARITHMETIC):
                graph.erase_node(node)
        program.graph_module.recompile()
    return program
