"""What a .pte holds, read without a device."""

from collections import Counter
from typing import Any

from vkdelegate.runtime.arguments import describe
from vkdelegate.runtime.signature import describe_method
from vkdelegate.serialization.plan import Parameter
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.symbolic import bounds


def _as_json(parameter: Parameter) -> dict[str, Any]:
    sizes = [size if isinstance(size, int) else dict(zip(("min", "max"), bounds(size))) for size in parameter.shape]
    return {"name": parameter.name, "dtype": parameter.dtype, "shape": sizes}


class MethodSummary:
    def __init__(self, file: ProgramFile, name: str) -> None:
        self.method = file.method(name)
        self.inputs, self.outputs, self.graphs = describe_method(self.method)

    def as_json(self) -> dict[str, Any]:
        partitions = [
            {"precision": graph.precision, "operators": dict(Counter(node.op for node in graph.nodes).most_common())}
            for graph in self.graphs
        ]
        return {
            "name": self.method.name,
            "inputs": [_as_json(item) for item in self.inputs],
            "outputs": [_as_json(item) for item in self.outputs],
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
