"""Sizes that depend on data. Each is a symbol, whose value kernels read from a tensor."""

from collections.abc import Iterable

from vkdelegate.compiler.ir.expressions import Clamped, Field, Lookup, Purpose, Scalar, Tensor, cast, op
from vkdelegate.compiler.ir.operations import after, require, where
from vkdelegate.compiler.ir.primitives import Pointwise, for_purpose
from vkdelegate.serialization.conditions import Condition
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.symbolic import INT32_MAX, Dim, Shape, Symbol, bounds, exact_divide, replace, symbols_in

UNMEASURED = "the shape of its result depends on data"


def measure(size: Dim, value: Scalar) -> Tensor:
    """Says that `size` has this value in a run. A lowering gives it after its results."""
    return Pointwise((), value.dtype, Field((), value), measured_size=size)


def is_measure(tensor: Tensor) -> bool:
    return isinstance(tensor, Pointwise) and tensor.measured_size is not None


def private_size(name: str, highest: int) -> Dim:
    """A symbol for a lowering to measure, which the graph does not know."""
    return Symbol(name, 0, highest).expr


def _with(size: Dim, symbol: Symbol, value: Dim) -> Dim:
    return replace(size, lambda atom: value if atom == symbol else None)


def _spelled(size: Dim) -> str:
    return "{:,} to {:,}".format(*bounds(size))


class Measures:
    """Follows a graph's nodes. The first measure of a symbol defines it, and a later one must agree."""

    def __init__(self, given: Iterable[Symbol], conditions: Iterable[Condition]) -> None:
        self.definitions: dict[Symbol, Tensor] = {}
        self.conditions_on_host = list(conditions)
        self.margins_on_device: list[Dim] = []
        self._known = set(given)
        self._seen: set[Tensor] = set()

    def note(self, tensor: Tensor) -> list[Tensor]:
        """The definition or the check that a measure comes to, unless it is known already."""
        assert isinstance(tensor, Pointwise) and tensor.measured_size is not None
        if tensor in self._seen:
            return []
        self._seen.add(tensor)
        size, value = tensor.measured_size, tensor.values.body
        if unknown := symbols_in(size) - self._known:
            symbol = min(unknown, key=repr)
            self.definitions[symbol] = self._definition(symbol, size, value)
            return [self.definitions[symbol]]
        agrees = require(op("eq", value, size), "a size that depends on data is not the one that the model requires")
        return [for_purpose(Purpose.CHECK, Field((), agrees))]

    def knows(self, shape: Shape) -> bool:
        return symbols_in(*shape) <= self._known

    def _definition(self, symbol: Symbol, size: Dim, value: Scalar) -> Tensor:
        # Once a model has checked that a size is even, say, the trace writes it as twice another symbol.
        offset = _with(size, symbol, 0)
        factor = exact_divide(size - offset, symbol.expr)
        if not isinstance(factor, int) or not symbols_in(offset) <= self._known:
            raise UnsupportedError(f"the trace takes a size that depends on data to be {size}")
        self._known.add(symbol)
        solved = op("div", value - offset, factor) if size != symbol.expr else value
        is_inside = (solved >= symbol.low) & (solved <= symbol.high) & op("eq", solved * factor + offset, value)
        bounded = cast(where(is_inside, solved, symbol.low), "int32")
        checks = [
            require(is_inside, f"a size that depends on data is not one that the export allows ({_spelled(size)})")
        ]

        span = min(symbol.high - symbol.low + 1, INT32_MAX)
        own = Lookup(Clamped("int32", bounded - symbol.low, span, None, ())).expr + symbol.low
        for condition in list(self.conditions_on_host):
            if symbol in (used := symbols_in(condition.margin)) and used <= self._known:
                holds = cast(_with(condition.margin, symbol, own), "int32") >= 0
                checks.append(require(holds, f"the model, as it was exported, requires {condition.text}"))
                self.conditions_on_host.remove(condition)
                self.margins_on_device.append(condition.margin)
        return for_purpose(Purpose.MEASURE, Field((), after(*checks, bounded)))
