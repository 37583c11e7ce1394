"""The inputs and outputs of a method, read without a device."""

from vkdelegate.runtime.session import graph_sources
from vkdelegate.serialization.graph import BACKEND_ID, Graph
from vkdelegate.serialization.plan import Parameter
from vkdelegate.serialization.pte import Method
from vkdelegate.serialization.symbolic import Symbol


def describe_method(method: Method) -> tuple[list[Parameter], list[Parameter], list[Graph]]:
    """Inputs, outputs and partitions. Only a partition knows an input's name and the lower bounds of its sizes."""
    graphs = [source.graph() for source in graph_sources(method)]
    values = {
        slot: value
        for call, graph in zip(method.calls, graphs)
        if call.backend == BACKEND_ID
        for slot, value in zip(call.arguments, (*graph.inputs, *graph.outputs))
    }

    def parameter(name: str, slot: int) -> Parameter:
        if value := values.get(slot):
            return Parameter(name, value.dtype, value.shape, value.equals)
        return from_slot(method, name, slot)

    names = [values[slot].name if slot in values else f"input_{number}" for number, slot in enumerate(method.inputs)]
    outputs = [parameter(f"output_{number}", slot) for number, slot in enumerate(method.outputs)]
    return list(map(parameter, names, method.inputs)), outputs, graphs


def from_slot(method: Method, name: str, slot: int) -> Parameter:
    entry = method.slots[slot]
    if entry.dtype is None:
        return Parameter(name, "none" if entry.constant is None else str(entry.constant.dtype), (), None)
    bounded = tuple(Symbol(f"{name}.{axis}", 0, size).expr for axis, size in enumerate(entry.shape))
    return Parameter(name, entry.dtype, bounded if entry.is_dynamic else entry.shape, None)
