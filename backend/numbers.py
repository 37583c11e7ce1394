"""Turns numbers that are known only in a run into tensors of rank 0, so that the GPU can compute and use them.

They are the results of `item()`, and floats that are made from dynamic sizes. An integer that sets a shape or a
position stays an `item()`, which the runtime passes from one partition to the next.
"""

import operator
from functools import reduce
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.graph import magic_methods

from vkdelegate.backend.editing import Inserter
from vkdelegate.backend.translator import aten_overload, is_size_check

_aten = torch.ops.aten
_READS = (_aten.item.default, _aten._local_scalar_dense.default)
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_COMPARISONS, _CLAMPS = ("eq", "ne", "lt", "le", "gt", "ge"), ("clamp", "clamp_min", "clamp_max")
_ARITHMETIC: dict[Any, Any] = {
    **{getattr(operator, name): getattr(_aten, name).Tensor for name in _COMPARISONS},
    operator.and_: _aten.bitwise_and.Tensor,
    operator.or_: _aten.bitwise_or.Tensor,
    torch.sym_ite: _aten.where.self,
    torch.sym_not: _aten.logical_not.default,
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
    if not isinstance(node.meta.get("val"), _SYMBOLIC):
        return False
    is_float = isinstance(node.meta["val"], torch.SymFloat)
    return is_float or node.target in _READS or any(map(_is_runtime_number, node.args))


def _is_comparison(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.SymBool) and node.target in _ARITHMETIC


def _can_convert(node: object) -> bool:
    if not isinstance(node, fx.Node) or not _is_runtime_number(node) or node.target in _READS:
        return True
    return node.target in _ARITHMETIC and all(map(_can_convert, node.args))


class _Rewriter(Inserter):
    def __init__(self, user: fx.Node) -> None:
        super().__init__(user)
        examples = [self.result, *(node.meta.get("val") for node in user.all_input_nodes)]
        is_double = any(getattr(example, "dtype", None) == torch.float64 for example in examples)
        self._float = torch.float64 if is_double else torch.float32

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if node.meta["val"].dtype == dtype else self.call(_aten._to_copy.default, node, dtype=dtype)

    def tensor(self, number: Any) -> Any:
        example = number.meta["val"] if isinstance(number, fx.Node) else number
        if not isinstance(example, int | float | _SYMBOLIC):
            return number
        is_float = isinstance(example, float | torch.SymFloat)
        dtype = self._float if is_float else torch.bool if isinstance(example, bool | torch.SymBool) else torch.int64
        if not _is_runtime_number(number) and not _is_comparison(number):
            return self.call(_aten.scalar_tensor.default, number, dtype=dtype)
        if number.target in _READS:
            at_read = Inserter(number)  # the model may write to the tensor afterwards
            element = at_read.call(_aten.clone.default, at_read.call(_aten.view.default, number.args[0], []))
            return element if element.meta["val"].dtype == torch.float64 else self.cast(element, dtype)
        operands = list(map(self.tensor, number.args))
        if number.target is torch.sym_ite:
            return self.call(_ARITHMETIC[number.target], *operands)
        common = reduce(torch.promote_types, (operand.meta["val"].dtype for operand in operands), dtype)
        return self.call(_ARITHMETIC[number.target], *(self.cast(operand, common) for operand in operands))

    def own_item(self, number: fx.Node) -> fx.Node:
        """The same number as an `item()` that only this user reads."""
        tensor = self.tensor(number)
        with number.graph.inserting_before(self.user):
            item = number.graph.call_function(_aten._local_scalar_dense.default, (tensor,))
        item.meta = {key: value for key, value in number.meta.items() if key != "unbacked_bindings"}
        return item

    def replacement(self, packet: Any) -> fx.Node:
        user = self.user
        if packet in _FILLS:
            value = self.cast(self.tensor(user.args[_FILLS[packet]]), self.result.dtype)
            zeros = [0 if number == _FILLS[packet] else argument for number, argument in enumerate(user.args)]
            blank = self.call(user.target, *zeros, **{**user.kwargs, "dtype": self.result.dtype})
            return self.call(_aten.copy.default, blank, value)
        if packet is _aten.select:
            x, dim, index = user.args
            before = [None] * (dim % (self.result.dim() + 1))
            picked = self.call(_aten.index.Tensor, x, [*before, self.call(_aten.view.default, self.tensor(index), [1])])
            return self.call(_aten.squeeze.dim, picked, len(before))
        operands = [self.tensor(argument) for argument in user.args]
        return self.cast(self.call(_TENSOR_FORMS[packet], *operands), self.result.dtype)


def _has_tensor_form(user: fx.Node, packet: Any, numbers: list[fx.Node]) -> bool:
    if packet in _FILLS:
        return numbers == [user.args[_FILLS[packet]]]
    if packet is _aten.select:  # a gather is no view, which shows only where something is written in place
        return not any(op._schema.is_mutable for op in map(aten_overload, user.graph.nodes) if op)
    return packet in _TENSOR_FORMS and not user.kwargs


def _reads(number: fx.Node) -> set[fx.Node]:
    sources = filter(_is_runtime_number, number.all_input_nodes)
    return {number} if number.target in _READS else set().union(*map(_reads, sources))


def _reaches_a_tensor(number: fx.Node) -> bool:
    return any(isinstance(user.meta.get("val"), torch.Tensor) or _reaches_a_tensor(user) for user in number.users)


def _spelled(number: Any) -> str:
    if not isinstance(number, fx.Node) or not _is_runtime_number(number):
        return str(number)
    if number.target in _READS:
        return f"{number.args[0]}.item()"
    name, operands = getattr(number.target, "__name__", ""), list(map(_spelled, number.args))
    return f"({magic_methods[name].format(*operands)})" if name in magic_methods else f"{name}({', '.join(operands)})"


def is_checked_on_the_device(check: fx.Node) -> bool:
    """The runtime checks an integer that it hands to a partition. Any other number from data stays a tensor."""
    if not _is_runtime_number(check.args[0]) or not _can_convert(check.args[0]):
        return False
    reads = _reads(check.all_input_nodes[0])
    is_handed_over = (isinstance(read.meta["val"], torch.SymInt) and _reaches_a_tensor(read) for read in reads)
    return not all(is_handed_over)


def _checks_to_tensors(graph: fx.Graph) -> None:
    for check in graph.find_nodes(op="call_function", target=_aten._assert_async.default):
        # Without a message it would be removed as dead code.
        check.target, check.args = _aten._assert_async.msg, (check.args[0], f"torch._assert_async({check.args[0]})")
    for check in [node for node in graph.nodes if is_size_check(node) and is_checked_on_the_device(node)]:
        holds = _Rewriter(check).tensor(check.args[0])
        check.target, check.args = _aten._assert_async.msg, (holds, _spelled(check.args[0]))


def _erase_unused_numbers(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        is_number = _is_runtime_number(node) or node.target in _ARITHMETIC
        if is_number and not node.users:
            graph.erase_node(node)


def numbers_to_tensors(program: ExportedProgram) -> ExportedProgram:
    graph, count = program.graph, len(program.graph.nodes)
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for user in list(graph.nodes):
            if user.target in _READS and user.all_input_nodes[0].name in program.graph_signature.inputs_to_buffers:
                # So that only a partition reads the buffer, which can then stay on the GPU.
                user.args = (Inserter(user).call(_aten.clone.default, *user.args),)
            overload, numbers = aten_overload(user), list(filter(_is_runtime_number, user.all_input_nodes))
            if overload and overload.overloadpacket in _FILLS:
                numbers = numbers or list(filter(_is_comparison, user.all_input_nodes))
            if not numbers or not all(map(_can_convert, numbers)):
                continue
            if user.op == "output":
                for number in (number for number in numbers if number.target not in _READS):
                    user.replace_input_with(number, _Rewriter(user).own_item(number))
            elif overload and _has_tensor_form(user, overload.overloadpacket, numbers):
                user.replace_all_uses_with(_Rewriter(user).replacement(overload.overloadpacket))
                graph.erase_node(user)
            elif overload and isinstance(user.meta.get("val"), torch.Tensor):
                for number in (number for number in numbers if isinstance(number.meta["val"], torch.SymFloat)):
                    user.replace_input_with(number, _Rewriter(user).own_item(number))
        _checks_to_tensors(graph)
    if len(graph.nodes) != count:
        _erase_unused_numbers(graph)
    program.graph_module.recompile()
    return program
