"""Translates FX nodes into the graph's values and nodes."""

import operator
from typing import Any

import torch
from torch import fx

from vkdelegate.backend.custom import CUSTOM_OPERATORS
from vkdelegate.backend.sizes import Sizes
from vkdelegate.compiler.ops.registry import TAKES_ITEMS
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import CUSTOM_VARIANTS, MAX_RANK, Argument, Node, Value

USER_NAME = "vkdelegate_name"


def aten_overload(node: fx.Node) -> torch._ops.OpOverload | None:
    """The operator that `node` calls, without the edge dialect's wrapper."""
    overload = node.target if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "_op", None)
    return overload if isinstance(overload, torch._ops.OpOverload) else None


def operator_name(node: fx.Node) -> str:
    overload = aten_overload(node)
    return str(overload) if overload else str(getattr(node.target, "__name__", node.target))


def module_path(node: fx.Node) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0]) if stack else ""


def is_size(node: fx.Node) -> bool:
    """Whether `node` is a step from sizes to an integer. Its users get the expression, so it needs no kernel."""
    overload = aten_overload(node)
    reads_data = overload is not None and "sym_" not in str(overload) and overload.namespace != "executorch_prim"
    kind = type(node.meta.get("val"))
    is_step = kind in (torch.SymFloat, torch.SymBool, bool) and all(is_size(x) or is_size_check(x) for x in node.users)
    return node.op != "output" and (kind in (torch.SymInt, int) or is_step) and not reads_data


def is_size_check(node: fx.Node) -> bool:
    return aten_overload(node) is torch.ops.aten._assert_scalar.default


def is_data_check(node: fx.Node) -> bool:
    return aten_overload(node) is torch.ops.aten._assert_async.msg


def user_name(node: fx.Node) -> str:
    """What messages call it."""
    return str(node.meta.get(USER_NAME, node.name))


def is_item(node: fx.Node) -> bool:
    return aten_overload(node) is torch.ops.aten._local_scalar_dense.default


def is_float_item(node: fx.Node) -> bool:
    """In the graph, its number is a tensor of rank 0."""
    return is_item(node) and isinstance(node.meta.get("val"), torch.SymFloat)


def only_asserts(node: fx.Node) -> bool:
    """Whether its result serves nothing but checks."""
    return operator_name(node).startswith("aten._assert") or (bool(node.users) and all(map(only_asserts, node.users)))


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in NUMPY_DTYPES:
        raise UnsupportedError(f"{name} is not a supported dtype")
    return name


class Translator:
    def __init__(self) -> None:
        self.sizes = Sizes()
        self.values: dict[fx.Node, Value] = {}
        self._results: dict[fx.Node, tuple[Value, ...]] = {}

    def value(self, node: fx.Node) -> Value:
        if node not in self.values:
            source = node.args[0] if node.target is operator.getitem else None
            if isinstance(source, fx.Node) and source in self._results:
                self.values[node] = self._results[source][node.args[1]]  # type: ignore[index]
            elif is_float_item(node):
                self.values[node] = Value(node.name, self.value(node.all_input_nodes[0]).dtype, ())
            else:
                self.values[node] = self._describe(user_name(node), node.meta.get("val"))
        return self.values[node]

    def node(self, node: fx.Node) -> Node:
        overload = aten_overload(node)
        if overload is None:
            raise UnsupportedError("it is not a tensor operator")
        if str(overload) not in TAKES_ITEMS and any(map(is_float_item, node.all_input_nodes)):
            raise UnsupportedError("it needs a constant where it is given the result of item()")
        arguments = {}
        for position, declared in enumerate(overload._schema.arguments):
            given = node.args[position] if position < len(node.args) else node.kwargs.get(declared.name)
            is_omitted = position >= len(node.args) and declared.name not in node.kwargs
            arguments[declared.name] = self._argument(declared.default_value if is_omitted else given)
        example = node.meta.get("val")
        results: tuple[Value, ...]
        if is_data_check(node):
            results = (Value(node.name, "int32", ()),)
        elif isinstance(example, list | tuple):
            results = tuple(self._describe(f"{node.name}.{number}", item) for number, item in enumerate(example))
            self._results[node] = results
        else:
            results = (self.value(node),)
        if overload in CUSTOM_OPERATORS:
            arguments[CUSTOM_VARIANTS] = CUSTOM_OPERATORS[overload].variants_for(arguments, results)
        return Node(str(overload), arguments, results, module_path(node))

    def _describe(self, name: str, example: Any) -> Value:
        if isinstance(example, torch.Tensor):
            if example.layout != torch.strided:
                raise UnsupportedError("sparse tensors are not supported")
            if example.dim() > MAX_RANK:
                raise UnsupportedError(f"a tensor has more than {MAX_RANK} dimensions")
            return Value(name, dtype_name(example.dtype), tuple(map(self.sizes.dimension, example.shape)))
        if isinstance(example, torch.SymInt | int):
            return Value(name, "int64", (), equals=self.sizes.translate(example))
        raise UnsupportedError(f"it handles a {type(example).__name__}, which is neither a tensor nor a size")

    def _argument(self, given: Any) -> Argument:
        match given:
            case fx.Node():
                example = given.meta.get("val")
                if isinstance(example, torch.SymInt | int | float):
                    return self._argument(example)
                return self.value(given)
            case torch.SymInt():
                return self.sizes.translate(given)
            case None | bool() | int() | float() | str():
                return given
            case list() | tuple():
                return tuple(map(self._argument, given))
            case torch.dtype():
                return dtype_name(given)
            case torch.device() | torch.layout() | torch.memory_format():
                return None
        raise UnsupportedError(f"it has an argument of type {type(given).__name__}")
