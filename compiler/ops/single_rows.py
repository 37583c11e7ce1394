"""Computes only the first or the last row of a model's final layers, where that is all that it keeps.

A classifier keeps its first token, and a decoder its last. The calls for all rows stay, for `verify`, and are unread.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vkdelegate.compiler.ops import elementwise, views
from vkdelegate.compiler.ops.registry import LOWERINGS
from vkdelegate.serialization.graph import Argument, Graph, Node, Value
from vkdelegate.serialization.symbolic import lower

_LINEAR = ("aten.linear.default", "folded.normalized_linear.default")
_NORMS = ("aten.native_layer_norm.default", "aten.rms_norm.default", "folded.layer_norm.default")


class _Row(NamedTuple):
    axis: int  # from the end, as broadcasting counts
    place: int  # 0 or -1


def _row_taken(node: Node) -> _Row | None:
    lowering = LOWERINGS.get(node.op)
    if lowering not in (views.select_, views.slice_):
        return None
    x, dim, index, *_ = node.arguments.values()
    assert isinstance(x, Value) and isinstance(dim, int)
    axis, index = dim % len(x.shape) - len(x.shape), index or 0
    is_one = lowering is views.select_ or node.results[0].shape[axis] == 1
    is_among_rows = axis < -1 and x.shape[axis] != 1 and lower(x.shape[axis]) > 0
    return _Row(axis, index) if is_one and is_among_rows and isinstance(index, int) and index in (0, -1) else None


def _operands_by_row(node: Node, axis: int) -> dict[str, Value]:
    """Those whose rows each make the same row of the first result. There are none if the call mixes its rows."""
    lowering, result, arguments = LOWERINGS.get(node.op), node.results[0], list(node.arguments.values())
    if lowering in elementwise.FORMULAS:
        tensors = {name: x for name, x in node.arguments.items() if isinstance(x, Value) and len(x.shape) >= -axis}
        return {name: x for name, x in tensors.items() if x.shape[axis] != 1}
    if node.op in _LINEAR:
        keeps_rows = len(node.operands[0].shape) == len(result.shape)
    elif node.op in _NORMS:
        keeps_rows = isinstance(arguments[1], tuple) and len(arguments[1]) == 1
    elif node.op == "aten.mean.dim":
        keeps_rows = arguments[1:3] == [(-1,), True]
    else:
        keeps_rows = lowering in (views.reshape, elementwise.to_dtype) and node.operands[0].shape == result.shape
    return dict(zip(node.arguments, node.operands[:1])) if keeps_rows else {}


def _sole_rows(graph: Graph) -> dict[Value, _Row]:
    """The results of which every reader wants the same one row, and whose calls can make it alone."""
    wanted: dict[Value, set[_Row | None]] = {x: {None} for x in (*graph.outputs, *(new for _, new in graph.updates))}
    found: dict[Value, _Row] = {}
    for node in reversed(graph.nodes):
        result, *others = node.results
        if node.op in _NORMS and wanted.keys().isdisjoint(node.results):
            continue  # all its readers have folded it in
        row, *rivals = wanted.get(result, {None})
        is_sole = not rivals and wanted.keys().isdisjoint(others)
        narrow = list(_operands_by_row(node, row.axis).values()) if row and is_sole else []
        if row and narrow:
            found[result] = row
        elif row := _row_taken(node):
            narrow = node.operands[:1]
        for operand in node.operands:
            is_narrow = narrow.count(operand) == node.operands.count(operand)
            wanted.setdefault(operand, set()).add(row if is_narrow else None)
    return found


def with_single_rows(graph: Graph) -> Graph:
    rows = _sole_rows(graph)
    narrowed: dict[tuple[Value, _Row], Value] = {}

    def narrow(value: Value, row: _Row) -> Value:
        shape = (*value.shape[: row.axis], 1, *value.shape[row.axis + 1 :])
        return narrowed.setdefault((value, row), replace(value, shape=shape, data=None))

    def with_copy(node: Node) -> Iterator[Node]:
        if row := rows.get(node.results[0]):
            yield node
            yield from copy(node, row)
        elif _row_taken(node) and (row := rows.get(node.operands[0])):
            yield replace(node, op="aten.view.default", arguments={"self": narrow(node.operands[0], row)})
        else:
            yield node

    def copy(node: Node, row: _Row) -> Iterator[Node]:
        operands = _operands_by_row(node, row.axis)
        for x in (x for x in operands.values() if (x, row) not in narrowed):
            cut: dict[str, Argument] = {"self": x, "dim": row.axis, "start": row.place, "end": None, "step": 1}
            yield replace(node, op="aten.slice.Tensor", arguments=cut, results=(narrow(x, row),))
        changed = {name: narrow(x, row) for name, x in operands.items()}
        results = tuple(narrow(result, row) for result in node.results)
        yield replace(node, arguments={**node.arguments, **changed}, results=results)

    return replace(graph, nodes=tuple(new for node in graph.nodes for new in with_copy(node)))
