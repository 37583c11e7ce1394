"""LSTM, GRU and plain recurrent layers. Each layer is one product of all its inputs, and then a loop over time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, op
from vkdelegate.compiler.ir.limits import FEW_ROWS
from vkdelegate.compiler.ir.loops import Loop
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, add_bias, aligned_rows, compute_dtype, convert, move_axis, reshape
from vkdelegate.compiler.ops.linear import multiply, times_transposed
from vkdelegate.compiler.ops.registry import lowers
from vkdelegate.compiler.ops.views import joined
from vkdelegate.serialization.graph import Value
from vkdelegate.serialization.symbolic import Dim, Shape, upper


class _Weights(NamedTuple):
    """Of one layer in one direction."""

    of_input: Tensor
    of_hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None


class _Gate(NamedTuple):
    """The two parts of what a gate gets, at [batch, unit]."""

    from_input: Callable[[At], Scalar]
    from_hidden: Callable[[At], Scalar]

    def __call__(self, at: At) -> Scalar:
        return self.from_input(at) + self.from_hidden(at)


def _lstm(shape: Shape, gates: Sequence[_Gate], _hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, forget, candidate, emit = gates

    def remembered(at: At) -> Scalar:
        return op("sigmoid", forget(at)) * cell[at] + op("sigmoid", admit(at)) * op("tanh", candidate(at))

    hidden = pointwise(shape, lambda at: op("sigmoid", emit(at)) * op("tanh", remembered(at)))
    return [hidden, pointwise(shape, remembered)]


def _gru(shape: Shape, gates: Sequence[_Gate], hidden: Tensor) -> list[Tensor]:
    reset, keep, new = gates

    def element(at: At) -> Scalar:
        candidate = op("tanh", new.from_input(at) + op("sigmoid", reset(at)) * new.from_hidden(at))
        return (hidden[at] - candidate) * op("sigmoid", keep(at)) + candidate

    return [pointwise(shape, element)]


def _tanh(shape: Shape, gates: Sequence[_Gate], _hidden: Tensor) -> list[Tensor]:
    return [pointwise(shape, lambda at: op("tanh", gates[0](at)))]


def _relu(shape: Shape, gates: Sequence[_Gate], _hidden: Tensor) -> list[Tensor]:
    return [pointwise(shape, lambda at: op("max", gates[0](at), 0))]


# For each kind, its number of gates and how a step makes the next states.
_CELLS: dict[str, tuple[int, Callable[..., list[Tensor]]]] = {
    "lstm": (4, _lstm),
    "gru": (3, _gru),
    "rnn_tanh": (1, _tanh),
    "rnn_relu": (1, _relu),
}


def _step(kind: str, x: Tensor, time: Dim, weights: _Weights, states: Sequence[Tensor]) -> list[Tensor]:
    gate_count, cell = _CELLS[kind]
    batch, units = x.shape[1], weights.of_hidden.shape[0] // gate_count
    from_input = add_bias(times_transposed(x, weights.of_input), weights.input_bias)
    hidden, matrix = (aligned_rows(rows) for rows in (states[0], weights.of_hidden))

    def product(first: Dim, count: Dim) -> Tensor:
        rows = pointwise((1, count, matrix.shape[1]), lambda at: matrix[first + at[1], at[2]])
        return multiply(reshape(hidden, (1, *hidden.shape)), rows)

    def gate(first: Dim) -> _Gate:
        # A few rows get a product for each gate. Those share a kernel, whose epilogue then sees all gates of a unit.
        own, start = (product(first, units), 0) if upper(batch) <= FEW_ROWS else (product(0, matrix.shape[0]), first)

        def from_hidden(at: At) -> Scalar:
            value, bias = own[0, at[0], start + at[1]], weights.hidden_bias
            return value + bias[first + at[1],] if bias else value

        return _Gate(lambda at: from_input[time, at[0], first + at[1]], from_hidden)

    output, *others = cell((batch, units), [gate(number * units) for number in range(gate_count)], *states)
    return [times_transposed(output, weights.projection) if weights.projection else output, *others]


def _layer(
    name: str, kind: str, x: Tensor, weights: Sequence[_Weights], initial: Sequence[Sequence[Tensor]]
) -> tuple[Tensor, list[Sequence[Tensor]]]:
    """The outputs at all times, and the last states. The directions share a loop."""
    loop, each = Loop(name, x.shape[0]), len(initial[0])
    firsts = [state for states in initial for state in states]

    def by_direction(states: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        return [states[start : start + each] for start in range(0, len(firsts), each)]

    def backwards(time: Dim) -> Dim:
        return loop.steps - 1 - time

    times = loop.counter.expr, backwards(loop.counter.expr)
    following = [_step(kind, x, *own) for own in zip(times, weights, by_direction(loop.carried(firsts)))]
    results = loop.results(firsts, [state for own in following for state in own], [own[0] for own in following])
    forward, *backward = results[len(firsts) :]
    reordered = [pointwise(forward.shape, lambda at: backward[0][(backwards(at[0]), *at[1:])])] if backward else []
    return joined([forward, *reordered], 2), by_direction(results)


def _grouped(flat: Sequence[Tensor], count: int, has_biases: bool) -> Iterator[_Weights]:
    each = len(flat) // count
    for start in range(0, len(flat), each):
        of_input, of_hidden, *others = flat[start : start + each]
        input_bias, hidden_bias = (others.pop(0), others.pop(0)) if has_biases else (None, None)
        yield _Weights(of_input, of_hidden, input_bias, hidden_bias, others[0] if others else None)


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

    x = convert(move_axis(x, 1, 0) if is_batch_first else x, dtype)
    last: list[Sequence[Tensor]] = []
    for layer in range(layers):
        numbers = range(layer * directions, (layer + 1) * directions)
        firsts = [[first_state(states, number) for states in initial] for number in numbers]
        x, ends = _layer(f"{out.name}.layer{layer}", kind, x, [weights[number] for number in numbers], firsts)
        last += ends
    stacked = (joined([reshape(state, (1, *state.shape)) for state in states], 0) for states in zip(*last))
    return [move_axis(x, 0, 1) if is_batch_first else x, *stacked]
