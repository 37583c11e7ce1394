"""The ExecuTorch backend: turns each partition into a graph and its weights."""

import operator
from collections.abc import Collection
from dataclasses import replace
from typing import cast

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from vkdelegate.backend.compact import is_widened
from vkdelegate.backend.guards import conditions_of
from vkdelegate.backend.progress import counted
from vkdelegate.backend.settings import Settings
from vkdelegate.backend.state import check_sharing
from vkdelegate.backend.stored_plans import compile_stored_plans
from vkdelegate.backend.translator import Translator, is_size, is_size_check
from vkdelegate.backend.weights import may_be_halved, store_weight
from vkdelegate.compiler.passes.layer_weights import layer_weights
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.graph import MAX_NODES, Graph, Node, Value, WeightData
from vkdelegate.serialization.payload import encode_payload
from vkdelegate.serialization.substitution import substituted


class VkDelegate(BackendDetails):
    """ExecuTorch finds a backend by its class name, so this name is the id that .pte files hold."""

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        return _preprocess(edge_program, compile_specs, ())

    @classmethod
    def copy_exported_program_for_preprocess(cls, edge_program: ExportedProgram, _: object) -> ExportedProgram:
        """Preprocessing changes nothing, so the weights need no copy."""
        return edge_program

    @classmethod
    def preprocess_multimethod(
        cls, edge_programs: dict[str, list[ExportedProgram]], compile_specs: dict[str, list[list[CompileSpec]]]
    ) -> dict[str, list[PreprocessResult]]:
        """A buffer that any method mutates is state for all of them."""
        signatures = [program.graph_signature for programs in edge_programs.values() for program in programs]
        mutated = {name for signature in signatures for name in signature.buffers_to_mutate.values()}
        check_sharing(edge_programs, {m: list(map(Settings.from_specs, specs)) for m, specs in compile_specs.items()})
        return {
            method: [_preprocess(program, specs, mutated) for program, specs in zip(programs, compile_specs[method])]
            for method, programs in edge_programs.items()
        }


def _preprocess(program: ExportedProgram, specs: list[CompileSpec], mutated: Collection[str]) -> PreprocessResult:
    settings, store = Settings.from_specs(specs), NamedDataStore()
    graph = build_graph(program, settings, store, mutated)
    if len(graph.nodes) > MAX_NODES:
        raise ExportError(f"a partition has {len(graph.nodes):,} nodes, and the limit is {MAX_NODES:,}")
    if settings.external_file_bytes:
        store.externalize_pte_data(settings.external_file_bytes, "vulkan_constants")
    payload = encode_payload(graph, compile_stored_plans(graph, settings), settings.arity)
    return PreprocessResult(payload, data_store_output=store.get_named_data_store_output())


def _sole_number(tensor: torch.Tensor) -> bool | int | float | None:
    """As a literal, a number that the edge dialect made a tensor, or the zero point of all blocks, costs no binding."""
    if tensor.numel() == 1 and not (tensor.dtype == torch.uint64 and tensor.item() >= 1 << 63):
        return tensor.item()
    is_integer = tensor.dtype in (torch.uint8, torch.int8, torch.int32, torch.int64)
    return int(tensor.max()) if is_integer and tensor.numel() and tensor.min() == tensor.max() else None


def build_graph(
    program: ExportedProgram,
    settings: Settings,
    store: NamedDataStore,
    mutated_elsewhere: Collection[str] = (),
    elsewhere: Collection[fx.Node] = (),
) -> Graph:
    mutated = {*program.graph_signature.buffers_to_mutate.values(), *mutated_elsewhere}
    states: dict[str | None, Value] = {}
    translator = Translator()
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    tensors = {**program.state_dict, **program.constants}
    inputs: list[Value] = []
    weights: list[Value] = []
    undecided: dict[Value, tuple[torch.Tensor, str | None]] = {}
    nodes: list[Node] = []
    for node in counted("Translating operators", list(program.graph.nodes)):
        if node in elsewhere:
            if any(user not in elsewhere and user.op != "output" for user in node.users):
                inputs.append(translator.value(node))
        elif node.op == "placeholder":
            value, spec = translator.value(node), specs[node.name]
            if spec.kind == InputKind.USER_INPUT:
                inputs.append(value)
                continue
            tensor = cast(torch.Tensor, tensors[str(spec.target)])
            if is_widened(node):
                value = replace(value, dtype="float32")
            tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            if spec.target in mutated:
                state = replace(value, name=str(spec.target), data=store_weight(store, tensor, value.dtype, "fp32"))
                translator.values[node] = states[spec.target] = state
                weights.append(state)
            elif (number := _sole_number(tensor)) is not None:
                nodes.append(Node("aten.full.default", {"size": value.shape, "fill_value": number}, (value,)))
            else:
                precision = "fp32" if any(map(settings.keeps_single, node.users)) else settings.precision
                file = (node.meta.get("custom") or {}).get("delegate_constant_tag")
                is_open = precision != "fp32" and may_be_halved(tensor, value.dtype)
                if is_open:
                    data = WeightData(node.name, value.dtype)
                else:
                    data = store_weight(store, tensor, value.dtype, precision, file)
                translator.values[node] = weight = replace(value, data=data)
                weights.append(weight)
                if is_open:
                    undecided[weight] = tensor, file
        elif node.op == "call_function" and not (
            node.target is operator.getitem or is_size(node) or is_size_check(node)
        ):
            nodes.append(replace(translator.node(node), is_single=settings.keeps_single(node)))

    outputs: list[Value] = []
    updates = {state: state for state in states.values()}
    for result, output in zip(program.graph.output_node().args[0], program.graph_signature.output_specs):
        if not isinstance(result, fx.Node) or result in elsewhere:
            continue
        if output.kind == OutputKind.BUFFER_MUTATION:
            updates[states[output.target]] = translator.value(result)
        else:
            outputs.append(translator.value(result))
    values = dict.fromkeys((*inputs, *weights, *(result for node in nodes for result in node.results), *outputs))
    conditions = conditions_of(program.graph, translator.sizes, elsewhere)
    graph = Graph(
        settings.precision,
        translator.sizes.symbols,
        tuple(values),
        tuple(nodes),
        tuple(inputs),
        tuple(outputs),
        tuple(updates.items()),
        settings.storage,
        conditions,
        tuple(translator.sizes.may_be_zero),
        tuple(filter(None, map(translator.sizes.named, settings.symbol_values))),
    )
    halved = layer_weights(graph) if undecided else ()
    stored = {
        weight: store_weight(store, tensor, weight.dtype, "fp16", file, weight in halved)
        for weight, (tensor, file) in counted("Storing weights", list(undecided.items()))
    }
    return substituted(graph, new_data=lambda value: stored.get(value, value.data))
