"""The inputs and outputs of a method, read without a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vkdelegate.runtime.session import graph_sources
from vkdelegate.serialization.graph import BACKEND_ID, Graph
from vkdelegate.serialization.interface import Interface, inferred_interface, leaves
from vkdelegate.serialization.plan import Parameter
from vkdelegate.serialization.pte import Method
from vkdelegate.serialization.symbolic import Symbol, bounds


class Bounds(NamedTuple):
    """Of a dynamic size. Both are inclusive."""

    min: int
    max: int


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str  # as PyTorch names it
    shape: tuple[int | Bounds, ...]


@dataclass(frozen=True)
class Signature:
    """A method's flattened inputs and outputs, in the order of `Program.run`."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


def _tensor_info(parameter: Parameter) -> TensorInfo:
    shape = tuple(size if isinstance(size, int) else Bounds(*bounds(size)) for size in parameter.shape)
    return TensorInfo(parameter.name, parameter.dtype, shape)


def signature_of(inputs: Sequence[Parameter], outputs: Sequence[Parameter]) -> Signature:
    return Signature(tuple(map(_tensor_info, inputs)), tuple(map(_tensor_info, outputs)))


def describe_method(
    method: Method, interface: Interface | None = None
) -> tuple[list[Parameter], list[Parameter], list[Graph]]:
    """Inputs, outputs and partitions."""
    graphs = [source.graph() for source in graph_sources(method)]
    ports = {
        slot: Parameter(value.name, value.dtype, value.shape, value.equals)
        for call, graph in zip(method.calls, graphs)
        if call.backend == BACKEND_ID
        for slot, value in zip(call.arguments, (*graph.inputs, *graph.outputs))
    }
    return *parameters_of(method, interface, ports), graphs


def parameters_of(
    method: Method, interface: Interface | None, ports: Mapping[int, Parameter]
) -> tuple[list[Parameter], list[Parameter]]:
    """Inputs and outputs. Only the partitions' `ports`, by slot, know lower bounds and an older file's names."""

    def parameter(name: str, slot: int) -> Parameter:
        return replace(ports[slot], name=name) if slot in ports else _from_slot(method, name, slot)

    known = [ports[slot].name if slot in ports else f"input_{number}" for number, slot in enumerate(method.inputs)]
    interface = interface or inferred_interface(method, known)
    inputs = list(map(parameter, interface.input_names, method.inputs))
    return inputs, list(map(parameter, _output_names(method, interface), method.outputs))


def _output_names(method: Method, interface: Interface) -> list[str]:
    """Such as `logits` or `hidden_states.2`. One that no key names goes by its number, as all do if names clash."""
    paths = leaves(interface.result)
    names = {number: ".".join(map(str, path)) for number, path in paths if any(isinstance(key, str) for key in path)}
    numbered = [f"output_{number}" for number in range(len(method.outputs))]
    chosen = [names.get(number, plain) for number, plain in enumerate(numbered)]
    return chosen if len(set(chosen)) == len(chosen) else numbered


def _from_slot(method: Method, name: str, slot: int) -> Parameter:
    entry = method.slots[slot]
    if entry.dtype is None:
        return Parameter(name, "none" if entry.constant is None else str(entry.constant.dtype), (), None)
    bounded = tuple(Symbol(f"{name}.{axis}", 0, size).expr for axis, size in enumerate(entry.shape))
    return Parameter(name, entry.dtype, bounded if entry.is_dynamic else entry.shape, None)
