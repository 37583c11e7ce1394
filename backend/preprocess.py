"""The ExecuTorch backend: turns each partition into a graph and its weights."""

import operator
from collections.abc import Collection
from dataclasses import replace
from typing import cast

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from vkdelegate.backend.settings import Settings
from vkdelegate.backend.stored_plans import compile_stored_plans
from vkdelegate.backend.translator import Translator, is_size
from vkdelegate.backend.weights import store_weight
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.graph import MAX_NODES, Graph, Node, Precision, Value
from vkdelegate.serialization.payload import encode_payload


class VkDelegate(BackendDetails):
    """ExecuTorch finds a backend by its class name, so this name is the id that .pte files hold."""

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        return _preprocess(edge_program, compile_specs, ())

    @classmethod
    def preprocess_multimethod(
        cls, edge_programs: dict[str, list[ExportedProgram]], compile_specs: dict[str, list[list[CompileSpec]]]
    ) -> dict[str, list[PreprocessResult]]:
        """A buffer that any method mutates is state for all of them."""
        signatures = [program.graph_signature for programs in edge_programs.values() for program in programs]
        mutated = {name for signature in signatures for name in signature.buffers_to_mutate.values()}
        return {
            method: [_preprocess(program, specs, mutated) for program, specs in zip(programs, compile_specs[method])]
            for method, programs in edge_programs.items()
        }


def _preprocess(program: ExportedProgram, specs: list[CompileSpec], mutated: Collection[str]) -> PreprocessResult:
    settings, store = Settings.from_specs(specs), NamedDataStore()
    graph = replace(build_graph(program, settings.precision, store, mutated), storage=settings.storage)
    if len(graph.nodes) > MAX_NODES:
        raise ExportError(f"a partition has {len(graph.nodes):,} nodes, and the limit is {MAX_NODES:,}")
    payload = encode_payload(graph, compile_stored_plans(graph, settings))
    return PreprocessResult(payload, data_store_output=store.get_named_data_store_output())


def build_graph(
    program: ExportedProgram, precision: Precision, store: NamedDataStore, mutated_elsewhere: Collection[str] = ()
) -> Graph:
    mutated = {*program.graph_signature.buffers_to_mutate.values(), *mutated_elsewhere}
    states: dict[str | None, Value] = {}
    translator = Translator()
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    tensors = {**program.state_dict, **program.constants}
    inputs: list[Value] = []
    weights: list[Value] = []
    nodes: list[Node] = []
    for node in program.graph.nodes:
        if node.op == "placeholder":
            value, spec = translator.value(node), specs[node.name]
            if spec.kind == InputKind.USER_INPUT:
                inputs.append(value)
                continue
            tensor = cast(torch.Tensor, tensors[str(spec.target)])
            if spec.target in mutated:
                state = replace(value, name=str(spec.target), data=store_weight(store, tensor, "fp32"))
                translator.values[node] = states[spec.target] = state
                weights.append(state)
            elif tensor.numel() == 1 and not (tensor.dtype == torch.uint64 and tensor.item() >= 1 << 63):
                # The edge dialect turns numbers into tensors. As literals they cost no binding and simplify.
                nodes.append(Node("aten.full.default", {"size": value.shape, "fill_value": tensor.item()}, (value,)))
            else:
                translator.values[node] = replace(value, data=store_weight(store, tensor, precision))
                weights.append(translator.values[node])
        elif node.op == "call_function" and node.target is not operator.getitem and not is_size(node):
            nodes.append(translator.node(node))

    outputs: list[Value] = []
    updates = {state: state for state in states.values()}
    for result, output in zip(program.graph.output_node().args[0], program.graph_signature.output_specs):
        if output.kind == OutputKind.BUFFER_MUTATION:
            updates[states[output.target]] = translator.value(result)
        else:
            outputs.append(translator.value(result))
    values = dict.fromkeys((*inputs, *weights, *(result for node in nodes for result in node.results), *outputs))
    return Graph(
        precision,
        translator.sizes.symbols,
        tuple(values),
        tuple(nodes),
        tuple(inputs),
        tuple(outputs),
        tuple(updates.items()),
    )
