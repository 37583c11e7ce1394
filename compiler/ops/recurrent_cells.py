"""One step of an LSTM, GRU or plain recurrent layer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vkdelegate.compiler.ir.expressions import Scalar, Tensor, op
from vkdelegate.compiler.ir.limits import FEW_ROWS
from vkdelegate.compiler.ir.primitives import pointwise
from vkdelegate.compiler.ops.common import At, add_bias, aligned_rows, reshape
from vkdelegate.compiler.ops.linear import multiply, times_transposed
from vkdelegate.serialization.symbolic import Dim, Shape, upper


class Weights(NamedTuple):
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


def next_states(kind: str, x: Tensor, time: Dim, weights: Weights, states: Sequence[Tensor]) -> list[Tensor]:
    """The first is also the output. `x` is multiplied whole, so that happens before the loop."""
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
