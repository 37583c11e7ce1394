"""`unique`, NMS and slices of their results, written so that their sizes have a bound. In torch they have none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, statically_known_true

from vkdelegate.backend.data_sizes import size_up_to
from vkdelegate.backend.editing import editable_copy
from vkdelegate.backend.translator import aten_overload, is_size_check

_aten = torch.ops.aten


@torch.library.custom_op("vkdelegate::nms", mutates_args=())
def nms(boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    """A box suppresses only those of its own class."""
    if classes is None:
        kept: Tensor = torch.ops.torchvision.nms(boxes, scores, threshold)
        return kept
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    for members in (torch.where(classes == number)[0] for number in classes.unique()):
        is_kept[members[torch.ops.torchvision.nms(boxes[members], scores[members], threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[is_kept[order]]


@nms.register_fake
def _(boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    return boxes.new_empty(size_up_to(boxes.shape[0]), dtype=torch.int64)


# The next two stand in for torchvision's, and run among that module's globals.
def plain_nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Any:
    """A trace of the original takes for granted that two boxes or more are kept."""
    return torch.ops.vkdelegate.nms(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    """The original branches on the number of boxes."""
    return torch.ops.vkdelegate.nms(boxes, scores, idxs, iou_threshold)


@torch.library.custom_op("vkdelegate::unique_rows", mutates_args=())
def unique_rows(rows: Tensor, sorts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct rows, where each row is among them, and how often each occurs. Unsorted, only neighbours merge."""
    unique: Callable[..., Any] = torch.unique if sorts else torch.unique_consecutive
    is_vector = rows.shape[1] == 1
    distinct, places, counts = unique(rows, return_inverse=True, return_counts=True, dim=None if is_vector else 0)
    return distinct.reshape(-1, rows.shape[1]), places.flatten(), counts


@unique_rows.register_fake
def _(rows: Tensor, sorts: bool) -> tuple[Tensor, Tensor, Tensor]:
    count = size_up_to(rows.shape[0])
    places, counts = (rows.new_empty(size, dtype=torch.int64) for size in (rows.shape[0], count))
    return rows.new_empty(count, rows.shape[1]), places, counts


def _unique(x: Tensor, dim: int | None, sorts: bool) -> tuple[Tensor, Tensor, Tensor]:
    if dim is None:
        distinct, places, counts = unique_rows(x.reshape(x.numel(), 1), sorts)
        return distinct[:, 0], places.reshape(x.shape), counts
    moved = x.movedim(dim, 0)
    distinct, places, counts = unique_rows(moved.reshape(moved.shape[0], moved.shape[1:].numel()), sorts)
    return distinct.reshape(distinct.shape[0], *moved.shape[1:]).movedim(0, dim).contiguous(), places, counts


def _unique_consecutive(x: Tensor, _inverse: bool = False, _counts: bool = False, dim: int | None = None) -> Any:
    return _unique(x, dim, sorts=False)


def _is_unplaced(limit: Any, size: Any) -> bool:
    """Whether only data can tell if a slice's limit counts from the end, or lies beyond it."""
    is_from_data = isinstance(limit, torch.SymInt) and bool(free_unbacked_symbols(limit))
    return is_from_data and not (guard_or_false(limit >= 0) and guard_or_false(limit <= size))


def _positions_between(start: Any, end: Any, step: int, size: Any) -> Tensor:
    def placed(limit: Any) -> Tensor:
        given = torch.scalar_tensor(limit, dtype=torch.int64)
        return torch.where(given < 0, given + size, given).clamp(min=0)

    positions, first = torch.arange(size), placed(0 if start is None else start)
    is_inside = (positions >= first) & (positions < placed(size if end is None else end))
    return (is_inside & ((positions - first) % step == 0)).nonzero()[:, 0]


def _is_plain_slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, _step: int = 1) -> bool:
    size = x.shape[dim]
    return not (free_unbacked_symbols(size) or _is_unplaced(start, size) or _is_unplaced(end, size))


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """As a gather, since ExecuTorch cannot trace a slice along a size from data, or to a limit from data."""
    if _is_plain_slice(x, dim, start, end):
        return NotImplemented
    size = x.shape[dim]
    if _is_unplaced(start, size) or _is_unplaced(end, size):
        return x.index_select(dim, _positions_between(start, end, step, size))

    def clamped(place: Any) -> Any:
        return torch.sym_max(place + size, 0) if guard_or_false(place < 0) else torch.sym_min(place, size)

    first, last = clamped(start or 0), size if end is None or statically_known_true(end >= size) else clamped(end)
    return x.index_select(dim, torch.arange(torch.sym_max(last - first + step - 1, 0) // step) * step + first)


_BOUNDED: dict[str, Callable[..., Any]] = {
    "aten._unique2.default": lambda x, *_: _unique(x, None, sorts=True),
    "aten.unique_dim.default": lambda x, dim, *_: _unique(x, dim, sorts=True),
    "aten.unique_consecutive.default": _unique_consecutive,
    "aten.slice.Tensor": _slice,
    "torchvision.nms.default": lambda boxes, scores, threshold: nms(boxes, scores, None, threshold),
}


def _unbounded(graph: fx.Graph) -> list[fx.Node]:
    def stays(node: fx.Node) -> bool:
        examples: Any = fx.map_arg(node.args, lambda source: source.meta["val"])
        return node.target is _aten.slice.Tensor and _is_plain_slice(*examples)

    return [node for node in graph.nodes if str(aten_overload(node)) in _BOUNDED and not stays(node)]


def _drop_floor_of_two(graph: fx.Graph) -> None:
    """torchvision's NMS declares that it keeps two boxes or more, which it does not."""
    counts = (node.meta["val"].shape[0] for node in graph.nodes if str(node.target) == "torchvision.nms.default")
    floors = [count.node.expr >= 2 for count in counts]
    for check in filter(is_size_check, list(graph.nodes)):
        if any(
            isinstance(x := holds.meta["val"], torch.SymBool) and x.node.expr in floors
            for holds in check.all_input_nodes
        ):
            graph.erase_node(check)


def with_bounded_selections(program: ExportedProgram) -> ExportedProgram:
    if not _unbounded(program.graph):
        return program
    program = editable_copy(program)
    _drop_floor_of_two(program.graph)
    nodes = _unbounded(program.graph)
    for node in nodes:
        node.meta.pop("unbacked_bindings", None)  # or the new size would take the old one's place, with no bound
    program.graph_module.recompile()
    program = program.run_decompositions({node.target: _BOUNDED[str(node.target)] for node in nodes})
    return program
