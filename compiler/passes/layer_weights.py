"""Finds the weights of products and embeddings, which are all that `precision="fp16"` stores in half."""

from collections.abc import Iterator

from vkdelegate.compiler.ir.expressions import Tensor, loads, tensors_read
from vkdelegate.compiler.ir.primitives import Pointwise, Source, topological_order
from vkdelegate.compiler.ops.lowering import lower
from vkdelegate.compiler.passes.uses import Uses, multiplied
from vkdelegate.serialization.graph import Graph, Value


def layer_weights(graph: Graph) -> set[Value]:
    lowered = lower(graph)
    order = topological_order(lowered.results)
    constants: set[Tensor] = set()
    for tensor in order:
        if tensor.kind == "weight" if isinstance(tensor, Source) else constants.issuperset(tensor.inputs):
            constants.add(tensor)

    def multiplied_or_looked_up(reader: Tensor) -> Iterator[Tensor]:
        if operands := multiplied(reader):
            yield from tensors_read(operands)
        elif reader in found and reader in constants and isinstance(reader, Pointwise):
            yield from reader.inputs
        elif reader in found or (reader in lowered.origins and "embedding" in lowered.origins[reader].op):
            yield from (load.tensor for load in loads(*reader.bodies) if load.children)

    found: set[Tensor] = set()
    for reader in reversed(order):
        found.update(list(multiplied_or_looked_up(reader)))
    return {tensor.value for tensor in found - Uses(order).exact if isinstance(tensor, Source)}
