"""Lowers a graph's nodes to primitives. An operator is supported exactly when this succeeds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vkdelegate.compiler import ops
from vkdelegate.compiler.ir import Kept, Output, Source, Tensor, Update, pointwise, topological_order
from vkdelegate.compiler.ops.common import convert, expand, full
from vkdelegate.compiler.ops.registry import reason_for_missing
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Argument, Graph, Node, Value


@dataclass(frozen=True)
class Lowered:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Output, ...]
    updates: tuple[Update, ...]
    origins: dict[Tensor, Node]


def source(value: Value) -> Source:
    return Source(value.shape, value.dtype, (), "weight" if value.data else "input", value)


def lower_node(node: Node, tensor_of: Callable[[Value], Tensor] = source) -> list[Tensor]:
    """The node's results, or the first few. Raises `UnsupportedError`, with the reason, if it has no lowering."""
    if node.op not in ops.LOWERINGS:
        raise UnsupportedError(reason_for_missing(node.op))

    def resolve(argument: Argument) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(resolve, argument))
        return tensor_of(argument) if isinstance(argument, Value) else argument

    if all(0 in result.shape for result in node.results):
        return [full(result.shape, 0, result.dtype) for result in node.results]
    lowered = ops.LOWERINGS[node.op](node.results[0], *map(resolve, node.arguments.values()))
    tensors = [lowered] if isinstance(lowered, Tensor) else lowered
    return [_conform(tensor, result) for tensor, result in zip(tensors, node.results)]


def _conform(tensor: Tensor, declared: Value) -> Tensor:
    """Equal dynamic sizes can be spelled differently; the graph's spelling is the one that readers expect."""
    if 0 in declared.shape:
        return full(declared.shape, 0, declared.dtype)
    sizes = zip(tensor.shape, declared.shape)
    if tensor.rank != len(declared.shape) or any(isinstance(a - b, int) and a != b for a, b in sizes):
        raise UnsupportedError(f"its lowering gives shape {list(tensor.shape)} for {list(declared.shape)}")
    return convert(pointwise(declared.shape, tensor.__getitem__), declared.dtype)


def lower(graph: Graph) -> Lowered:
    tensors: dict[Value, Tensor] = {value: source(value) for value in graph.values if value.data}
    tensors.update({value: source(value) for value in graph.inputs})
    states = {state: Source(state.shape, state.dtype, (), "state", state) for state, _ in graph.updates}
    tensors.update(states)
    origins: dict[Tensor, Node] = {}
    for node in graph.nodes:
        try:
            results = lower_node(node, tensors.__getitem__)
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot run {node.op} ({node.module_path}): {error}. Upgrade vkdelegate") from error
        tensors.update(zip(node.results, results))
        origins.update(dict.fromkeys(topological_order(results, skip=origins.__contains__), node))

    def output(number: int, value: Value) -> Output:
        tensor = tensors[value] if value.equals is None else full((), value.equals, value.dtype)
        return Output(value.shape, value.dtype, (tensor.field,), number)

    def update(state: Value, value: Value) -> Update:
        kept = Kept(state.shape, state.dtype, (convert(expand(tensors[value], state.shape), state.dtype).field,))
        return Update(state.shape, state.dtype, (kept.field,), states[state])

    updates = tuple(update(state, value) for state, value in graph.updates if value is not state)
    outputs = tuple(output(number, value) for number, value in enumerate(graph.outputs))
    return Lowered(tuple(tensors[value] for value in graph.inputs), outputs, updates, origins)
