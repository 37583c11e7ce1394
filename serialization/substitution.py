"""Copies a graph with other sizes or other data."""

from collections.abc import Callable
from dataclasses import replace

from vkdelegate.serialization.graph import Argument, Graph, Node, Value, WeightData
from vkdelegate.serialization.symbolic import Dim, Expr


def substituted(
    graph: Graph,
    new_size: Callable[[Dim], Dim] = lambda size: size,
    new_data: Callable[[Value], WeightData | None] = lambda value: value.data,
) -> Graph:
    def value(old: Value) -> Value:
        equals = None if old.equals is None else new_size(old.equals)
        return replace(old, shape=tuple(map(new_size, old.shape)), data=new_data(old), equals=equals)

    def argument(old: Argument) -> Argument:
        if isinstance(old, tuple):
            return tuple(map(argument, old))
        return values[old] if isinstance(old, Value) else new_size(old) if isinstance(old, Expr) else old

    def node(old: Node) -> Node:
        arguments = {name: argument(given) for name, given in old.arguments.items()}
        return replace(old, arguments=arguments, results=tuple(values[result] for result in old.results))

    values = {old: value(old) for old in graph.values}
    return replace(
        graph,
        values=tuple(values.values()),
        nodes=tuple(map(node, graph.nodes)),
        inputs=tuple(values[old] for old in graph.inputs),
        outputs=tuple(values[old] for old in graph.outputs),
        updates=tuple((values[state], values[new]) for state, new in graph.updates),
        conditions=tuple(replace(old, margin=new_size(old.margin)) for old in graph.conditions),
    )
