"""Lowers a graph's nodes to primitives. An operator is supported exactly when this succeeds."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from vkdelegate.compiler import ops
from vkdelegate.compiler.ir.expressions import Purpose, Tensor
from vkdelegate.compiler.ir.primitives import Pointwise, Scatter, Source, for_purpose, pointwise, topological_order
from vkdelegate.compiler.ops.common import convert, expand, full
from vkdelegate.compiler.ops.custom import lower_custom
from vkdelegate.compiler.ops.in_place import IN_PLACE
from vkdelegate.compiler.ops.measures import UNMEASURED, Measures, is_measure
from vkdelegate.compiler.ops.registry import TAKES_ALL_RESULTS, reason_for_missing
from vkdelegate.compiler.ops.rms_norms import with_rms_norms
from vkdelegate.compiler.ops.single_rows import with_single_rows
from vkdelegate.compiler.ops.spelled_attention import with_attention
from vkdelegate.compiler.ops.views import COMPLEX_VIEWS
from vkdelegate.serialization.conditions import Condition
from vkdelegate.serialization.dtypes import COMPLEX
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.graph import CUSTOM_VARIANTS, Argument, Graph, Node, Value
from vkdelegate.serialization.symbolic import Dim, Symbol, symbols_in


@dataclass(frozen=True)
class Lowered:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    updates: tuple[Tensor, ...]
    checks: tuple[Tensor, ...]
    states: tuple[Source, ...]
    tensors: dict[Value, Tensor]
    origins: dict[Tensor, Node]
    measures: dict[Symbol, Tensor]  # where kernels find each size that depends on data
    reports: Mapping[Symbol, Tensor]  # and where the executor finds those that shape an output
    conditions_on_host: tuple[Condition, ...]
    margins_on_device: tuple[Dim, ...]

    @property
    def order(self) -> list[Tensor]:
        """Every tensor that a run touches, each after those that it reads."""
        return topological_order((*self.inputs, *self.states, *self.measures.values(), *self.results))

    @property
    def results(self) -> tuple[Tensor, ...]:
        """All that a run must compute."""
        return (*self.outputs, *self.updates, *self.checks, *self.reports.values())


def source(value: Value) -> Source:
    return Source(*value.real_form, "weight" if value.data else "input", value)


def lower_node(
    node: Node, tensor_of: Callable[[Value], Tensor] = source, writable: Collection[Tensor] = ()
) -> list[Tensor]:
    """The node's results, or the first few, and then any measures.

    Raises `UnsupportedError`, with the reason, if it has no lowering.
    """
    if node.op not in ops.LOWERINGS and CUSTOM_VARIANTS not in node.arguments:
        raise UnsupportedError(reason_for_missing(node.op))

    def resolve(argument: Argument) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(resolve, argument))
        return tensor_of(argument) if isinstance(argument, Value) else argument

    if node.op not in COMPLEX_VIEWS and any(value.dtype == COMPLEX for value in (*node.operands, *node.results)):
        raise UnsupportedError(f"{COMPLEX} is not a supported dtype")
    if all(0 in result.shape for result in node.results):
        return [_conform(full((), 0, "bool"), result) for result in node.results]
    arguments = list(map(resolve, node.arguments.values()))
    if CUSTOM_VARIANTS in node.arguments:
        return lower_custom(node, dict(zip(node.arguments, arguments)))
    if node.op in IN_PLACE and arguments[0] in writable and (scattered := IN_PLACE[node.op](*arguments)):
        return [scattered]
    lowered = ops.LOWERINGS[node.op](node.results if node.op in TAKES_ALL_RESULTS else node.results[0], *arguments)
    tensors = [lowered] if isinstance(lowered, Tensor) else lowered
    return [*map(_conform, tensors, node.results), *filter(is_measure, tensors)]


def _conform(tensor: Tensor, declared: Value) -> Tensor:
    """Equal dynamic sizes can be spelled differently; the graph's spelling is the one that readers expect."""
    shape, dtype = declared.real_form
    if 0 in shape:
        return full(shape, 0, dtype)
    if tensor.rank != len(shape) or any(isinstance(a - b, int) and a != b for a, b in zip(tensor.shape, shape)):
        raise UnsupportedError(f"its lowering gives shape {list(tensor.shape)} for {list(shape)}")
    return convert(pointwise(shape, tensor.__getitem__), dtype)


def lower(graph: Graph) -> Lowered:
    """Every state is first tried in place. One whose old contents turn out to be needed is then copied instead."""
    graph = with_attention(with_rms_norms(with_single_rows(graph)))
    states = {state: Source(state.shape, state.dtype, "state", state) for state, _ in graph.updates}
    writable = set(states.values())
    while True:
        lowered = _lower(graph, states, writable)
        used = topological_order((*lowered.measures.values(), *lowered.results))
        scattered = {tensor: states[tensor.state] for tensor in used if isinstance(tensor, Scatter) and tensor.state}
        conflicts = {old for new, old in scattered.items() if new not in lowered.updates or old in used}
        if not conflicts:
            return lowered
        writable -= conflicts


def _lower(graph: Graph, states: dict[Value, Source], writable: Collection[Tensor]) -> Lowered:
    tensors: dict[Value, Tensor] = {value: source(value) for value in graph.values if value.data}
    tensors.update({value: source(value) for value in graph.inputs})
    tensors.update(states)
    origins: dict[Tensor, Node] = {}
    measures = Measures(graph.given_symbols, graph.conditions)
    for node in graph.nodes:
        try:
            results = lower_node(node, tensors.__getitem__, writable)
            results += [new for tensor in filter(is_measure, results) for new in measures.note(tensor)]
            if not all(measures.knows(result.shape) for result in node.results):
                raise UnsupportedError(UNMEASURED)
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot run {node.op} ({node.module_path}): {error}. Upgrade vkdelegate") from error
        tensors.update(zip(node.results, results))
        made = topological_order(results, skip=lambda tensor: tensor in origins or isinstance(tensor, Source))
        origins.update(dict.fromkeys(made, node))

    def output(number: int, value: Value) -> Tensor:
        tensor = tensors[value] if value.equals is None else full((), value.equals, value.dtype)
        return Pointwise(*value.real_form, tensor.field, output_number=number, purpose=Purpose.OUTPUT)

    def update(state: Value, new: Tensor) -> Tensor:
        if isinstance(new, Scatter) and new.state is state:
            return new
        kept = for_purpose(Purpose.KEPT, convert(expand(new, state.shape), state.dtype).field)
        return Pointwise(state.shape, state.dtype, kept.field, purpose=Purpose.UPDATE, state=state)

    updates = tuple(update(state, tensors[value]) for state, value in graph.updates if value is not state)
    outputs = tuple(output(number, value) for number, value in enumerate(graph.outputs))
    inputs = tuple(tensors[value] for value in graph.inputs)
    checks = tuple(tensor for tensor in origins if tensor.purpose is Purpose.CHECK)
    shaping = symbols_in(*(size for value in graph.outputs for size in value.shape))
    reports = {s: for_purpose(Purpose.REPORT, x.field) for s, x in measures.definitions.items() if s in shaping}
    return Lowered(
        inputs,
        outputs,
        updates,
        checks,
        tuple(states.values()),
        tensors,
        origins,
        measures.definitions,
        reports,
        tuple(measures.conditions_on_host),
        tuple(measures.margins_on_device),
    )
