"""What a .pte holds, read without a device."""

from collections import Counter
from typing import Any

from vkdelegate.runtime.execution.arguments import describe
from vkdelegate.runtime.session import graph_sources
from vkdelegate.runtime.signature import describe_method
from vkdelegate.serialization.interface import read_interface
from vkdelegate.serialization.plan import Parameter, Plan, Role
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.symbolic import bounds
from vkdelegate.serialization.target import LIMITS


def _as_json(parameter: Parameter) -> dict[str, Any]:
    sizes = [size if isinstance(size, int) else dict(zip(("min", "max"), bounds(size))) for size in parameter.shape]
    return {"name": parameter.name, "dtype": parameter.dtype, "shape": sizes}


def _plan_as_json(target: str, plan: Plan) -> dict[str, Any]:
    return {
        "target": target,
        "dispatches": len(plan.dispatches),
        "shaders": len(plan.shaders),
        "activation_bytes": sum(buffer.size for buffer in plan.buffers if buffer.role in (Role.ARENA, Role.IMAGE)),
        "needs": {name: getattr(plan.needs, name) for name in ("features", *LIMITS)},
    }


class MethodSummary:
    def __init__(self, file: ProgramFile, name: str) -> None:
        self.method = file.method(name)
        self.inputs, self.outputs, self.graphs = describe_method(self.method, read_interface(file, self.method))

    def as_json(self) -> dict[str, Any]:
        partitions = [
            {
                "precision": graph.precision,
                "storage": graph.storage,
                "operators": dict(Counter(node.op for node in graph.nodes).most_common()),
                "plans": [_plan_as_json(name, plans[-1]) for name, plans in source.stored_plans().items()],
            }
            for graph, source in zip(self.graphs, graph_sources(self.method))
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
        groups = [(f"Vulkan partition, {p['precision']}", p["operators"], p["plans"]) for p in report["partitions"]]
        for title, counts, plans in [*groups, ("not delegated", report["cpu_operators"], None)]:
            lines.append(f"  {title}: {sum(counts.values())} operators")
            lines += [f"    {count:5} {op}" for op, count in counts.items() if lists_operators]
            lines += ["    no stored plan: a device needs a shader compiler"] * (plans == [])
            lines += [
                f"    plan for {plan['target']}: {plan['dispatches']} dispatches, {plan['shaders']} shaders, "
                f"{plan['activation_bytes'] / 1e6:.1f} MB of activations; "
                f"needs {', '.join(plan['needs']['features']) or 'no optional feature'}"
                for plan in plans or ()
            ]
        return lines
