"""Replaces tensors throughout a lowered graph."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from vkdelegate.compiler.ir.expressions import Field, Load, Scalar, Tensor, rewrite
from vkdelegate.compiler.ir.primitives import Source, topological_order
from vkdelegate.compiler.ops.lowering import Lowered


def rebuilt(lowered: Lowered, rule: Callable[[Tensor], Tensor]) -> Lowered:
    """`rule` gets each tensor with its inputs already replaced, and gives one with the same values."""
    new: dict[Tensor, Tensor] = {}
    origins = dict(lowered.origins)

    def redirected(load: Load) -> Scalar:
        return Load(load.dtype, new.get(load.tensor, load.tensor), load.index, load.mask)

    def redirected_field(operand: Field) -> Field:
        return Field(operand.shape, rewrite(operand.body, on_load=redirected))

    for old in lowered.order:
        is_stale = any(source in new for source in old.inputs)
        tensor = rule(old.with_operands(redirected_field) if is_stale else old)
        if tensor is not old:
            new[old] = tensor
            if old in origins:
                made = topological_order([tensor], skip=lambda known: known in origins or isinstance(known, Source))
                origins.update(dict.fromkeys(made, origins[old]))

    def each(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(new.get(tensor, tensor) for tensor in tensors)

    return replace(
        lowered,
        outputs=each(lowered.outputs),
        updates=each(lowered.updates),
        checks=each(lowered.checks),
        tensors={value: new.get(tensor, tensor) for value, tensor in lowered.tensors.items()},
        origins=origins,
        measures=dict(zip(lowered.measures, each(lowered.measures.values()))),
        reports=dict(zip(lowered.reports, each(lowered.reports.values()))),
    )
