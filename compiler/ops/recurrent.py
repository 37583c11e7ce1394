"""LSTM, GRU and plain recurrent layers, as loops over time."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TypeAlias

from vkdelegate.compiler.ir.expressions import Tensor, cast
from vkdelegate.compiler.ir.limits import FEW_ROWS
from vkdelegate.compiler.ir.loops import Loop
from vkdelegate.compiler.ir.operations import where
from vkdelegate.compiler.ir.primitives import Threshold, either, pointwise
from vkdelegate.compiler.ops.common import compute_dtype, convert, full, move_axis, reshape
from vkdelegate.compiler.ops.recurrent_cells import Weights, next_states
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.views import joined
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, ceil_div, minimum, upper

States: TypeAlias = Sequence[Sequence[Tensor]]  # for each layer or direction, its hidden state and any cell state

_CHUNK = 10  # steps by which a layer lags behind the one below it, where they overlap
_LONGEST_IN_TURN = 4 * _CHUNK  # up to here, that lag costs about as much as overlapping saves


def _like(states: States, flat: Sequence[Tensor]) -> States:
    each = len(states[0])
    return [flat[number * each : (number + 1) * each] for number in range(len(states))]


def _layer(name: str, kind: str, x: Tensor, weights: Sequence[Weights], initial: States) -> tuple[Tensor, States]:
    """The outputs at all times, and the last states. The directions share a loop."""
    loop, firsts = Loop(name, x.shape[0]), list(chain(*initial))

    def backwards(time: Dim) -> Dim:
        return loop.steps - 1 - time

    times = loop.counter.expr, backwards(loop.counter.expr)
    following = [next_states(kind, x, *own) for own in zip(times, weights, _like(initial, loop.carried(firsts)))]
    results = loop.results(firsts, list(chain(*following)), [own[0] for own in following])
    forward, *backward = results[len(firsts) :]
    reordered = [pointwise(forward.shape, lambda at: backward[0][(backwards(at[0]), *at[1:])])] if backward else []
    return joined([forward, *reordered], 2), _like(initial, results)


def _layers_in_turn(
    name: str, kind: str, x: Tensor, weights: Sequence[Weights], initial: States, directions: int
) -> tuple[Tensor, States]:
    last: list[Sequence[Tensor]] = []
    for first in range(0, len(weights), directions):
        own = slice(first, first + directions)
        x, ends = _layer(f"{name}.layer{first // directions}", kind, x, weights[own], initial[own])
        last += ends
    return x, last


def _overlapping_layers(
    name: str, kind: str, x: Tensor, weights: Sequence[Weights], initial: States
) -> tuple[Tensor, States]:
    """In a round, each layer takes the chunk that the one below made in the last. So their steps share barriers."""
    length, lag = x.shape[0], len(weights) - 1
    rounds, steps = Loop(f"{name}.rounds", ceil_div(length, _CHUNK) + lag), Loop(f"{name}.steps", _CHUNK)
    blank_chunks = [full((_CHUNK, *hidden.shape), 0, x.dtype) for hidden, *_ in initial[:lag]]
    firsts = [*chain(*initial), *blank_chunks]
    carried = rounds.carried(firsts)
    before_round, chunks = carried[:-lag], carried[-lag:]

    def advanced(layer: int, states: Sequence[Tensor]) -> list[Tensor]:
        time = (rounds.counter.expr - layer) * _CHUNK + steps.counter.expr
        source, row = (chunks[layer - 1], steps.counter.expr) if layer else (x, minimum(time, length - 1))
        is_at_work = (cast(time, "int32") >= 0) & (cast(time, "int32") < length)

        def changed(new: Tensor, old: Tensor) -> Tensor:
            return pointwise(old.shape, lambda at: where(is_at_work, new[at], old[at]))

        return list(map(changed, next_states(kind, source, row, weights[layer], states), states))

    following = [advanced(*own) for own in enumerate(_like(initial, steps.carried(before_round)))]
    *handed_on, top_chunk = steps.results(before_round, list(chain(*following)), [own[0] for own in following])
    *last, by_round = rounds.results(firsts, handed_on, [top_chunk])
    shape = (length, *top_chunk.shape[1:])
    return pointwise(shape, lambda at: by_round[(at[0] // _CHUNK + lag, at[0] % _CHUNK, *at[1:])]), _like(initial, last)


def _grouped(flat: Sequence[Tensor], count: int, has_biases: bool) -> Iterator[Weights]:
    each = len(flat) // count
    for start in range(0, len(flat), each):
        of_input, of_hidden, *others = flat[start : start + each]
        input_bias, hidden_bias = (others.pop(0), others.pop(0)) if has_biases else (None, None)
        yield Weights(of_input, of_hidden, input_bias, hidden_bias, others[0] if others else None)


@lowers("vkdelegate::recurrent")
def recurrent(
    out: Value,
    kind: str,
    x: Tensor,
    initial: Sequence[Tensor],
    flat_weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Tensor]:
    dtype, directions = compute_dtype(x.dtype), 1 + is_bidirectional
    weights = list(_grouped([convert(weight, dtype) for weight in flat_weights], layers * directions, has_biases))

    def first_state(states: Tensor, number: int) -> Tensor:
        return convert(pointwise(states.shape[1:], lambda at: states[(number, *at)]), dtype)

    def results(outputs: Tensor, last: States) -> list[Tensor]:
        stacked = (joined([reshape(state, (1, *state.shape)) for state in states], 0) for states in zip(*last))
        return [move_axis(outputs, 0, 1) if is_batch_first else outputs, *stacked]

    x = convert(move_axis(x, 1, 0) if is_batch_first else x, dtype)
    length, batch, _ = x.shape
    firsts = [[first_state(states, number) for states in initial] for number in range(len(weights))]
    in_turn = results(*_layers_in_turn(out.name, kind, x, weights, firsts, directions))
    if is_bidirectional or layers == 1 or upper(batch) > FEW_ROWS:
        return in_turn
    overlapping = results(*_overlapping_layers(out.name, kind, x, weights, firsts))
    return [either(Threshold(length, _LONGEST_IN_TURN), *forms) for forms in zip(in_turn, overlapping)]
