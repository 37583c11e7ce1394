"""Recognizes `softmax(q @ k.mT * scale + bias) @ v`, which is how many models spell attention."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vkdelegate.compiler.ir.expressions import Const, Field, Op, Scalar, Tensor, constant
from vkdelegate.compiler.ir.limits import MAX_HEAD_SIZE
from vkdelegate.compiler.ir.operations import where
from vkdelegate.compiler.ir.primitives import Pointwise, Scoring, field, pointwise, seen_through
from vkdelegate.compiler.ops import views
from vkdelegate.compiler.ops.attention import attend, fits_one_kernel, mask_rows
from vkdelegate.compiler.ops.common import At, expand, move_axis, padded_rows, read, reshape
from vkdelegate.compiler.ops.producers import Producers
from vkdelegate.compiler.ops.registry import LOWERINGS, lowers
from vkdelegate.serialization.graph import Argument, Graph, Node, Value
from vkdelegate.serialization.symbolic import Shape

_MOST_STEPS = 16  # between the two products
_MOST_BIASES = 2  # for which every device has bindings to spare
_ABSORBING = -1e30  # no score changes such a bias by being added to it


class _Addend(NamedTuple):
    value: Value
    shape: Shape  # that the scores have when it is broadcast against them
    factor: float


class _Hiding(NamedTuple):
    """As by `masked_fill`."""

    condition: Value
    shape: Shape
    hides_where_true: bool
    fill: float


@dataclass(frozen=True)
class _Scores:
    """A product times `scale`, plus the addends, and in the end perhaps hidden in part."""

    product: Node
    scale: float = 1.0
    addends: tuple[_Addend, ...] = ()
    hiding: _Hiding | None = None

    def times(self, factor: float) -> "_Scores":
        addends = tuple(addend._replace(factor=addend.factor * factor) for addend in self.addends)
        return replace(self, scale=self.scale * factor, addends=addends)


class _Recognizer:
    def __init__(self, graph: Graph) -> None:
        self._producers = Producers(graph)
        results = (*graph.outputs, *(new for _, new in graph.updates))
        self._readers = Counter((*results, *(value for node in graph.nodes for value in node.operands)))

    def recognized(self, node: Node) -> Node:
        if node.op != "aten.bmm.default":
            return node
        weights, values = node.arguments.values()
        softmax = self._private_source(weights)
        if not softmax or softmax.op != "aten._softmax.default":
            return node
        (logits, axis, _), shape = softmax.arguments.values(), softmax.results[0].shape
        scores = self._scores(logits, _MOST_STEPS)
        if not scores or axis not in (-1, len(shape) - 1):
            return node
        queries, keys = scores.product.arguments.values()
        assert isinstance(weights, Value) and isinstance(queries, Value) and isinstance(values, Value)
        biases: list[_Addend | _Hiding] = [*scores.addends, *([scores.hiding] if scores.hiding else [])]
        keeps_shape = scores.product.results[0].shape == weights.shape
        keeps_rows = all(step[-2:] == weights.shape[1:] for step in (shape, *(bias.shape for bias in biases)))
        fits = fits_one_kernel(queries.shape[2], values.shape[2], values.shape[1]) and len(biases) <= _MOST_BIASES
        if not (keeps_shape and keeps_rows and fits):
            return node
        arguments: dict[str, Argument] = {
            "queries": queries,
            "keys": keys,
            "values": values,
            "shape": shape,
            "scale": scores.scale,
            "addends": scores.addends,
            "hiding": scores.hiding,
        }
        is_single = any(part.is_single for part in (scores.product, softmax, node))
        return replace(node, op="spelled.attention.default", arguments=arguments, is_single=is_single)

    def _private_source(self, value: Argument) -> Node | None:
        """What makes it, before any reshaping. None if anything else reads it, since it is then computed anyway."""
        while isinstance(value, Value) and value.dtype == "float32" and self._readers[value] == 1:
            node = self._producers.node(value)
            if not node or not _only_reshapes(node):
                return node
            value = node.operands[0]
        return None

    def _scores(self, value: Argument, steps: int) -> _Scores | None:
        node = self._private_source(value)
        if not node or not steps:
            return None
        shape = node.results[0].shape

        def unhidden(operand: Argument) -> _Scores | None:
            is_whole = isinstance(operand, Value) and operand.shape == shape
            scores = self._scores(operand, steps - 1) if is_whole else None
            return scores if scores and not scores.hiding else None

        match node.op.removeprefix("aten."), list(node.arguments.values()):
            case "bmm.default", _:
                return _Scores(node)
            case "mul.Tensor" | "mul.Scalar", [left, right]:
                for x, other in ((left, right), (right, left)):
                    if (factor := self._number(other)) and (scores := unhidden(x)):
                        return scores.times(factor)
            case "div.Tensor" | "div.Scalar", [x, other]:
                if (divisor := self._number(other)) and (scores := unhidden(x)):
                    return scores.times(1 / divisor)
            case "add.Tensor", [Value() as left, Value() as right, 1]:
                for x, addend in ((left, right), (right, left)):
                    if scores := unhidden(x):
                        return replace(scores, addends=(*scores.addends, _Addend(addend, shape, 1.0)))
            case "where.self", [Value() as condition, if_true, if_false]:
                for x, other, hides_where_true in ((if_false, if_true, True), (if_true, if_false, False)):
                    # The kernel tells a hidden score by its bias, so no other may have that one, unless both are lost.
                    if (fill := self._number(other)) and (scores := unhidden(x)):
                        is_told_apart = not scores.addends or fill <= _ABSORBING
                        hiding = _Hiding(condition, shape, hides_where_true, fill)
                        return replace(scores, hiding=hiding) if is_told_apart and fill < 0 else None
        return None

    def _number(self, value: Argument) -> float | None:
        """As a single."""
        number = self._producers.number(value)
        return float(constant(number, "float32").value) if isinstance(number, int | float) else None


def _only_reshapes(node: Node) -> bool:
    lowering = LOWERINGS.get(node.op)
    return lowering is views.reshape or (lowering is views.expand and node.operands[0].shape == node.results[0].shape)


def with_attention(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(map(_Recognizer(graph).recognized, graph.nodes)))


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """`x` as a tensor and the usual factor. Queries that are a part of a product could be scaled only in a copy."""
    load = seen_through(x.field)
    if load is not None and not load.mask and isinstance(scaled := load.tensor, Pointwise) and scaled.is_plain:
        match scaled.values.at(load.index):
            case Op("float32", "mul", (unscaled, Const(value=factor))) if MAX_HEAD_SIZE**-0.5 <= factor <= 1:
                return pointwise(x.shape, Field(x.shape, unscaled).at), factor
    return x, 1.0


@lowers("spelled::attention")
def spelled_attention(
    out: Value,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    shape: Shape,
    scale: float,
    addends: Sequence[tuple[Tensor, Shape, float]],
    hiding: tuple[Tensor, Shape, bool, float] | None,
) -> Tensor:
    padded = (*shape[:-1], padded_rows(keys).shape[-1])

    def like_scores(x: Tensor, broadcast: Shape, at: At, dtype: str) -> Scalar:
        return read(reshape(expand(mask_rows(x, shape[-1]), (*broadcast[:-1], padded[-1])), padded), at, dtype)

    def bias_at(at: At) -> Scalar:
        terms = [like_scores(x, broadcast, at, "float32") * factor for x, broadcast, factor in addends]
        bias = sum(terms[1:], terms[0]) if terms else constant(0, "float32")
        if not hiding:
            return bias
        condition, broadcast, hides_where_true, fill = hiding
        holds = like_scores(condition, broadcast, at, "bool")
        return where(holds, fill, bias) if hides_where_true else where(holds, bias, fill)

    queries, factor = _unscaled(queries)
    q, k, v = (reshape(x, (*shape[:-2], *x.shape[1:])) for x in (queries, move_axis(keys, 1, 2), values))
    bias = field(padded, bias_at) if addends or hiding else None
    scoring = Scoring(scale * factor, is_causal=False, fill=hiding[-1] if hiding else 0.0, hidden_row_is_nan=True)
    return reshape(attend(q, k, v, bias, scoring, 0, (*shape[:-1], values.shape[2])), out.shape)
