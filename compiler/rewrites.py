"""Changes to a graph before it is lowered."""

from dataclasses import replace

from vkdelegate.serialization import symbolic
from vkdelegate.serialization.graph import Argument, Graph, Node, Value
from vkdelegate.serialization.symbolic import Dim, Expr


def with_rms_norms(graph: Graph) -> Graph:
    """Recognize `x * rsqrt(mean(x ** 2, -1) + epsilon)`, which is how most models spell the norm."""
    producers = {result: node for node in graph.nodes for result in node.results}

    def arguments(value: Argument, *ops: str) -> list[Argument]:
        node = producers.get(value) if isinstance(value, Value) else None
        return list(node.arguments.values()) if node and node.op.removeprefix("aten.") in ops else []

    def number(value: Argument) -> Argument:
        if copied := arguments(value, "_to_copy.default", "dim_order_ops._to_dim_order_copy.default"):
            return number(copied[0])
        if filled := arguments(value, "full.default", "scalar_tensor.default"):
            return filled[isinstance(filled[0], tuple)]
        return value

    def base(value: Argument, exponent: float) -> Argument:
        power = arguments(value, "pow.Tensor_Scalar", "pow.Tensor_Tensor")
        return power[0] if power and number(power[1]) == exponent else None

    def epsilon_of(x: Argument, factor: Argument) -> float | None:
        shifted = next(iter(arguments(factor, "rsqrt.default")), base(factor, -0.5))
        match arguments(shifted, "add.Tensor", "add.Scalar"):
            case [mean, addend, 1] if isinstance(epsilon := number(addend), float) and isinstance(x, Value):
                match arguments(mean, "mean.dim"):
                    case [squares, (axis,), True, None] if axis in (-1, len(x.shape) - 1):
                        is_square = base(squares, 2) is x or arguments(squares, "mul.Tensor") == [x, x]
                        return epsilon if is_square else None
        return None

    def recognized(node: Node) -> Node:
        operands = arguments(node.results[0], "mul.Tensor")
        for x, factor in zip(operands, operands[::-1]):
            if isinstance(x, Value) and x.shape and (epsilon := epsilon_of(x, factor)) is not None:
                norm: dict[str, Argument] = {
                    "input": x,
                    "normalized_shape": x.shape[-1:],
                    "weight": None,
                    "eps": epsilon,
                }
                return (
                    replace(node, op="aten.rms_norm.default", arguments=norm)
                    if x.shape == node.results[0].shape
                    else node
                )
        return node

    return replace(graph, nodes=tuple(map(recognized, graph.nodes)))


def single_step(graph: Graph) -> Graph | None:
    """A model with state and one dynamic size is a decoder of some kind, and mostly runs with that size at 1."""
    symbols = {atom for value in graph.inputs for size in value.shape for atom in symbolic.atoms(size)}
    if not graph.updates or len(graph.symbols) != 1 or symbols != set(graph.symbols):
        return None
    if not graph.symbols[0].low <= 1 < graph.symbols[0].high:
        return None

    def size(dim: Dim) -> Dim:
        return symbolic.evaluate(dim, {graph.symbols[0]: 1})

    def argument(given: Argument) -> Argument:
        if isinstance(given, tuple):
            return tuple(map(argument, given))
        return values[given] if isinstance(given, Value) else size(given) if isinstance(given, Expr) else given

    def node(old: Node) -> Node:
        arguments = {name: argument(given) for name, given in old.arguments.items()}
        return replace(old, arguments=arguments, results=tuple(map(values.__getitem__, old.results)))

    values = {
        old: replace(old, shape=tuple(map(size, old.shape)), equals=None if old.equals is None else size(old.equals))
        for old in graph.values
    }
    return replace(
        graph,
        symbols=(),
        values=tuple(values.values()),
        nodes=tuple(map(node, graph.nodes)),
        inputs=tuple(map(values.__getitem__, graph.inputs)),
        outputs=tuple(map(values.__getitem__, graph.outputs)),
        updates=tuple((values[state], values[value]) for state, value in graph.updates),
    )
