"""Checks that a method's calls fit together. In a file from ExecuTorch's own flow, no checksum covers that."""

from collections.abc import Sequence

from vkdelegate.runtime.execution.partition import Partition
from vkdelegate.runtime.imported import ImportedGraph, ImportedPartition
from vkdelegate.serialization.errors import damaged
from vkdelegate.serialization.payload import Payload
from vkdelegate.serialization.plan import Port
from vkdelegate.serialization.pte import Method, Slot


def check_wiring(
    method: Method, sources: Sequence[Payload | ImportedGraph], partitions: Sequence[Partition | ImportedPartition]
) -> None:
    defined = {*method.inputs, *(number for number, slot in enumerate(method.slots) if slot.constant is not None)}
    read = {*method.outputs, *(slot for _, slot in method.writes)}
    read.update(slot for number in method.numbers.values() for slot in number.operands)
    read.update(slot for call, part in zip(method.calls, partitions) for slot in call.arguments[: part.input_count])

    is_sound = _are_distinct(method.inputs)
    for call, source, partition in zip(method.calls, sources, partitions):
        inputs, results = call.arguments[: partition.input_count], call.arguments[partition.input_count :]
        is_sound &= len(call.arguments) == partition.input_count + partition.output_count
        is_sound &= defined.issuperset(inputs) and _are_distinct(results) and set(method.inputs).isdisjoint(results)
        if isinstance(source, Payload) and isinstance(partition, Partition):
            slots = [method.slots[slot] for slot in call.arguments]
            is_sound &= all(map(_fits, slots, (*partition.inputs, *partition.outputs))) and _are_distinct(inputs)
            if source.arity:  # older files do not say, and may have results that served only a dropped check
                is_sound &= source.arity == (len(method.inputs), len(method.outputs))
                is_sound &= all(slot in read or method.slots[slot].shape == (0,) for slot in results)  # see anchor.py
        defined.update(results)
    if not is_sound or any(method.slots[slot].dtype and slot not in defined for slot in read):
        raise damaged(f"the calls in '{method.name}' do not match their graphs")


def _are_distinct(slots: Sequence[int]) -> bool:
    return len(set(slots)) == len(slots)


def _fits(slot: Slot, port: Port) -> bool:
    """A slot with no dtype holds a number."""
    if slot.dtype is None:
        return port.shape == ()
    is_alike = all(size == bound for size, bound in zip(port.shape, slot.shape) if isinstance(size, int))
    return slot.dtype == port.dtype and len(slot.shape) == len(port.shape) and is_alike
