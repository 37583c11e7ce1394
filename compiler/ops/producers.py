"""Looks back from a graph's values to the calls that made them, to recognize what a model spells out."""

from vkdelegate.compiler.ir.expressions import constant
from vkdelegate.serialization.graph import Argument, Graph, Node, Value


class Producers:
    def __init__(self, graph: Graph) -> None:
        self._nodes = {result: node for node in graph.nodes for result in node.results}

    def node(self, value: Argument) -> Node | None:
        return self._nodes.get(value) if isinstance(value, Value) else None

    def arguments(self, value: Argument, *ops: str) -> list[Argument]:
        """Those of the call that made it, or none if that is not one of `ops`."""
        node = self.node(value)
        return list(node.arguments.values()) if node and node.op.removeprefix("aten.") in ops else []

    def number(self, value: Argument) -> Argument:
        """The edge dialect turns numbers into tensors. Anything else is returned as it is."""
        given: Argument = None
        if copied := self.arguments(value, "_to_copy.default", "dim_order_ops._to_dim_order_copy.default"):
            given = self.number(copied[0])
        elif filled := self.arguments(value, "full.default", "scalar_tensor.default"):
            given = filled[isinstance(filled[0], tuple)]
        if isinstance(value, Value) and isinstance(given, int | float):
            return constant(given, value.real_form[1]).value
        return value
