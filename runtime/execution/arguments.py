"""Checks the arrays of a run against a plan's inputs, and finds the dynamic sizes from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.device_arrays import DeviceArray
from vkdelegate.runtime.execution.host_arrays import host_view
from vkdelegate.serialization.conditions import Condition
from vkdelegate.serialization.dtypes import COMPLEX, DTYPES, FLOATS, NUMPY_DTYPES
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.plan import Parameter
from vkdelegate.serialization.symbolic import (
    Atom,
    Dim,
    Shape,
    Symbol,
    atoms,
    bounds,
    evaluate,
    lower,
    replace,
    terms,
    upper,
)

REMEMBERED_SHAPES = 512
UNREADABLE = (TypeError, ValueError, RuntimeError, BufferError)  # what libraries raise for data that is no array


def describe(dtype: str, shape: Shape) -> str:
    """Such as `int64[1, 1..128]`."""
    sizes = (str(size) if isinstance(size, int) else "{}..{}".format(*bounds(size)) for size in shape)
    return f"{dtype}[{', '.join(sizes)}]"


def check_count(method: str, parameters: Sequence[Parameter], given: Sequence[Any]) -> None:
    if len(given) != len(parameters):
        names = [parameter.name for parameter in parameters]
        raise InputError(f"'{method}' takes {len(names)} input(s) ({', '.join(names)}), but got {len(given)}")


def shape_key(parameters: Sequence[Parameter], arrays: Sequence[NDArray[Any]]) -> tuple[Any, ...]:
    """The same for inputs that give the same sizes."""
    return tuple([array.shape if item.equals is None else int(array) for array, item in zip(arrays, parameters)])


def as_input(given: Any, parameter: Parameter) -> Any:
    """As `as_array`, but a device array stays one, unless the host has to convert or to read it."""
    may_stay = type(given) is np.ndarray or (isinstance(given, DeviceArray) and parameter.equals is None)
    if may_stay and given.dtype == NUMPY_DTYPES[parameter.dtype] and given.ndim == len(parameter.shape):
        return given
    return as_array(given, parameter)


def as_array(given: Any, parameter: Parameter) -> NDArray[Any]:
    """`given` as an array of the right dtype and rank."""
    name, dtype, shape = parameter.name, parameter.dtype, parameter.shape
    expected = NUMPY_DTYPES[dtype]
    try:
        array = np.asarray(host_view(given))
    except UNREADABLE as error:
        raise InputError(f"input '{name}' must be an array of {describe(dtype, shape)}: {error}") from error
    if array.dtype != expected:
        array = _converted(array, parameter)
    if array.ndim != len(shape):
        raise InputError(_mismatch(name, dtype, shape, array))
    return array


def _converted(array: NDArray[Any], parameter: Parameter) -> NDArray[Any]:
    """Floats may round to another float. Every other conversion must keep each value."""
    mismatch = _mismatch(parameter.name, parameter.dtype, parameter.shape, array)
    if parameter.dtype == COMPLEX and array.dtype.kind in "fc":
        return array.astype(COMPLEX)
    if array.dtype.name not in DTYPES:
        raise InputError(f"{mismatch}. Pass a numpy array of real numbers")
    with np.errstate(all="ignore"):
        converted = array.astype(NUMPY_DTYPES[parameter.dtype])
        if array.dtype.name in FLOATS and parameter.dtype in FLOATS:
            changed = np.isfinite(array) & ~np.isfinite(converted)
        else:
            # The round trip alone would miss a change of sign between signed and unsigned.
            changed = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if changed.any():
        raise InputError(f"{mismatch}, and converting it would change its value {array[changed][0]}")
    return converted


def _mismatch(name: str, dtype: str, shape: Shape, array: NDArray[Any]) -> str:
    return f"input '{name}' must be {describe(dtype, shape)}, but is {describe(str(array.dtype), array.shape)}"


def solve_sizes(ports: Sequence[Parameter], arrays: Sequence[NDArray[Any]]) -> dict[Atom, int]:
    """The value of each symbol. Raises if the arrays' shapes contradict the ports or each other."""
    equations: list[tuple[Dim, int, Parameter, NDArray[Any]]] = []
    for port, array in zip(ports, arrays):
        pairs = zip(port.shape, array.shape) if port.equals is None else [(port.equals, int(array))]
        equations += [(size, actual, port, array) for size, actual in pairs]

    sizes: dict[Atom, int] = {}
    origins: dict[Atom, str] = {}
    # Simple sizes first: once they are known, one such as `a * b + 1` has a single unknown left.
    for size, actual, port, array in sorted(equations, key=lambda equation: len(atoms(equation[0]))):
        rest = replace(size, sizes.get)
        problem = _mismatch(port.name, port.dtype, port.shape, array)
        if port.equals is not None:
            problem = f"input '{port.name}' must be an integer in {'{}..{}'.format(*bounds(size))}, but is {actual}"
        if unknown := sorted((atom for atom in atoms(rest) if not atom.operands), key=repr):
            solution = _solve(rest, unknown, actual)
            if solution is None:
                raise InputError(f"{problem}. Export with bounds that allow this size")
            sizes.update(solution)
            origins.update(dict.fromkeys(solution, port.name))
        if evaluate(size, sizes) != actual:
            others = sorted({f"'{origins[atom]}'" for atom in atoms(size) if atom in origins} - {f"'{port.name}'"})
            agreement = f"must be {evaluate(size, sizes)} to agree with {' and '.join(others)}"
            raise InputError(f"{problem}. Its size {actual} {agreement}" if others else problem)
    return sizes


def check_conditions(
    conditions: Iterable[Condition],
    sizes: Mapping[Atom, int],
    ports: Sequence[Parameter],
    arrays: Sequence[NDArray[Any]],
) -> None:
    for condition in (condition for condition in conditions if evaluate(condition.margin, sizes) < 0):
        symbols = atoms(condition.margin)
        found = [
            f"'{port.name}' is {describe(port.dtype, array.shape) if port.equals is None else int(array)}"
            for port, array in zip(ports, arrays)
            if any(symbols & atoms(size) for size in (*port.shape, port.equals or 0))
        ]
        raise InputError(f"the model, as it was exported, requires {condition.text}, but {' and '.join(found)}")


def _solve(size: Dim, unknown: Sequence[Atom], actual: int) -> dict[Atom, int] | None:
    """Values within their bounds for which `size` is `actual`."""
    if not unknown or not lower(size) <= actual <= upper(size):
        return {} if size == actual else None
    symbol = unknown[0]
    if len(atoms(size)) == 1 and set(terms(size)) <= {(), (symbol,)}:
        candidates: Iterable[int] = [(actual - terms(size).get((), 0)) // terms(size).get((symbol,), 1)]
    else:
        candidates = _within_reach(size, symbol, symbol.low, symbol.high, actual)
    for value in candidates:
        if (others := _solve(replace(size, {symbol: value}.get), unknown[1:], actual)) is not None:
            return {symbol: value, **others}
    return None


def _within_reach(size: Dim, symbol: Atom, low: int, high: int, actual: int) -> Iterator[int]:
    """The values of `symbol` in `low..high` that the bounds of `size` do not rule out, in ascending order."""
    if low == high:
        yield low
        return
    narrowed = replace(size, {symbol: Symbol(repr(symbol), low, high).expr}.get)
    if lower(narrowed) <= actual <= upper(narrowed):
        middle = (low + high) // 2
        yield from _within_reach(size, symbol, low, middle, actual)
        yield from _within_reach(size, symbol, middle + 1, high, actual)
