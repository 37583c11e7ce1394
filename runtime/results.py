"""Hands a run's results to the caller."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkdelegate.runtime.execution.arguments import describe
from vkdelegate.runtime.execution.executable import Array
from vkdelegate.runtime.execution.loans import claim
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.pte import Method


def _overlap(a: Any, b: Any) -> bool:
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)


def mutated_inputs(method: Method, inputs: Sequence[Any]) -> list[Any]:
    """In the order of their results. The model was traced on inputs that are apart, so an alias is refused."""
    numbers = [method.inputs.index(slot) for slot, _ in method.writes]
    for mutated, other in itertools.product(numbers, range(len(inputs))):
        if mutated != other and _overlap(inputs[mutated], inputs[other]) and inputs[mutated].flags.writeable:
            raise InputError(f"the model changes input {mutated}, which shares memory with input {other}. Pass a copy")
    return [inputs[number] for number in numbers]


def check_out(method: Method, out: Sequence[Array]) -> None:
    """What can be told before the run, so that a mistake costs no state."""
    if isinstance(out, np.ndarray) or len(out) != len(method.outputs):
        raise InputError(f"out must be a list of {len(method.outputs)} array(s), such as the result of an earlier run")
    for number, slot in enumerate(method.slots[slot] for slot in method.outputs):
        if slot.dtype and not slot.is_dynamic:
            _check_target(number, out[number], slot.dtype, slot.shape)
    for first, second in itertools.combinations(range(len(out)), 2):
        if method.outputs[first] != method.outputs[second] and _overlap(out[first], out[second]):
            raise InputError(f"out[{first}] and out[{second}] share memory. Give each result an array of its own")


def _check_target(number: int, target: Array, dtype: str, shape: tuple[int, ...]) -> None:
    is_alike = isinstance(target, np.ndarray) and target.dtype == dtype and target.shape == shape
    if not is_alike or not target.flags.writeable:
        raise InputError(f"out[{number}] must be a writable array of {describe(dtype, shape)}")


def deliver(results: Sequence[Array], mutated: Sequence[Any], out: Sequence[Array] | None) -> list[Array]:
    """Arrays that the caller owns: new ones, or those in `out`. The first results go to the `mutated` inputs."""
    outputs = results[len(mutated) :]
    for number, (target, result) in enumerate(zip(out or (), outputs)):
        _check_target(number, target, str(result.dtype), result.shape)
    delivered = list(map(claim, outputs) if out is None else out)
    targets = [*map(np.asarray, mutated), *(out or ())]
    # A result may be one of the caller's own arrays, which another result is about to overwrite.
    sources = [
        np.array(result) if any(np.may_share_memory(result, target) for target in targets) else result
        for result in results[: len(targets)]
    ]
    for target, source in zip(targets, sources):
        if target.flags.writeable:
            target[...] = source
    return delivered
