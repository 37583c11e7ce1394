"""What a .pte holds, read without a device."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vkdelegate.runtime.arguments import describe
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.graph import Graph, decode_graph
from vkdelegate.serialization.pte import Method, ProgramFile
from vkdelegate.serialization.symbolic import Shape, bounds


@dataclass(frozen=True)
class Signature:
    """One input or output of a method."""

    name: str
    dtype: str
    shape: Shape

    def as_json(self) -> dict[str, Any]:
        sizes = [size if isinstance(size, int) else dict(zip(("min", "max"), bounds(size))) for size in self.shape]
        return {"name": self.name, "dtype": self.dtype, "shape": sizes}


class MethodSummary:
    def __init__(self, file: ProgramFile, name: str) -> None:
        if name not in file.methods:
            raise InputError(f"the program has no method '{name}'. It has: {', '.join(file.methods)}")
        self.method: Method = file.methods[name]
        self.graphs: list[Graph] = [decode_graph(call.payload) for call in self.method.calls]
        self._values = {
            slot: value
            for call, graph in zip(self.method.calls, self.graphs)
            for slot, value in zip(call.arguments, (*graph.inputs, *graph.outputs))
        }
        self.inputs = [
            self._signature(self._values[slot].name if slot in self._values else f"input_{number}", slot)
            for number, slot in enumerate(self.method.inputs)
        ]
        self.outputs = [self._signature(f"output_{number}", slot) for number, slot in enumerate(self.method.outputs)]

    def _signature(self, name: str, slot: int) -> Signature:
        if value := self._values.get(slot):
            return Signature(name, value.dtype, value.shape)
        entry = self.method.slots[slot]
        return Signature(
            name, entry.dtype or ("none" if entry.constant is None else str(entry.constant.dtype)), entry.shape
        )

    def as_json(self) -> dict[str, Any]:
        partitions = [
            {"precision": graph.precision, "operators": dict(Counter(node.op for node in graph.nodes).most_common())}
            for graph in self.graphs
        ]
        return {
            "name": self.method.name,
            "inputs": [item.as_json() for item in self.inputs],
            "outputs": [item.as_json() for item in self.outputs],
            "partitions": partitions,
            "cpu_operators": dict(Counter(self.method.foreign)),
        }

    def lines(self, lists_operators: bool) -> list[str]:
        report = self.as_json()
        lines = [f"method {self.method.name}"]
        for kind, items in (("input ", self.inputs), ("output", self.outputs)):
            lines += [f"  {kind} {item.name}: {describe(item.dtype, item.shape)}" for item in items]
        groups = [(f"Vulkan partition, {part['precision']}", part["operators"]) for part in report["partitions"]]
        for title, counts in [*groups, ("not delegated", report["cpu_operators"])]:
            lines.append(f"  {title}: {sum(counts.values())} operators")
            lines += [f"    {count:5} {op}" for op, count in counts.items() if lists_operators]
        return lines
