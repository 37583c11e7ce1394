"""Folds a layer norm into the linear layers that read it, so that they need not wait for its dispatch.

A norm's shift and gain are linear, so they move into the weights at load, for every plan alike. The matmul sees every
element of its rows anyway, and can divide its results by their deviation. That is repeated for each column of tiles,
so it pays only where a dispatch costs more than arithmetic: in small products on matrix units.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vkdelegate.compiler.ir.expressions import Field, Purpose, Scalar, Tensor, loads
from vkdelegate.compiler.ir.layout import Storages
from vkdelegate.compiler.ir.limits import MAX_NORM_ROW, ROW_ALIGNMENT
from vkdelegate.compiler.ir.primitives import Matmul, Norm, Threshold, for_purpose, pointwise
from vkdelegate.compiler.ops.common import At, add_bias, aligned_rows, read, reduce_field, reshape
from vkdelegate.compiler.ops.normalization import layer_norm, normalize
from vkdelegate.compiler.ops.reductions import mean_over
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.passes.inlining import Stage
from vkdelegate.compiler.passes.sizes import SizeRange
from vkdelegate.serialization.graph import Argument, Graph, Node, Value
from vkdelegate.serialization.symbolic import Dim, lower, product, upper
from vkdelegate.serialization.target import Target

_MOST_MULTIPLY_ADDS = 1 << 23  # for each compute unit


def _most_rows(weights: Dim, target: Target) -> int:
    return _MOST_MULTIPLY_ADDS * target.compute_units // max(upper(weights), 1)


def with_gains_in_weights(graph: Graph, target: Target) -> Graph:
    """For a target with matrix units, wherever some size would let the norm be folded."""
    if graph.precision == "fp32":
        return graph
    producers = {node.results[0]: node for node in graph.nodes}
    readers = Counter(value.data.key for node in graph.nodes for value in node.operands if value.data)

    def folded(node: Node) -> Node:
        if node.op != "aten.linear.default":
            return node
        normalized, weight, bias = node.arguments.values()
        assert isinstance(normalized, Value) and isinstance(weight, Value)
        norm = producers.get(normalized)
        if not norm or norm.op != "aten.native_layer_norm.default" or norm.is_single or node.is_single:
            return node
        x, row, gain, shift, epsilon = norm.arguments.values()
        rows, depth = product(normalized.shape[:-1]), upper(normalized.shape[-1])
        is_plain = (
            row == (depth,) and 0 < depth <= MAX_NORM_ROW and depth % ROW_ALIGNMENT == 0 and len(weight.shape) == 2
        )
        is_own = weight.data and weight.data.dtype == "float16" and readers[weight.data.key] == 1
        is_constant = all(item.data for item in (gain, shift) if isinstance(item, Value))
        is_small = upper(rows) > 1 and lower(rows) <= _most_rows(product(weight.shape), target)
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

    nodes = list(map(folded, graph.nodes))
    norms = {old.operands[0] for old, new in zip(graph.nodes, nodes) if new is not old}
    nodes = [replace(node, op="folded.layer_norm.default") if node.results[0] in norms else node for node in nodes]
    return replace(graph, nodes=tuple(nodes))


def folding_threshold(tensor: Tensor, target: Target) -> Threshold | None:
    if not isinstance(tensor, Matmul) or not tensor.has_centred_weights:
        return None
    return Threshold(tensor.shape[1], _most_rows(product(tensor.b.shape), target))


def with_folded_norms(stages: Sequence[Stage], storages: Storages, sizes: SizeRange, target: Target) -> list[Stage]:
    """Only where the norm's input is half already, since the matmul would round it."""
    norms = {stage.tensor: stage.primitive for stage in stages if isinstance(stage.primitive, Norm)}

    def folded(stage: Stage) -> Stage:
        matmul = stage.primitive
        if not isinstance(matmul, Matmul) or not sizes.is_within(folding_threshold(matmul, target)):
            return stage
        (load,) = loads(matmul.a.body)
        norm = norms.get(load.tensor)
        if not norm or not stage.allows_half or any(storages[tensor].dtype != "float16" for tensor in norm.inputs):
            return stage
        rows = Field(matmul.a.shape, norm.values.at(load.index))
        return replace(stage, primitive=replace(matmul, a=rows, divides_by_deviation=True, epsilon=norm.epsilon))

    return list(map(folded, stages))


@lowers("folded::layer_norm")
def layer_norm_of_stored(out: Value, x: Tensor, *rest: Any) -> list[Tensor]:
    """For the norm's other readers. It has the same input as that of the linear layers, so the two are one."""
    return layer_norm(out, for_purpose(Purpose.STORED, x.field), *rest)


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
    normalized = normalize("layer_norm", for_purpose(Purpose.STORED, x.field), 1, eps)
    a, b = reshape(normalized, (1, rows, depth)), reshape(aligned_rows(centred), (1, outputs, depth))
    result = Matmul((1, rows, outputs), "float32", a.field, b.field, has_centred_weights=True)
    if shift:
        bias = add_bias(reduce_field("add", (outputs,), (depth,), lambda at, step: times(shift, (*at, *step))), bias)
    return add_bias(reshape(result, out.shape), bias)
