"""Folds a layer norm into the linear layers that read it, so that they need not wait for its dispatch.

A norm's shift and gain are linear, so they move into the weights at load. The matmul sees every element of its rows
anyway, and divides its results by their deviation. That is repeated for each column of tiles, so it pays only
where a dispatch costs more than arithmetic: in small products on matrix units.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from vkdelegate.compiler.ir.layout import Storages
from vkdelegate.compiler.ir.primitives import ROW_ALIGNMENT, NormalizedMatmul, Tensor, pointwise, tensors_read
from vkdelegate.compiler.ir.scalar import Scalar
from vkdelegate.compiler.kernels.matmul_tiles import has_matrix_units
from vkdelegate.compiler.ops.common import At, add_bias, aligned_rows, read, reduce_field, reshape
from vkdelegate.compiler.ops.reductions import mean_over
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.passes.inlining import Stage
from vkdelegate.serialization.graph import Argument, Graph, Node, Value
from vkdelegate.serialization.symbolic import product, upper
from vkdelegate.serialization.target import Target

_MOST_MULTIPLY_ADDS = 1 << 23  # for each compute unit


def with_folded_norms(graph: Graph, target: Target, unfolded: Container[Value]) -> Graph:
    """`unfolded` are the results of linear layers to leave alone."""
    # A decoder's plan for one step reads the weights as they are, and a second copy would double its memory.
    if graph.precision != "fp16" or not has_matrix_units(target) or graph.updates:
        return graph
    producers = {node.results[0]: node for node in graph.nodes}
    readers = Counter(value.data.key for node in graph.nodes for value in node.operands if value.data)

    def folded(node: Node) -> Node:
        if node.op != "aten.linear.default" or node.results[0] in unfolded:
            return node
        normalized, weight, bias = node.arguments.values()
        assert isinstance(normalized, Value) and isinstance(weight, Value)
        norm = producers.get(normalized)
        if not norm or norm.op != "aten.native_layer_norm.default" or norm.is_single or node.is_single:
            return node
        x, row, gain, shift, epsilon = norm.arguments.values()
        rows, depth = upper(product(normalized.shape[:-1])), upper(normalized.shape[-1])
        is_plain = row == (depth,) and depth > 0 and depth % ROW_ALIGNMENT == 0 and len(weight.shape) == 2
        is_own = weight.data and weight.data.dtype == "float16" and readers[weight.data.key] == 1
        is_constant = all(item.data for item in (gain, shift) if isinstance(item, Value))
        is_small = rows > 1 and rows * upper(product(weight.shape)) <= _MOST_MULTIPLY_ADDS * target.compute_units
        if not (is_plain and is_own and is_constant and is_small):
            return node
        arguments: dict[str, Argument] = {
            "input": x,
            "gain": gain,
            "shift": shift,
            "epsilon": epsilon,
            "weight": weight,
            "bias": bias,
        }
        return replace(node, op="folded.normalized_linear.default", arguments=arguments)

    return replace(graph, nodes=tuple(map(folded, graph.nodes)))


def is_lossy(stage: Stage, storages: Storages) -> bool:
    """Whether the stage would round something to half that a separate norm reads in single."""
    return isinstance(stage.tensor, NormalizedMatmul) and not (
        stage.allows_half and all(storages[tensor].dtype == "float16" for tensor in tensors_read(stage.fields))
    )


@lowers("folded::normalized_linear")
def normalized_linear(
    out: Value, x: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float, weight: Tensor, bias: Tensor | None
) -> Tensor:
    (outputs, depth), rows = weight.shape, product(x.shape[:-1])

    def times(vector: Tensor | None, at: At) -> Scalar:
        return read(weight, at, "float32") * read(vector or 1.0, at, "float32")

    # Weights that sum to zero take no notice of a row's mean.
    mean = mean_over(pointwise(weight.shape, lambda at: times(gain, at)), (1,))
    centred = pointwise(weight.shape, lambda at: times(gain, at) - mean[at])
    a, b = reshape(aligned_rows(x), (1, rows, depth)), reshape(aligned_rows(centred), (1, outputs, depth))
    result = NormalizedMatmul((1, rows, outputs), "float32", (a.field, b.field), eps)
    if shift:
        bias = add_bias(reduce_field("add", (outputs,), (depth,), lambda at, step: times(shift, (*at, *step))), bias)
    return add_bias(reshape(result, out.shape), bias)
