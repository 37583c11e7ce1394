"""Makes a graph straight from an exported program, without ExecuTorch's slower passes, to run at once."""

from collections.abc import Collection
from dataclasses import dataclass

from executorch.exir._serialize._named_data_store import NamedDataStore
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.backend.guards import with_checked_selections_in_use
from vkdelegate.backend.preprocess import build_graph
from vkdelegate.backend.rewrites import check_trace, decomposed, with_lowerable_operators, with_own_operators
from vkdelegate.backend.settings import Settings
from vkdelegate.backend.weights import stored_bytes
from vkdelegate.serialization.graph import Graph, decode_graph, encode_graph


@dataclass(frozen=True)
class DirectGraph:
    graph: Graph
    weights: dict[str, memoryview]


def decompose(program: ExportedProgram) -> ExportedProgram:
    check_trace(program)
    return decomposed(with_lowerable_operators(with_own_operators(with_checked_selections_in_use(program))))


def direct_graph(program: ExportedProgram, settings: Settings, elsewhere: Collection[fx.Node] = ()) -> DirectGraph:
    """The results of the nodes that run `elsewhere` become further inputs."""
    store = NamedDataStore()
    graph = decode_graph(encode_graph(build_graph(program, settings, store, elsewhere=elsewhere)))
    stored = store.get_named_data_store_output()
    weights = {key: stored_bytes(stored.buffers[at.buffer_index]) for key, at in stored.pte_data.items()}
    return DirectGraph(graph, weights)
