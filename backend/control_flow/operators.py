"""The marks of a branch and of a loop. Each has a name, which is unique in its program."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vkdelegate.backend.data_sizes import size_up_to
from vkdelegate.backend.translator import aten_overload


def _unknown(examples: Iterable[Any]) -> list[Tensor]:
    """An empty tensor that is made from a constant of one element is a constant too, with whatever its memory held."""
    results = list(examples)
    for example in results:
        example.constant = None
    return results


@torch.library.custom_op("vkdelegate::choose", mutates_args=())
def choose(name: str, condition: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[Tensor]:
    """What serves only the other side is not computed."""
    return [x.clone() for x in (if_true if condition else if_false)]


@choose.register_fake
def _(name: str, condition: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[Tensor]:
    def merged(a: Tensor, b: Tensor) -> Tensor:
        are_equal = [statically_known_true(one == other) for one, other in zip(a.shape, b.shape)]
        shape = [one if equal else size_up_to(one, other) for equal, one, other in zip(are_equal, a.shape, b.shape)]
        return torch.empty_like(a) if all(are_equal) else a.new_empty(shape)

    return _unknown(map(merged, if_true, if_false))


@torch.library.custom_op("vkdelegate::begin_loop", mutates_args=())
def begin_loop(
    name: str, steps: int, initial: Sequence[Tensor], scanned: Sequence[Tensor], captured: Sequence[Tensor]
) -> list[Tensor]:
    """The carried values in a step, and then its row of each of `scanned`. The body is what depends on these.

    It takes all else that the body reads as `captured`, so that no partition can begin between the two.
    """
    raise NotImplementedError("only LoopInterpreter can run a flattened loop")


@begin_loop.register_fake
def _(name: str, steps: int, initial: Sequence[Tensor], scanned: Sequence[Tensor], captured: Any) -> list[Tensor]:
    return _unknown([*map(torch.empty_like, initial), *(x.new_empty(x.shape[1:]) for x in scanned)])


@torch.library.custom_op("vkdelegate::end_loop", mutates_args=())
def end_loop(
    name: str,
    steps: int,
    initial: Sequence[Tensor],
    following: Sequence[Tensor],
    stacked: Sequence[Tensor],
    goes_on: Tensor | None,
) -> list[Tensor]:
    """The carried values after the last step, and then `stacked` from all steps.

    The steps are taken again for as long as `goes_on` is true in the last.
    """
    raise NotImplementedError("only LoopInterpreter can run a flattened loop")


@end_loop.register_fake
def _(name: str, steps: int, initial: Sequence[Tensor], following: Any, stacked: Any, goes_on: Any) -> list[Tensor]:
    return _unknown([*map(torch.empty_like, initial), *(x.new_empty(steps, *x.shape) for x in stacked)])


CHOOSE, BEGIN_LOOP, END_LOOP = (
    getattr(torch.ops.vkdelegate, op).default for op in ("choose", "begin_loop", "end_loop")
)


def is_mark(node: fx.Node) -> bool:
    return aten_overload(node) in (CHOOSE, BEGIN_LOOP, END_LOOP)


def has_marks(graph: fx.Graph) -> bool:
    return any(map(is_mark, graph.nodes))
