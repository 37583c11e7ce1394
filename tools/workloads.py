"""Graphs of one kernel each, built without torch, with their results by numpy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vkdelegate.runtime.execution.executable import Array
from vkdelegate.serialization.graph import Graph, Node, Precision, Value, WeightData


@dataclass(frozen=True)
class Workload:
    graph: Graph
    inputs: list[Array]
    weights: dict[str, memoryview]
    expected: Callable[[], Array]


class _Builder:
    def __init__(self, precision: Precision = "fp32") -> None:
        self._precision, self._random = precision, np.random.default_rng(0)
        self.arrays: dict[Value, Array] = {}
        self._nodes: list[Node] = []

    def tensor(self, *shape: int, dtype: str = "float32", is_weight: bool = False) -> Value:
        """Small multiples of an eighth, which every precision holds exactly."""
        codes = self._random.integers(-8, 8, shape, np.int8)
        stored = "float16" if is_weight and dtype == "float32" and self._precision != "fp32" else dtype
        name = f"tensor{len(self.arrays)}"
        value = Value(name, dtype, shape, WeightData(name, stored) if is_weight else None)
        self.arrays[value] = codes if dtype == "int8" else (codes * np.float32(0.125)).astype(stored, copy=False)
        return value

    def call(self, op: str, shape: tuple[int, ...], *arguments: Any, dtype: str = "float32") -> Value:
        result = Value(f"result{len(self._nodes)}", dtype, shape)
        name = op if op.startswith("vkdelegate.") else f"aten.{op}"
        self._nodes.append(Node(name, {str(n): argument for n, argument in enumerate(arguments)}, (result,)))
        return result

    def finish(self, expected: Callable[..., Array]) -> Workload:
        results, inputs = [node.results[0] for node in self._nodes], [v for v in self.arrays if not v.data]
        graph = Graph(self._precision, (), (*self.arrays, *results), tuple(self._nodes), tuple(inputs), (results[-1],))
        weights = {v.name: array.reshape(-1).view(np.uint8).data for v, array in self.arrays.items() if v.data}
        singles = (array.astype(np.float32) for array in self.arrays.values())
        return Workload(graph, [self.arrays[value] for value in inputs], weights, lambda: expected(*singles))


def linear(m: int, n: int, k: int, precision: Precision = "fp32") -> Workload:
    build = _Builder(precision)
    build.call("linear.default", (m, n), build.tensor(m, k), build.tensor(n, k, is_weight=True), None)
    return build.finish(lambda x, weight: x @ weight.T)


def int8_linear(m: int, n: int, k: int) -> Workload:
    build = _Builder("fp16")
    x, codes = build.tensor(m, k), build.tensor(n, k, dtype="int8", is_weight=True)
    build.call("_weight_int8pack_mm.default", (m, n), x, codes, build.tensor(n, is_weight=True))
    return build.finish(lambda a, b, scales: a @ b.T * scales)


def half_linear(m: int, n: int, k: int) -> Workload:
    build = _Builder()
    x, weight = build.tensor(m, k, dtype="float16"), build.tensor(n, k, dtype="float16", is_weight=True)
    build.call("linear.default", (m, n), x, weight, None, dtype="float16")
    return build.finish(lambda a, b: a @ b.T)


def transposed_matmul(size: int) -> Workload:
    """Both operands are computed and lie across the summed axis, so they are turned first."""
    build, shape = _Builder(), (size, size)
    build.call(
        "mm.default", shape, build.call("permute.default", shape, build.tensor(*shape), (1, 0)), build.tensor(*shape)
    )
    return build.finish(lambda a, b: a.T @ b)


def integer_matmul(m: int, n: int, k: int) -> Workload:
    build = _Builder()
    a, b = build.tensor(m, k, dtype="int8"), build.tensor(k, n, dtype="int8", is_weight=True)
    build.call("_int_mm.default", (m, n), a, b, dtype="int32")
    return build.finish(lambda a, b: (a @ b).astype(np.int32))


def convolution(side: int, channels: int, is_depthwise: bool) -> Workload:
    build, groups, shape = _Builder(), channels if is_depthwise else 1, (1, side, side, channels)
    x = build.call("permute.default", (1, channels, side, side), build.tensor(*shape), (0, 3, 1, 2))
    weight = build.tensor(channels, channels // groups, 3, 3, is_weight=True)
    y = build.call(
        "convolution.default", (1, channels, side, side), x, weight, None, (1,), (1,), (1,), False, (0,), groups
    )
    build.call("permute.default", shape, y, (0, 2, 3, 1))

    def expected(image: Array, filters: Array) -> Array:
        windows = sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        formula = "nyxcij,ckij->nyxc" if is_depthwise else "nyxcij,ocij->nyxo"
        result: Array = np.einsum(formula, windows, filters, optimize=True)
        return result

    return build.finish(expected)


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    result: Array = weights / weights.sum(-1, keepdims=True)
    return result


def attention(queries: int, keys: int, precision: Precision = "fp32") -> Workload:
    build = _Builder(precision)
    operands = [build.tensor(1, 2, rows, 32) for rows in (queries, keys, keys)]
    build.call("scaled_dot_product_attention.default", (1, 2, queries, 32), *operands, None, 0.0, False, 1.0, False)
    return build.finish(lambda q, k, v: _softmax(q @ k.swapaxes(2, 3)) @ v)


def fourier(rows: int, length: int) -> Workload:
    build = _Builder()
    build.call("vkdelegate.fourier.default", (rows, length, 2), build.tensor(rows, length, 2), False)
    return build.finish(
        lambda pairs: np.fft.fft(pairs.view(np.complex64), axis=1).astype(np.complex64).view(np.float32)
    )


def suppression(boxes: int) -> Workload:
    """No overlap exceeds its threshold, so that the number of boxes kept is known."""
    build = _Builder()
    build.call(
        "vkdelegate.nms.default", (boxes,), build.tensor(boxes, 4), build.tensor(boxes), None, 1.0, dtype="int64"
    )
    return build.finish(lambda _, scores: np.argsort(-scores, kind="stable"))


def on_rows(kind: str, rows: int, length: int) -> Workload:
    """`kind` is add, transpose, softmax, rms_norm, sum or cumsum."""
    build, shape = _Builder(), (rows, length)
    x = build.tensor(*shape)
    if kind == "add":
        build.call("add.Tensor", shape, x, build.tensor(*shape), 1)
        return build.finish(np.add)
    forms: dict[str, tuple[str, tuple[int, ...], tuple[Any, ...], Callable[[Array], Array]]] = {
        "transpose": ("permute.default", shape[::-1], ((1, 0),), np.transpose),
        "softmax": ("_softmax.default", shape, (1, False), _softmax),
        "rms_norm": (
            "rms_norm.default",
            shape,
            (shape[1:], None, 0.0),
            lambda a: a / np.sqrt((a * a).mean(1, keepdims=True)),
        ),
        "sum": ("sum.dim_IntList", shape[:1], ((1,), False), lambda a: a.sum(1)),
        "cumsum": ("cumsum.default", shape, (1,), lambda a: a.cumsum(1)),
    }
    op, result_shape, arguments, expected = forms[kind]
    build.call(op, result_shape, x, *arguments)
    return build.finish(expected)
