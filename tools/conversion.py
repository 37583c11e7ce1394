"""Turns the calls of ExecuTorch's own Vulkan backend into graphs that stand in for them in the same method."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vkdelegate.runtime.execution.partition import Partition
from vkdelegate.runtime.imported import ImportedGraph
from vkdelegate.runtime.methods import DelegatedMethod, MixedMethod
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.session import Session
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import Graph, Node, Value
from vkdelegate.serialization.payload import GraphSource
from vkdelegate.serialization.pte import Method, ProgramFile, Slot
from vkdelegate.serialization.symbolic import Shape


class _WatchedSession(Session):
    def __init__(self, file: ProgramFile, options: Options) -> None:
        super().__init__(file.weight, options)
        self.latest: dict[str, ImportedGraph] = {}

    def _compiled(self, source: GraphSource) -> Partition:
        partition = super()._compiled(source)
        if isinstance(source, ImportedGraph):
            self.latest[source.place] = source
        return partition


def sized_by_example(
    file: ProgramFile, method: Method, inputs: Sequence[Any], options: Options
) -> dict[str, ImportedGraph]:
    """Each call by its place, with a symbol wherever a run on `inputs` leaves the recorded shapes."""
    session = _WatchedSession(file, options)
    try:
        loaded = MixedMethod(file, method, None, session) if method.foreign else DelegatedMethod(method, None, session)
        loaded.run(inputs, on_device=False)
    finally:
        session.close()
    return session.latest


def matching_slots(graph: Graph, slots: Sequence[Slot]) -> Graph:
    """That backend narrows 64-bit tensors, and takes one of a single element for an integer. Ours converts neither."""
    values: list[Value] = []
    nodes: list[Node] = []

    def add(op: str, dtype: str, shape: Shape, *arguments: Any) -> Value:
        values.append(Value(f"converted{len(values)}", dtype, shape))
        nodes.append(Node(op, {str(n): argument for n, argument in enumerate(arguments)}, (values[-1],)))
        return values[-1]

    def outer(value: Value, slot: Slot) -> Value:
        shape = value.shape if len(value.shape) == len(slot.shape) else slot.shape
        if slot.dtype is None or (slot.dtype, shape) == (value.dtype, value.shape):
            return value
        if value.equals is not None:
            raise UnsupportedError("cannot convert a call that passes a size in a tensor. Export the model again")
        values.append(Value(value.name, slot.dtype, shape))
        return values[-1]

    def convert(source: Value, result: Value) -> None:
        reshaped = add("aten.view.default", source.dtype, result.shape, source)
        nodes.append(Node("aten._to_copy.default", {"0": reshaped}, (result,)))

    def check_range(given: Value, narrowed: Value) -> None:
        widened = add("aten._to_copy.default", given.dtype, narrowed.shape, narrowed)
        is_changed = add("aten.ne.Tensor", "bool", given.shape, given, widened)
        message = f"{given.name} must fit {narrowed.dtype}, to which the export narrowed it"
        holds = add("aten.logical_not.default", "bool", (), add("aten.any.default", "bool", (), is_changed))
        add("aten._assert_async.msg", "bool", (), holds, message)

    inputs = tuple(map(outer, graph.inputs, slots))
    for given, inner in zip(inputs, graph.inputs):
        if given is not inner:
            convert(given, inner)
        if (given.dtype, inner.dtype) == ("int64", "int32"):
            check_range(given, inner)
    nodes += graph.nodes
    outputs = tuple(map(outer, graph.outputs, slots[len(inputs) :]))
    for inner, result in zip(graph.outputs, outputs):
        if result is not inner:
            convert(inner, result)
    return replace(graph, values=(*graph.values, *values), nodes=tuple(nodes), inputs=inputs, outputs=outputs)
