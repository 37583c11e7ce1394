"""Hands a run's results to the caller."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkdelegate.runtime.execution.arguments import UNREADABLE, describe
from vkdelegate.runtime.execution.device_arrays import ArrayPool, DeviceArray
from vkdelegate.runtime.execution.host_arrays import host_view, note_change
from vkdelegate.runtime.execution.loans import claim
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.pte import Method


def _view(value: Any, is_for_writing: bool = True) -> Any:
    """None for what cannot be seen as an array, which the check of its dtype and shape then reports."""
    try:
        return host_view(value, is_for_writing)
    except UNREADABLE:
        return None


def _is_writable(view: Any) -> bool:
    return isinstance(view, DeviceArray) or (isinstance(view, np.ndarray) and view.flags.writeable)


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.shares_memory(a, b)
    return a is b and isinstance(a, DeviceArray)


def mutated_inputs(method: Method, inputs: Sequence[Any]) -> list[Any]:
    """In the order of their results. The model was traced on inputs that are apart, so an alias is refused."""
    numbers, views = [method.inputs.index(slot) for slot, _ in method.writes], list(map(_view, inputs))
    for mutated, other in itertools.product(numbers, range(len(inputs))):
        if mutated != other and _overlap(views[mutated], views[other]) and _is_writable(views[mutated]):
            raise InputError(f"the model changes input {mutated}, which shares memory with input {other}. Pass a copy")
    return [inputs[number] for number in numbers]


def check_out(method: Method, out: Sequence[Any]) -> None:
    """What can be told before the run, so that a mistake costs no state."""
    if not isinstance(out, Sequence) or len(out) != len(method.outputs):
        raise InputError(f"out must be a list of {len(method.outputs)} array(s), such as the result of an earlier run")
    views = list(map(_view, out))
    for number, slot in enumerate(method.slots[slot] for slot in method.outputs):
        if slot.dtype and not slot.is_dynamic:
            _check_target(number, views[number], slot.dtype, slot.shape)
    for first, second in itertools.combinations(range(len(out)), 2):
        if method.outputs[first] != method.outputs[second] and _overlap(views[first], views[second]):
            raise InputError(f"out[{first}] and out[{second}] share memory. Give each result an array of its own")


def _check_target(number: int, view: Any, dtype: str, shape: tuple[int, ...]) -> None:
    # An expanded tensor has one element in several places.
    is_expanded = (
        isinstance(view, np.ndarray) and view.size and any(n > 1 and not s for n, s in zip(shape, view.strides))
    )
    if not _is_writable(view) or view.dtype != dtype or view.shape != shape or is_expanded:
        raise InputError(f"out[{number}] must be a writable array of {describe(dtype, shape)}")


def owned_on_host(results: Sequence[Any]) -> list[Any]:
    return [result.numpy() if isinstance(result, DeviceArray) else claim(result) for result in results]


def owned_on_device(results: Sequence[Any], inputs: Sequence[Any], pool: ArrayPool) -> list[Any]:
    """A plan's results are new already. An input, a repeat, or what the host has computed is copied."""
    owned, taken = [], set(map(id, inputs))
    for result in results:
        is_new = isinstance(result, DeviceArray) and id(result) not in taken
        owned.append(result if is_new or result.dtype == object else pool.copy_of(result))
        taken.add(id(result))
    return owned


def write_back(results: Sequence[Any], mutated: Sequence[Any], out: Sequence[Any]) -> None:
    """The first results go to the `mutated` inputs, and the others to `out` if there is one."""
    targets = [*mutated, *out]
    views = [
        *(x if isinstance(x, DeviceArray) else np.asarray(_view(x, is_for_writing=False)) for x in mutated),
        *map(_view, out),
    ]
    for number, (view, result) in enumerate(zip(views[len(mutated) :], results[len(mutated) :])):
        _check_target(number, view, str(result.dtype), result.shape)
    # A result may be one of the caller's own arrays, which another result is about to overwrite.
    sources = [np.array(x) if any(_overlap(x, view) for view in views) else x for x in results[: len(targets)]]
    for target, view, source in zip(targets, views, sources):
        if isinstance(view, DeviceArray):
            view._assign(source if source.dtype == view.dtype else np.asarray(source, view.dtype))
        elif _is_writable(view):
            view[...] = source
            note_change(target)
