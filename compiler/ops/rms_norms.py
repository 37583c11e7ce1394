"""Recognizes `x * rsqrt(mean(x ** 2, -1) + epsilon)`, which is how most models spell the RMS norm."""

from dataclasses import replace

from vkdelegate.compiler.ops.producers import Producers
from vkdelegate.serialization.graph import Argument, Graph, Node, Value


def with_rms_norms(graph: Graph) -> Graph:
    producers = Producers(graph)
    arguments, number = producers.arguments, producers.number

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
