"""Lets a decoder's attention take the newest key and value from their source, and not wait for the cache to get them.

That saves a barrier in each layer. The caches are then written at the end of the run.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vkdelegate.compiler.ir.expressions import (
    Field,
    Load,
    as_dim,
    cast,
    indices_of,
    loads,
    rewrite,
)
from vkdelegate.compiler.ir.layout import Storages, bindings_for
from vkdelegate.compiler.ir.positions import axes, unflatten
from vkdelegate.compiler.ir.primitives import Attention, Scatter, Source
from vkdelegate.compiler.passes.inlining import RESERVED_BINDINGS, Stage
from vkdelegate.serialization.symbolic import Dim
from vkdelegate.serialization.target import Target


class _Parts(NamedTuple):
    older: Field  # the cache before this run's write
    newest: Field
    row: Dim  # where the newest belongs


def with_forwarded_rows(
    stages: Sequence[Stage], states: Sequence[Source], storages: Storages, target: Target
) -> list[Stage]:
    if target.traits.is_lean:
        return list(stages)
    readers = Counter(tensor for stage in stages for tensor in stage.primitive.inputs)
    sources = {state.value: state for state in states}
    writes = {
        stage.tensor: (stage.primitive, sources[stage.primitive.state])
        for stage in stages
        if isinstance(stage.primitive, Scatter) and stage.primitive.state and readers[stage.tensor] == 1
    }

    def parts(rows: Field) -> _Parts | None:
        read = loads(rows.body)
        return _split(rows, read[0], *writes[read[0].tensor]) if len(read) == 1 and read[0].tensor in writes else None

    def forwarded(stage: Stage) -> Stage:
        attention = stage.primitive
        if not isinstance(attention, Attention) or attention.queries.shape[2] != 1:
            return stage
        key, value = parts(attention.keys), parts(attention.values)
        if not key or not value or key.row != value.row:
            return stage
        row = Field((1,), cast(key.row, "int32"))
        attention = replace(
            attention,
            keys=key.older,
            values=value.older,
            newest_key=key.newest,
            newest_value=value.newest,
            newest_row=row,
        )
        bindings = bindings_for((stage.tensor, *attention.inputs), storages, target)
        return replace(stage, primitive=attention) if bindings + RESERVED_BINDINGS <= target.max_bindings else stage

    return list(map(forwarded, stages))


def _split(rows: Field, load: Load, write: Scatter, state: Source) -> _Parts | None:
    """None unless `write` replaces exactly one of `rows`, which are [batch, head, row, column], in every head."""
    along = axes(rows.shape)[2]
    varying = [axis for axis, at in enumerate(load.index) if indices_of(at) & indices_of(along)]
    if load.mask or len(varying) != 1 or load.index[varying[0]] != along:
        return None
    (axis,), (new, addresses) = varying, (write.values, write.addresses)
    place = unflatten(as_dim(addresses.body), state.shape)
    is_whole_row = new.shape == (*state.shape[:axis], 1, *state.shape[axis + 1 :])
    if not is_whole_row or indices_of(place[axis]) or (*place[:axis], 0, *place[axis + 1 :]) != axes(new.shape):
        return None
    older = rewrite(rows.body, on_load=lambda _: state[load.index])
    newest = rewrite(rows.body, on_load=lambda _: new.at(load.index))
    return _Parts(Field(rows.shape, older), Field((*rows.shape[:2], 1, rows.shape[3]), newest), place[axis])
