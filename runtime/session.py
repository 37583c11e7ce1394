"""What the delegated parts of one program share: a device, weights and state."""

from collections.abc import Callable, Mapping

from vkdelegate.runtime.checks.verdicts import trusted_target
from vkdelegate.runtime.execution.partition import Partition
from vkdelegate.runtime.execution.weights import Weights
from vkdelegate.runtime.imported import ImportedGraph, ImportedPartition
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.plans import plans_for, winners_for
from vkdelegate.runtime.vulkan.device import Scope, open_device
from vkdelegate.serialization.graph import BACKEND_ID
from vkdelegate.serialization.payload import GraphSource, Payload
from vkdelegate.serialization.pte import Method
from vkdelegate.serialization.tuning import Winners


def graph_source(backend: str, data: memoryview, place: str) -> Payload | ImportedGraph:
    """It keeps nothing of `data`, whose file may change."""
    return Payload(data) if backend == BACKEND_ID else ImportedGraph(memoryview(bytes(data)), place)


def graph_sources(method: Method) -> list[Payload | ImportedGraph]:
    return [graph_source(call.backend, call.payload, f"{method.name}/{n}") for n, call in enumerate(method.calls)]


class Session:
    def __init__(
        self, read: Callable[[str], memoryview], options: Options, tuning: Mapping[str, Winners] | None = None
    ) -> None:
        self.device, self.options = open_device(options.device), options
        self.target = options.restrict(trusted_target(self.device))
        self._inline: dict[str, memoryview] = {}
        inline = self._inline
        self.weights = Weights(Scope(self.device), lambda key: inline[key] if key in inline else read(key))
        self._partitions: dict[str, Partition] = {}
        self._tuning = tuning or {}

    @property
    def partitions(self) -> list[Partition]:
        return list(self._partitions.values())

    def partition(self, source: Payload | ImportedGraph) -> Partition | ImportedPartition:
        if isinstance(source, Payload):
            return self._compiled(source)
        self.add_constants(source)
        return ImportedPartition(source, self._compiled)

    def add_constants(self, source: Payload | ImportedGraph) -> None:
        """Older files for ExecuTorch's backend hold their weights inside the delegate's data."""
        self._inline.update(source.blob.constants if isinstance(source, ImportedGraph) else {})

    def _compiled(self, source: GraphSource) -> Partition:
        if source.identity not in self._partitions:
            winners = winners_for(source, self.device.adapter.name, self._tuning)
            plans = plans_for(source, self.target, self.options, winners)
            self._partitions[source.identity] = Partition(plans, self.weights, self.target, self.options)
        return self._partitions[source.identity]

    def close(self) -> None:
        self._partitions.clear()
        self.weights.close()
