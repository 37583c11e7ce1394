"""The ExecuTorch backend: turns each partition into a graph and its weights."""

import operator
from dataclasses import replace
from typing import cast

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from vkdelegate.backend.translator import Translator, is_size
from vkdelegate.backend.weights import store_weight
from vkdelegate.serialization.graph import Graph, Node, Precision, Value, encode_graph


class VkDelegate(BackendDetails):
    """ExecuTorch finds a backend by its class name, so this name is the id that .pte files hold."""

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        precision = next((bytes(spec.value).decode() for spec in compile_specs if spec.key == "precision"), "fp32")
        store = NamedDataStore()
        graph = build_graph(edge_program, cast(Precision, precision), store)
        return PreprocessResult(encode_graph(graph), data_store_output=store.get_named_data_store_output())


def build_graph(program: ExportedProgram, precision: Precision, store: NamedDataStore) -> Graph:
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
            if tensor.numel() == 1 and not (tensor.dtype == torch.uint64 and tensor.item() >= 1 << 63):
                # The edge dialect turns numbers into tensors. As literals they cost no binding and simplify.
                nodes.append(Node("aten.full.default", {"size": value.shape, "fill_value": tensor.item()}, (value,)))
            else:
                translator.values[node] = replace(value, data=store_weight(store, tensor, precision))
                weights.append(translator.values[node])
        elif node.op == "call_function" and node.target is not operator.getitem and not is_size(node):
            nodes.append(translator.node(node))

    outputs = tuple(map(translator.value, program.graph.output_node().args[0]))  # type: ignore[arg-type]
    values = dict.fromkeys((*inputs, *weights, *(result for node in nodes for result in node.results), *outputs))
    return Graph(precision, translator.sizes.symbols, tuple(values), tuple(nodes), tuple(inputs), outputs)
