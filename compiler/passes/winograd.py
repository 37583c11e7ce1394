"""Winograd's F(2x2, 3x3): a tile of 2x2 outputs from 16 multiplications instead of 36.

It rounds more, and spreads an infinity over its tile, so it is used only under `precision="fp16-fast"`. Its transforms
pass through memory, which pays only for many channels, and never against matrix units.
"""

from collections.abc import Callable
from dataclasses import replace

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, cast
from vkdelegate.compiler.ir.operations import select
from vkdelegate.compiler.ir.positions import flatten, unflatten
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, add_bias, aligned_rows, move_axis, padded, per_axis
from vkdelegate.compiler.ops.linear import multiply
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Graph, Node, Value
from vkdelegate.serialization.symbolic import Dim, ceil_div, minimum, product, upper

_LEAST_CHANNELS = 128
_LEAST_PIXELS = 196  # with fewer, the time goes to reading the weights, which the transform makes larger
_SIDE = 4  # of a transformed tile

Line = Callable[[Dim], Scalar]
Transform = Callable[[Line, Dim], Scalar]  # one element of a transformed line


def with_winograd(graph: Graph) -> Graph:
    """For a target without matrix units."""

    def rewritten(node: Node) -> Node:
        if node.op != "aten.convolution.default" or node.is_single:
            return node
        x, weight, bias, stride, padding, dilation, is_transposed, _, groups = node.arguments.values()
        assert isinstance(weight, Value) and isinstance(stride, tuple) and isinstance(dilation, tuple)
        images, _, *sides = node.results[0].shape
        is_plain = weight.shape[2:] == (3, 3) and {*stride, *dilation, groups} == {1} and not is_transposed
        is_large = (
            min(map(upper, weight.shape[:2])) >= _LEAST_CHANNELS and upper(images * product(sides)) >= _LEAST_PIXELS
        )
        if not is_plain or not is_large or not weight.data or weight.data.dtype != "float16":
            return node
        arguments = {"input": x, "weight": weight, "bias": bias, "padding": padding}
        return replace(node, op="winograd.convolution.default", arguments=arguments)

    return replace(graph, nodes=tuple(map(rewritten, graph.nodes))) if graph.precision == "fp16-fast" else graph


def _at(place: Dim, wanted: int, value: float, otherwise: float) -> Scalar:
    return select([place - wanted, wanted - place], cast(value, "float32"), otherwise)


def _of_inputs(d: Line, place: Dim) -> Scalar:
    """d0 - d2, d1 + d2, d1 - d2 and d1 - d3."""
    return d(minimum(place, 1)) + _at(place, 1, 1, -1) * d(2 + place // 3)


def _of_weights(g: Line, place: Dim) -> Scalar:
    """g0, (g0 + g1 + g2) / 2, (g1 - g0 - g2) / 2 and g2."""
    middle = (g(1) + _at(place, 1, 1, -1) * (g(0) + g(2))) * 0.5
    return select([place - 1, 2 - place], middle, select([-place], g(0), g(2)))


def _of_products(m: Line, place: Dim) -> Scalar:
    """m0 + m1 + m2 and m1 - m2 - m3."""
    return m(place) + _at(place, 0, 1, -1) * (m(place + 1) + m(place + 2))


def _in_both_axes(transform: Transform, element: Callable[[Dim, Dim], Scalar], row: Dim, column: Dim) -> Scalar:
    return transform(lambda y: transform(lambda x: cast(element(y, x), "float32"), column), row)


@lowers("winograd::convolution")
def winograd_convolution(
    out: Value, x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]
) -> Tensor:
    (images, outputs, height, width), (top, left) = out.shape, per_axis(padding, 2)
    source, kernel = aligned_rows(move_axis(x, 1, -1)), aligned_rows(move_axis(weight, 1, -1))
    tiles, channels = (images, ceil_div(height, 2), ceil_div(width, 2)), source.shape[-1]

    def transformed_input(at: At) -> Scalar:
        (image, down, across), place, channel = unflatten(at[0], tiles), unflatten(at[1], (_SIDE, _SIDE)), at[2]
        return _in_both_axes(
            _of_inputs, lambda y, x: padded(source, (image, 2 * down - top + y, 2 * across - left + x, channel)), *place
        )

    def transformed_weight(at: At) -> Scalar:
        return _in_both_axes(_of_weights, lambda y, x: kernel[at[1], y, x, at[2]], *unflatten(at[0], (_SIDE, _SIDE)))

    # A tile's elements are neighbours in memory, so that the threads that make them share their loads.
    by_tile = aligned_rows(pointwise((product(tiles), _SIDE**2, channels), transformed_input))
    filters = aligned_rows(pointwise((_SIDE**2, outputs, channels), transformed_weight))
    products = multiply(move_axis(by_tile, 1, 0), filters)

    def result(at: At) -> Scalar:
        image, row, column, channel = at
        tile = flatten((image, row // 2, column // 2), tiles)
        return _in_both_axes(_of_products, lambda y, x: products[y * _SIDE + x, tile, channel], row % 2, column % 2)

    return move_axis(add_bias(pointwise((images, height, width, outputs), result), bias), -1, 1)
