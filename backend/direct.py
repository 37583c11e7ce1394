"""Makes a graph straight from an exported program, without ExecuTorch's slower passes, to run at once."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend.partitioning import kept_whole, with_lowerable_operators
from vkdelegate.backend.preprocess import build_graph
from vkdelegate.backend.retracing import without_cpu_libraries
from vkdelegate.backend.settings import Settings
from vkdelegate.backend.weights import stored_bytes
from vkdelegate.compiler.ops import LOWERINGS
from vkdelegate.serialization.graph import Graph, decode_graph, encode_graph


@dataclass(frozen=True)
class DirectGraph:
    graph: Graph
    weights: dict[str, memoryview]


@without_cpu_libraries()
def decompose(program: ExportedProgram) -> ExportedProgram:
    table = torch.export.default_decompositions()
    # ExecuTorch keeps torchao's operators whole by itself.
    affine = (
        op for node in program.graph.nodes if str(op := node.target).startswith("torchao.") and str(op) in LOWERINGS
    )
    for op in (*kept_whole(), *affine):
        table.pop(op, None)
    program = with_lowerable_operators(program).run_decompositions(table)
    for node in list(program.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
    return program


def direct_graph(decomposed: ExportedProgram, settings: Settings, elsewhere: Collection[fx.Node] = ()) -> DirectGraph:
    """The results of the nodes that run `elsewhere` become further inputs."""
    store = NamedDataStore()
    graph = decode_graph(encode_graph(build_graph(decomposed, settings, store, elsewhere=elsewhere)))
    stored = store.get_named_data_store_output()
    weights = {key: stored_bytes(stored.buffers[at.buffer_index]) for key, at in stored.pte_data.items()}
    return DirectGraph(graph, weights)
