"""Branches and loops, in the flat form that `backend/control_flow/` gives them."""

from collections.abc import Sequence

from vkdelegate.compiler.ir.expressions import Tensor, cast
from vkdelegate.compiler.ir.loops import Loop
from vkdelegate.compiler.ir.operations import select
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import convert, full, reshape
from vkdelegate.compiler.ops.measures import measure, private_size
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape


def _truth(condition: Tensor) -> Tensor:
    return convert(reshape(condition, ()), "bool")


@lowers("vkdelegate::choose", takes_all_results=True)
def choose(
    outs: Sequence[Value], name: str, condition: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor]
) -> list[Tensor]:
    """Each side is read under a mask of the condition, so whatever serves only that side is skipped without it."""
    taken = private_size(f"{name}.taken", 1)

    def chosen(shape: Shape, a: Tensor, b: Tensor) -> Tensor:
        return pointwise(shape, lambda at: select([taken - 1], a[at], select([-taken], b[at], 0)))

    sides = list(zip(outs, if_true, if_false))
    sizes = [
        measure(size, chosen((), full((), one, "int32"), full((), other, "int32"))[()])
        for out, a, b in sides
        for size, one, other in zip(out.shape, a.shape, b.shape)
        if not size == one == other
    ]
    results = [chosen(out.shape, a, b) for out, a, b in sides]
    return [*results, measure(taken, cast(_truth(condition)[()], "int32")), *sizes]


@lowers("vkdelegate::begin_loop")
def begin_loop(
    out: Value, name: str, steps: Dim, initial: Sequence[Tensor], scanned: Sequence[Tensor], _captured: object
) -> list[Tensor]:
    loop = Loop(name, steps)

    def row(x: Tensor) -> Tensor:
        return pointwise(x.shape[1:], lambda at: x[(loop.counter.expr, *at)])

    return [*loop.carried(initial), *map(row, scanned)]


@lowers("vkdelegate::end_loop")
def end_loop(
    out: Value,
    name: str,
    steps: Dim,
    initial: Sequence[Tensor],
    following: Sequence[Tensor],
    stacked: Sequence[Tensor],
    goes_on: Tensor | None,
) -> list[Tensor]:
    return Loop(name, steps).results(initial, following, stacked, goes_on and _truth(goes_on))
